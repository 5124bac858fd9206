import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from duolane.server.demo import PHOTO
from tests.onnx_models import scale

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_a_model_and_a_photo_can_be_sent_from_the_docs_page_offline(server, classifier, tmp_path):
    (tmp_path / "m.onnx").write_bytes(scale(9).SerializeToString())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        elsewhere, errors = [], []
        page.route(
            lambda url: not url.startswith(server.url),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.url}/docs")

        def send(path, name, file):
            block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
            block.locator(".opblock-summary-control").click()
            block.locator('[data-param-name="name"] input').fill(name)
            block.locator('input[type="file"]').first.set_input_files(file)
            block.get_by_role("button", name="Execute").click()
            return expect(block.locator(".live-responses-table"))

        send("/models/{name}/predict", "classifier", PHOTO).to_contain_text(
            '"classes"', timeout=60_000
        )
        send("/models/{name}", "by-hand", tmp_path / "m.onnx").to_contain_text(
            '"ready"', timeout=60_000
        )
    assert (elsewhere, errors) == ([], [])
