"""Uploading and quantizing from the page lose nothing, and leave nothing when they fail."""

import io
import json
import zipfile

import pytest
from playwright.sync_api import expect

from tests.browser import confirm, drop, held, press, region, rewritten, visit
from tests.live import NO_OPENCL, eventually
from tests.onnx_models import mlp, scale
from tests.quantizing import PICTURES, pictures, tiny_resnet

CUT_SHORT = mlp(8, 8).SerializeToString()[:-40]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def upload(page, name, graph, config=NO_OPENCL):
    data = graph if isinstance(graph, bytes) else graph.SerializeToString()
    drop(page.locator(".drop"), {f"{name}.onnx": data, "config.json": json.dumps(config).encode()})
    press(page, "Upload")


@pytest.mark.slow
def test_failed_uploads_leave_nothing_and_use_no_number_though_the_page_reloads(server, browser):
    with visit(browser, server, "/#/models") as page:
        expect(page.locator(".drop")).to_be_visible()
        with held(page, "**/api/state"):  # so the page that sent it never learns how it ends
            upload(page, "up-again", CUT_SHORT)
            eventually(lambda: "up-again" in page.evaluate("JSON.stringify(sessionStorage)"))
            page.reload()
        expect(page.get_by_role("alert")).to_contain_text("cut short")
        assert server.get("/models/up-again").status_code == 404

        upload(page, "up-again", CUT_SHORT[:-1])
        expect(page.locator(".drop")).to_be_visible()
        expect(page.get_by_role("alert")).to_contain_text("up-again was not uploaded")
        upload(page, "up-again", scale(2))
        expect(page.get_by_text("Version 1 of up-again is ready.")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_an_upload_is_cancelled_after_a_reload(server, browser):
    with server.throughput_lane_held(), visit(browser, server, "/#/models") as page:
        upload(page, "up-cancel", scale(7.25))
        expect(page.locator(".steps .current")).to_have_text("Timing batches")
        page.reload()
        with page.expect_request("**/cancel"):
            press(region(page, "Uploading up-cancel"), "Cancel")
        server.worker("throughput").resume()
        expect(page.get_by_text("The upload was cancelled.")).to_be_visible()
    assert server.get("/models/up-cancel").status_code == 404


@pytest.mark.slow
def test_an_upload_that_the_server_has_forgotten_is_given_up(server, browser):
    unknown = {"id": "0", "name": "up-lost", "state": "loading", "progress": "checking the model"}
    a_minute_later = "now = performance.now(); performance.now = () => now + 60_000; null"
    with visit(browser, server, "/#/models") as page:
        page.route("**/uploads?*", lambda route: route.fulfill(status=202, json=unknown))
        upload(page, "up-lost", scale(2))
        expect(page.locator(".steps .current")).to_have_text("Checking")
        page.evaluate(a_minute_later)
        expect(page.get_by_role("alert")).to_contain_text("no longer knows of this upload")


@pytest.mark.slow
def test_the_tuning_step_is_shown_and_then_the_notice_follows_the_traffic(server, browser):
    with visit(browser, server, "/#/models") as page:
        with held(page, "**/tune") as tunings:
            upload(page, "up-tuned", scale(2))
            expect(page.locator(".steps .current")).to_have_text("Tuning")
            assert server.answer("up-tuned", {"x": [[1, 2, 3]]})["version"] == 1
            expect(region(page, "Uploading up-tuned")).to_contain_text("ready for requests")
        report = page.locator(".notice", has_text="Version 1 of up-tuned")
        expect(report).to_contain_text("is ready. A run takes")
        assert [route.request.response().status for route in tunings] == [200]

        server.upload("up-tuned", scale(3), NO_OPENCL)
        expect(report).to_contain_text("Traffic now goes 100% to version 2")
        server.delete("/models/up-tuned/versions/1")
        expect(report).to_have_count(0)


@pytest.mark.slow
def test_a_file_over_the_limit_and_a_bad_config_are_refused_in_words(server, browser, tmp_path):
    with (huge := tmp_path / "up-huge.onnx").open("wb") as file:
        file.truncate(65 << 20)
    with visit(browser, server, "/#/models", refusals=[400]) as page:
        alert = page.get_by_role("alert")
        page.locator(".drop input").set_input_files(huge)
        press(page, "Upload")
        expect(alert).to_contain_text("That is 65 MiB, and this server takes 64 MiB at most.")
        upload(page, "up-std", tiny_resnet(), {"image": {"std": 0}})
        expect(alert).to_contain_text("image.std")
        expect(alert).not_to_contain_text("constrained")


@pytest.mark.slow
def test_cancelling_a_job_that_has_just_failed_keeps_the_variant(server, browser):
    def variant():
        return server.get("/models/up-int8/quantize").json()

    def not_yet_failed(state):
        for each in state["shown"]["variants"].values():
            if each["state"] == "failed":
                each |= {"state": "quantizing", "progress": {"step": "reading", "share": 0}}

    server.upload("up-int8", tiny_resnet(), NO_OPENCL | PICTURES)
    with visit(browser, server, "/#/models/up-int8", unanswered="**/graph?*") as page:
        card = region(page, "Quantize")
        drop(card.locator(".drop"), {"photos.zip": zipped(pictures(12) | {"README": b"Cats."})})
        expect(card).to_contain_text("Passed over 1 other file: ")
        expect(page.get_by_role("radiogroup", name="Precision")).to_contain_text("INT8")
        made = variant()["sha256"]

        with rewritten(page, "**/api/state?*", not_yet_failed):
            drop(card.locator(".drop"), {"wrong.zip": zipped({"notes.md": b"No photos."})})
            expect(card.get_by_role("button", name="Cancel")).to_be_visible()
            eventually(lambda: variant()["state"] == "failed")
            press(card, "Cancel")
            expect(card.get_by_role("button", name="Download")).to_be_visible()
        assert (variant()["state"], variant()["sha256"]) == ("ready", made)

        press(card, "Delete")
        confirm(page, "Delete", "precision=int8 will fail")
        expect(page.get_by_role("radiogroup", name="Precision")).to_have_count(0)
        assert server.get("/models/up-int8").json()["variants"] == {}
