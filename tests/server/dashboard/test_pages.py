import json
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.workloads import light
from duolane.server.demo import PHOTO
from tests.browser import choose, drop, held, press, region, run_copied, visit
from tests.live import NO_OPENCL
from tests.models.decoders import decoder_form
from tests.onnx_models import attention, mlp, model, scale
from tests.pictures import oriented, saved
from tests.quantizing import MEAN, PICTURES, VOCABULARY, pictures, texts, tiny_encoder, tiny_resnet
from tests.server.protocols.native.test_text import tokenizer

ROW = {"x": [[1, 2, 3]]}
MARKUP = "<img src=x onerror=alert(1)>'$(x)"


def test_the_overview_counts_requests_and_explains_each(server, browser):
    name = server.upload("page-live", scale(5), NO_OPENCL)["name"]
    with visit(browser, server, f"/#/overview/{name}") as page:
        expect(page.get_by_text("No requests yet")).to_be_visible()
        server.predict(name, ROW, deadline_ms=0.001)
        server.answer(name, ROW, deadline_ms=0.001, on_miss="run")
        server.answer(name, ROW, deadline_ms=60_000)
        server.answer(name, ROW, mode="latency")
        summary, drawer = region(page, "Summary"), page.get_by_role("dialog")
        expect(summary).to_contain_text("66.7%1 missed of 3 accepted")
        expect(summary).to_contain_text("25%1 of 4 requests")
        expect(region(page, "Devices")).to_contain_text("iB of")

        rows = region(page, "Recent requests").locator("tbody tr")
        reasons = "with mode=latency", "left time to spare", "on_miss=run", "fastest on offer"
        for number, reason in enumerate(reasons):
            rows.nth(number).click()
            expect(drawer).to_contain_text(reason)
            page.keyboard.press("Escape")

        page.locator("canvas").focus()
        for key in ("ArrowLeft", "Enter"):
            page.keyboard.press(key)
        expect(drawer).to_contain_text(f"{name}, version 1")


def test_a_model_is_dropped_split_rolled_back_and_deleted(server, browser):
    def serving():
        return server.answer("page-life", ROW)["version"]

    server.upload("page-life", scale(2), NO_OPENCL)
    with visit(browser, server, "/#/models") as page:
        drop(page.locator(".drop"), {"page life.onnx": scale(3).SerializeToString()})
        expect(page.get_by_role("textbox", name="Name")).to_have_value("page-life")
        page.keyboard.press("Enter")
        expect(page.locator(".steps")).to_contain_text("CheckingTiming batchesCompilingTuning")
        expect(page.get_by_text("Version 2 of page-life is ready.")).to_be_visible()
        assert serving() == 2

        entry, dialog = region(page, "page-life"), page.get_by_role("dialog")
        press(entry, "Versions")
        press(entry, "Split traffic")
        dialog.get_by_label("Version 1").fill("90")
        dialog.get_by_label("Version 2").fill("10")
        press(dialog, "Save")
        expect(entry).to_contain_text("90% to version 1, 10% to version 2")
        assert server.get("/models/page-life/aliases/default").json()["weights"]["2"] == 10
        press(entry, "Roll back")
        press(dialog, "Roll back")
        expect(entry).to_contain_text("100% to version 1")
        assert serving() == 1

        press(entry, "Add an alias")
        dialog.get_by_label("Alias").fill("stable")
        page.keyboard.press("Enter")
        expect(entry).to_contain_text("stable 100% to version 1")

        press(entry, "Delete model")
        page.keyboard.press("Enter")  # the focus starts on Cancel
        expect(dialog).to_have_count(0)
        press(entry.get_by_role("row", name="Version 2"), "Delete")
        press(dialog, "Delete")
        expect(entry).to_contain_text("1 version stored")
        press(entry, "Delete model")
        press(dialog, "Delete")
        expect(entry).to_have_count(0)
        assert server.get("/models/page-life").status_code == 404


