"""Try it: its form, the lines to copy, and when it sends."""

import ast
import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser import choose, drop, press, region, run_copied, visit
from tests.live import NO_OPENCL, eventually
from tests.onnx_models import model, scale
from tests.pictures import saved

HOSTILE = "-a;b,\"c\" 'd' $(e) ż.png"
RED, BLUE = (saved(Image.new("RGB", (8, 8), colour)) for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def colours(server):
    """The name of a model that embeds a photo as its mean colour."""
    text = """(float[N, 3, 4, 4] x) => (float[N, 3] y)
        { mean = GlobalAveragePool(x) y = Flatten(mean) }"""
    config = NO_OPENCL | {"image": {}, "image_embedding": {}}
    return server.upload("try-colours", model(text), config)["name"]


def answers_to_the_lines(page, folder=None):
    card = region(page, "The same request")
    for language, parse in (("curl", json.loads), ("Python", ast.literal_eval)):
        choose(card, language)
        yield parse(run_copied(card.locator("code").inner_text(), folder))


def test_the_lines_send_the_very_request_and_the_form_is_kept(server, browser, colours, tmp_path):
    (tmp_path / HOSTILE).write_bytes(RED)
    with visit(browser, server, f"/#/try/{colours}") as page:
        page.get_by_label("Deadline in ms").fill("54321")
        choose(page, "Latency")
        drop(page.locator(".drop"), {HOSTILE: RED})
        expect(region(page, "Answer")).to_contain_text("1, 0, 0")

        page.get_by_role("link", name="Models").click()
        page.get_by_role("navigation").get_by_role("link", name="Try it").click()
        expect(page.get_by_label("Deadline in ms")).to_have_value("54321")
        expect(page.get_by_role("radio", name="Latency")).to_be_checked()
        expect(region(page, "Request")).to_contain_text(HOSTILE)
        for answer in answers_to_the_lines(page, tmp_path):
            assert answer["results"] == [{"embedding": [1, 0, 0]}]
            assert (answer["served"]["deadline_ms"], answer["served"]["mode"]) == (54321, "latency")


@pytest.mark.slow
def test_the_lines_carry_several_photos_and_typed_text(server, browser, colours, tmp_path):
    for name, data in (photos := {HOSTILE: RED, "blue.png": BLUE}).items():
        (tmp_path / name).write_bytes(data)
    with visit(browser, server, f"/#/try/{colours}", refusals=[400]) as page:
        page.get_by_label("Deadline in ms").fill("0")
        drop(page.locator(".drop"), photos)
        for answer in answers_to_the_lines(page, tmp_path):
            assert [each["embedding"] for each in answer["results"]] == [[1, 0, 0], [0, 0, 1]]

        choose(page, "JSON")
        page.get_by_role("textbox", name="JSON").fill("@blue.png")
        press(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("This is not JSON")
        for answer in answers_to_the_lines(page, tmp_path):
            assert "@blue.png" in answer["error"]  # the text was sent, and not that file


def test_leaving_a_deadline_that_was_sent_already_sends_nothing(server, browser, colours):
    with visit(browser, server, f"/#/try/{colours}") as page:
        (box := page.get_by_label("Deadline in ms")).fill("0")
        drop(page.locator(".drop"), {"red.png": RED})
        expect(answer := region(page, "Answer")).to_contain_text("1, 0, 0")
        page.clock.install(time=0)
        page.clock.pause_at(600)
        sent = []
        page.on("request", lambda request: "/predict?" in request.url and sent.append(request.url))
        box.press("Tab")
        page.clock.run_for(1000)
        box.fill("54321")
        press(page, "Send")
        expect(answer).to_contain_text("Deadline 54")
        assert len(sent) == 1


def test_a_file_that_is_no_photo_is_told_in_words_for_the_page(server, browser, colours):
    with visit(browser, server, f"/#/try/{colours}", refusals=[400, 400]) as page:
        alert = page.get_by_role("alert")
        drop(page.locator(".drop"), {"notes.txt": b"Buy milk."})
        expect(alert).to_contain_text("notes.txt cannot be read as a picture")
        expect(alert).not_to_contain_text("curl")
        choose(page, "File")
        drop(page.locator(".drop"), {"notes.txt": b"Buy milk."})
        expect(alert).to_contain_text("notes.txt is not a .npy, .npz or JSON file.")


def test_a_run_of_changes_sends_one_request_for_the_last_value(server, browser, double):
    with visit(browser, server, f"/#/try/{double}") as page:
        box, answer = page.get_by_label("Deadline in ms"), region(page, "Answer")
        box.fill("0")
        press(page, "Send")
        expect(answer).to_contain_text("No deadline")
        # With the page's clock stopped, a busy machine cannot pass for a user who pauses.
        page.clock.install(time=0)
        page.clock.pause_at(600)
        deadlines = []

        def note(route):
            deadlines.append(route.request.url.rpartition("deadline_ms=")[2])
            route.continue_(url=f"{route.request.url}&on_miss=run")

        page.route("**/predict?*", note)
        box.fill("900")
        box.press("Tab")
        page.clock.run_for(1000)
        expect(answer).to_contain_text("Deadline 900 ms")
        for _ in range(15):
            page.get_by_role("slider").press("ArrowLeft")
            page.clock.run_for(50)
        page.clock.run_for(1000)
        expect(answer).to_contain_text(f"Deadline {box.input_value()} ms")
        assert deadlines == ["900", box.input_value()]


@pytest.mark.slow
def test_the_timeline_moves_during_a_burst_and_the_page_does_not(server, browser):
    name = server.upload("try-burst", scale(2), NO_OPENCL)["name"]
    with visit(browser, server, f"/#/try/{name}", unanswered="**/burst") as page:
        button, canvas = page.get_by_role("button", name="Send a burst"), page.locator("canvas")
        expect(canvas).to_be_visible()
        button.scroll_into_view_if_needed()
        before = canvas.bounding_box()
        assert before["y"] > 0
        button.click()
        for lane in ("latency", "throughput"):
            picture = canvas.evaluate("canvas => canvas.toDataURL()")
            server.answer(name, {"x": [[1, 2, 3]]}, mode=lane)
            eventually(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != picture)  # noqa: B023
        expect(button).to_have_attribute("aria-busy", "true")
        assert canvas.bounding_box() == before

        canvas.hover()
        expect(page.locator(".timeline .axis")).to_contain_text("held")
