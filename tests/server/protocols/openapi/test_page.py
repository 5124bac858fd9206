"""/docs in a real browser, offline."""

import json

import pytest
from playwright.sync_api import expect

from duolane.server.demo import PHOTO
from tests.browser import chromium, press, visit
from tests.onnx_models import scale

PREDICT = "/models/{name}/predict"


@pytest.fixture
def page(server):
    with chromium() as browser, visit(browser, server, "/docs") as page:
        yield page


def opened(page, method, path, name=None):
    block = page.locator(f".opblock-{method}", has=page.locator(f'[data-path="{path}"]'))
    block.locator(".opblock-summary-control").click()
    if name:
        block.locator('[data-param-name="name"] input').fill(name)
    return block


def execute(block):
    press(block, "Execute")
    return expect(block.locator(".live-responses-table"))


def choose(block, media_type):
    block.get_by_label("Request content type").select_option(media_type)


@pytest.mark.slow
def test_the_answer_the_errors_and_the_config_are_explained(page):
    first_visit = ["List models", "Describe a model", "Upload a model"]
    expect(page.locator(".opblock-summary-description")).to_contain_text(first_visit)
    predict = opened(page, "post", PREDICT)
    expect(predict).to_contain_text("Needs the scope infer")
    expect(predict.locator('[data-param-name="precision"]')).to_contain_text("quantized variant")
    expect(predict.locator(".examples-select option")).to_contain_text(["Texts", "Pairs of texts"])
    expect(predict.locator('tr[data-code="422"]')).to_contain_text("Even an idle server")
    answer = predict.locator('tr[data-code="200"]')
    answer.get_by_role("tab", name="Schema").click()
    answer.get_by_role("button", name="Expand all").first.click()
    for words in ("Waiting for its run", "x1, y1, x2, y2", "The version that answered"):
        expect(answer).to_contain_text(words)

    config = opened(page, "patch", "/models/{name}/config")
    expect(config.get_by_role("row").filter(has_text="image.std")).to_contain_text("per channel")


@pytest.mark.slow
def test_a_photo_then_json_then_a_large_answer(page, classifier, double):
    block = opened(page, "post", PREDICT, "classifier")
    body = block.locator("textarea")
    example = body.input_value()
    for form in ("multipart/form-data", "application/octet-stream"):
        choose(block, form)
        block.locator('input[type="file"]').set_input_files(PHOTO)
        execute(block).to_contain_text('"classes"')
        press(block, "Clear")
        choose(block, "application/json")
        expect(body).to_have_value(example)
    execute(block).to_contain_text('"classes"')

    block.locator('[data-param-name="name"] input').fill(double)
    body.fill(json.dumps({"inputs": {"x": [[0.123456, 1.234567, 2.345678]] * 11_000}}))
    execute(block).to_contain_text('"outputs"')
    shown = block.locator(".live-responses-table .highlight-code")
    assert len(shown.text_content()) > 300_000
    assert shown.locator("*").count() < 100  # highlighting makes an element of every number


def test_a_model_is_uploaded_with_and_without_a_config(page, server, tmp_path):
    (tmp_path / "m.onnx").write_bytes(scale(9).SerializeToString())
    block = opened(page, "post", "/models/{name}", "by-hand")
    block.locator('input[type="file"]').first.set_input_files(tmp_path / "m.onnx")
    execute(block).to_contain_text('"ready"')
    assert server.get("/models/by-hand").json()["config"] == {}
    block.locator('[data-property-name="config"]').get_by_role("textbox").fill('{"max_batch": 2}')
    execute(block).to_contain_text('"max_batch": 2')