def test_a_photo_gets_labels_and_the_slider_changes_its_fate(server, browser, classifier):
    with visit(browser, server, "/#/try/classifier", refusals=[422]) as page:
        answer = region(page, "Answer")
        page.get_by_label("Deadline in ms").fill("60000")
        drop(page.locator(".drop"), {"cat.jpg": PHOTO.read_bytes()})
        for text in ("<c>", "Throughput lane", "Decoding", "Running", "Deadline 60 s"):
            expect(answer).to_contain_text(text)
        choose(page, "Latency")
        expect(answer).to_contain_text("OpenCL · FP32")
        page.get_by_role("slider").press("Home")
        expect(answer).to_contain_text("Refused at once")


@pytest.mark.slow
def test_a_bad_upload_says_why_and_leaves_nothing(server, browser):
    with visit(browser, server, "/#/models") as page:
        drop(page.locator(".drop"), {"page-bad.onnx": mlp(8, 8).SerializeToString()[:-40]})
        press(page, "Upload")
        expect(page.get_by_role("alert")).to_contain_text("cut short")
    assert server.get("/models/page-bad").status_code == 404


@pytest.mark.slow
def test_names_stay_text_in_the_graph_and_in_the_curl_line(server, browser):
    named = model("(float[N, 3] x) => (float[N, 3] y) { h = Relu(x) y = Tanh(h) }")
    named.graph.input[0].name = named.graph.node[0].input[0] = f"in{MARKUP}"
    named.graph.node[1].name = f"node{MARKUP}"
    server.upload("page-names", named, NO_OPENCL)
    allowed = ["clipboard-read", "clipboard-write"]
    with visit(browser, server, "/#/models/page-names", permissions=allowed) as page:
        expect(region(page, "Inputs and outputs")).to_contain_text(f"in{MARKUP}")
        graph = region(page, "Graph")
        graph.locator(".layer", has_text="Tanh").click()
        expect(graph.locator(".facts")).to_contain_text(f"node{MARKUP}")
        expect(page.locator("main img")).to_have_count(0)
        press(page, "Copy")
        expect(page.get_by_text("Copied.")).to_be_visible()
        line = page.evaluate("navigator.clipboard.readText()")
    printed = run_copied(line.replace("?", "?on_miss=run&"))
    assert json.loads(printed)["outputs"]["y"] == [[pytest.approx(0.4621, abs=1e-4)] * 3]


@pytest.mark.slow
def test_the_graph_is_searched_zoomed_and_walked_by_keyboard(server, browser, classifier):
    with visit(browser, server, "/#/models/classifier") as page:
        graph = region(page, "Graph")
        first = graph.locator(".layer").first
        width = first.bounding_box()["width"]
        press(graph, "Zoom in")
        assert first.bounding_box()["width"] == pytest.approx(1.5 * width, rel=0.02)
        graph.get_by_role("application").focus()
        for _ in range(2):
            page.keyboard.press("ArrowDown")
        expect(graph.locator(".facts")).to_contain_text("FusedConv conv1BatchNormalization bn1")
        graph.get_by_role("searchbox").fill("gemm")
        expect(graph).to_contain_text("1 layer found")
        graph.locator(".found button").click()
        expect(graph.locator(".facts")).to_contain_text("of a run")


def test_a_label_that_the_graph_shows_is_found_and_enter_brings_it_into_view(
    server, browser, classifier
):
    with visit(browser, server, "/#/models/classifier") as page:
        graph = region(page, "Graph")
        for _ in range(4):
            press(graph, "Zoom in")
        graph.get_by_role("searchbox").fill("Conv + BN")
        seen = set()
        for _ in range(2):
            page.keyboard.press("Enter")
            expect(chosen := graph.locator(".layer.chosen")).to_contain_text("Conv + BN")
            expect(chosen).to_be_in_viewport(ratio=0.99)
            seen.add(chosen.get_attribute("data-layer"))
        assert len(seen) == 2


