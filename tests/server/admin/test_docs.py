from playwright.sync_api import expect

from duolane.server.demo import PHOTO
from tests.browser import chromium, visit
from tests.onnx_models import scale


def test_a_model_and_a_photo_can_be_sent_from_the_docs_page_offline(server, classifier, tmp_path):
    (tmp_path / "m.onnx").write_bytes(scale(9).SerializeToString())
    with chromium() as browser, visit(browser, server, "/docs") as page:

        def send(path, name, file):
            block = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
            block.locator(".opblock-summary-control").click()
            block.locator('[data-param-name="name"] input').fill(name)
            block.locator('input[type="file"]').first.set_input_files(file)
            block.get_by_role("button", name="Execute").click()
            return expect(block.locator(".live-responses-table"))

        send("/models/{name}/predict", "classifier", PHOTO).to_contain_text('"classes"')
        send("/models/{name}", "by-hand", tmp_path / "m.onnx").to_contain_text('"ready"')