@pytest.mark.slow
def test_boxes_are_drawn_where_they_were_found(server, browser):
    text = """(float[1, 3, 8, 8] x) => (float[1, 1, 4] boxes, float[1, 1, 2] scores)
        { boxes = Identity(where) scores = Identity(sure) }"""
    detector = model(text, where=np.float32([[[0.25, 0.5, 0.75, 1]]]), sure=np.float32([[[0, 1]]]))
    detect = {"boxes": "boxes", "scores": "scores"}
    config = {"image": {}, "labels": ["background", MARKUP], "detect": detect}
    sideways = saved(Image.new("RGB", (200, 100)), "JPEG", exif=oriented(6))
    server.upload("page-boxes", detector, NO_OPENCL | config)
    with visit(browser, server, "/#/try/page-boxes") as page:
        page.get_by_label("Deadline in ms").fill("0")
        drop(page.locator(".drop"), {"sideways.jpg": sideways})
        expect(page.locator(".box")).to_have_text(MARKUP)
        box, photo = (page.locator(each).bounding_box() for each in (".box", ".picture img"))
        shares = [(box["x"] - photo["x"]) / photo["width"], box["height"] / photo["height"]]
        assert shares == pytest.approx([0.25, 0.5], abs=0.02)


@pytest.mark.slow
def test_a_text_model_is_uploaded_with_its_files_and_takes_text_and_json(server, browser):
    files = {
        "page-text.onnx": attention().SerializeToString(),
        "tokenizer.json": tokenizer(),
        "settings.json": json.dumps(NO_OPENCL | {"text": {"pooling": "mean"}}).encode(),
    }
    with visit(browser, server, "/#/models", refusals=[400]) as page:
        drop(page.locator(".drop"), files)
        press(page, "Upload")
        region(page, "page-text").get_by_role("link", name="Try it").click()
        page.get_by_label("Deadline in ms").fill("0")
        page.get_by_role("textbox", name="Text").fill("the dog sat")
        press(page, "Send")
        expect(region(page, "Answer")).to_contain_text("embedding8")
        choose(page, "JSON")
        press(page, "Send")
        expect(region(page, "Answer")).to_contain_text("hidden1 ")
        page.get_by_role("textbox", name="JSON").fill('{"inputs": {"ids": [1]}}')
        press(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("input_ids")


@pytest.mark.slow
def test_quantizing_shows_its_progress_and_its_report(server, browser):
    server.upload("page-int8", tiny_resnet(), NO_OPENCL | PICTURES)
    with visit(browser, server, "/#/models/page-int8") as page:
        card = region(page, "Quantize")
        drop(card.locator(".drop"), pictures(12))
        expect(card.get_by_role("progressbar")).to_be_visible()
        for text in ("Top-1 agreement", "Throughput lane", "Layers that hurt most"):
            expect(card).to_contain_text(text)
        with page.expect_download() as download:
            press(card, "Download")
        stored = server.get("/models/page-int8/file", params={"precision": "int8"}).content
        assert download.value.path().read_bytes() == stored

        page.locator(".heading").get_by_role("link", name="Try it").click()
        page.get_by_label("Deadline in ms").fill("0")
        choose(page, "INT8")
        press(page, "Use the sample photo")
        expect(region(page, "Answer")).to_contain_text("ONNX Runtime · INT8")


@pytest.mark.slow
def test_quantizing_an_embedder_takes_texts_and_shows_the_cosine(server, browser):
    files = {"model": tiny_encoder().SerializeToString(), "tokenizer": tokenizer(VOCABULARY)}
    server.post("/models/page-cosine", files=files | {"config": json.dumps(MEAN | NO_OPENCL)})
    with visit(browser, server, "/#/models/page-cosine") as page:
        card = region(page, "Quantize")
        expect(card).to_contain_text("a text on each line")
        drop(card.locator(".drop"), {"texts.txt": "\n".join(texts(16)).encode()})
        for text in ("Cosine", "floor 0.99"):
            expect(card).to_contain_text(text)


@pytest.mark.slow
def test_quantizing_a_language_model_needs_no_texts_and_shows_the_perplexity(
    server, browser, tmp_path
):
    server.post("/models/page-perplexity", files=decoder_form(tmp_path))
    with visit(browser, server, "/#/models/page-perplexity") as page:
        press(page, "Quantize without texts")
        card = region(page, "Quantize")
        expect(card).to_contain_text("Perplexity", timeout=90_000)
        for text in ("Next-token agreement", "built-in English text", "Each token"):
            expect(card).to_contain_text(text)


@pytest.mark.slow
def test_a_burst_fills_the_timeline_and_a_run_can_be_clicked(server, browser, classifier):
    with visit(browser, server, "/#/try/classifier") as page:
        press(page, "Send a burst")
        expect(page.get_by_text("on time in the latency lane")).to_be_visible()
        canvas, caption = page.locator("canvas"), region(page, "Lanes").locator(".caption")
        for x in range(0, int(canvas.bounding_box()["width"]), 20):
            canvas.hover(position=(spot := {"x": x, "y": 22}))
            if "classifier" in caption.inner_text():
                break
        canvas.click(position=spot)
        expect(page.get_by_role("dialog")).to_contain_text("Latency lane")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_phone_in_the_systems_theme(server, browser, classifier, scheme):
    server.answer("classifier", PHOTO.read_bytes())
    options = {"viewport": {"width": 360, "height": 740}, "color_scheme": scheme}
    pages = {"overview": ".covers", "models": ".entry", "models/classifier": ".layer"}
    with visit(browser, server, "/", **options) as page:
        for path, last_part in (pages | {"try/classifier": "canvas"}).items():
            page.goto(f"/#/{path}")
            page.locator(last_part).first.wait_for()
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        expect(page.locator("html")).to_have_css("color-scheme", scheme)
        press(page, "Switch between light and dark")
        page.reload()
        expect(page.locator("html")).to_have_css(
            "color-scheme", {"light": "dark"}.get(scheme, "light")
        )


@pytest.mark.slow
def test_a_missing_model_and_a_lost_server_are_told(server, browser, double):
    with visit(browser, server, "/#/models/page-none", refusals=[502]) as page:
        expect(page.get_by_role("alert")).to_contain_text("There is no model page-none")
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_role("button", name="Live")).to_be_visible()
        with held(page, "**/api/state"):
            page.route(
                "**/api/state", lambda route: route.fulfill(status=502, body="<h1>"), times=1
            )
            expect(page.get_by_text("HTTP 502")).to_be_visible()
        expect(page.get_by_text("HTTP 502")).to_have_count(0)


@pytest.mark.slow
def test_an_upload_after_a_rollback_and_an_unloaded_model_are_not_shown_as_well(server, browser):
    server.upload("page-held", scale(2), NO_OPENCL)
    server.put("/models/page-held/aliases/default", json={"version": 1})
    with visit(browser, server, "/#/models") as page:
        drop(page.locator(".drop"), {"page-held.onnx": scale(3).SerializeToString()})
        press(page, "Upload")
        expect(page.get_by_text("is ready. Traffic now goes 100% to version 1")).to_be_visible()
        press(page, "Promote version 2")
        press(page.get_by_role("dialog"), "Promote")
        expect(page.get_by_role("button", name="Promote version 2")).to_have_count(0)
        expect(page.get_by_text("Version 2 of page-held is ready.")).to_be_visible()
        assert server.answer("page-held", ROW)["version"] == 2
        server.post("/models/page-held/unload")
        page.goto("/#/overview/page-held")
        expect(page.get_by_role("alert")).to_contain_text("page-held is not serving: unloaded")


@pytest.mark.slow
def test_all_of_densenet_is_in_view_and_no_box_covers_another(server, browser):
    server.upload("page-dense", light("densenet121"), NO_OPENCL)
    with visit(browser, server, "/#/models/page-dense") as page:
        press(page, "Fit")
        edges = "all => all.map(e => e.getBoundingClientRect())"
        frame, *boxes = page.locator(".frame, .layer .back").evaluate_all(edges)
    server.delete("/models/page-dense")
    assert len(boxes) > 600
    for low, high in (("left", "right"), ("top", "bottom")):
        assert all(frame[low] <= box[low] < box[high] <= frame[high] for box in boxes)
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]


def test_saving_a_split_asks_again_if_the_traffic_moved_meanwhile(server, browser):
    for factor in (2, 3):
        server.upload("page-stale", scale(factor), NO_OPENCL)
    with visit(browser, server, "/#/models") as page:
        entry = region(page, "page-stale")
        press(entry, "Versions")
        press(entry, "Split traffic")
        server.put("/models/page-stale/aliases/default", json={"version": 1}).raise_for_status()
        expect(entry).to_contain_text("100% to version 1")
        press(page.get_by_role("dialog"), "Save")
        expect(page.get_by_text("It would send 100% to version 2.")).to_be_visible()
    assert server.answer("page-stale", ROW)["version"] == 1
