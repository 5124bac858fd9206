"""Try it shows each task as a person would look at it."""

import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.browser import choose, drop, press, region, run_copied, visit
from tests.live import NO_OPENCL
from tests.onnx_models import model
from tests.pictures import saved
from tests.server.protocols.native.test_tasks import TAGGER, TAGS, send
from tests.server.protocols.openai.test_clients import CAT_COUNTER

# A cat and a dog lie at right angles, and no other word counts.
PETS = np.float32([[0, 0]] * 5 + [[1, 0], [0, 1]] + [[0, 0]] * 2)


def fill(page, **texts):
    page.get_by_label("Deadline in ms").fill("0")
    for label, text in texts.items():
        page.get_by_role("textbox", name=label.replace("_", " "), exact=True).fill(text)


def test_passages_are_ranked_and_the_models_curl_line_ranks_too(server, browser):
    send(server, "task-rank", CAT_COUNTER, {"labels": ["relevant"]}, True).raise_for_status()
    with visit(browser, server, "/#/try/task-rank") as page:
        expect(page.get_by_role("heading", level=1)).to_contain_text("Reranking")
        fill(page, Query="the cat", Passages="dog\n\n<b>cat cat\nthe cat")
        press(page, "Send")
        ranked = region(page, "Answer").get_by_role("listitem")
        expect(ranked).to_have_text(["1<b>cat cat88.1%", "2the cat73.1%", "3dog26.9%"])
        choose(page, "Text")
        press(page, "Send")
        expect(ranked).to_have_text(["relevant50%"])

        page.get_by_role("link", name="Version 1").click()
        line = region(page, "Call it").locator("code").inner_text()
        expect(page.get_by_role("heading", level=1)).to_contain_text("Reranking")
    answer = json.loads(run_copied(line.replace("?deadline_ms", "?on_miss=run&deadline_ms")))
    assert answer["results"][0]["index"] == 1


def test_entities_are_marked_in_place_after_an_emoji(server, browser):
    send(server, "task-tags", TAGGER, {"labels": TAGS}, True).raise_for_status()
    with visit(browser, server, "/#/try/task-tags") as page:
        fill(page, Text="\N{CAT FACE}\N{CAT FACE} The CAT ŻÓŁW sat, <i> cat!")
        press(page, "Send")
        expect(page.locator("mark span")).to_have_text(["CAT ŻÓŁW", "cat"])
        whole = "\N{CAT FACE}\N{CAT FACE} The CAT ŻÓŁWPET 99.99% sat, <i> catPET 99.99%!"
        expect(page.locator(".marked")).to_have_text(whole)


def test_texts_are_compared_with_the_chosen_prompt(server, browser):
    text = "(int64[N, L] input_ids) => (float[N, L, 2] y) { y = Gather(table, input_ids) }"
    config = {"text": {"pooling": "mean", "prompts": {"doggy": "dog "}}}
    send(server, "task-texts", model(text, table=PETS), config, True).raise_for_status()
    with visit(browser, server, "/#/try/task-texts") as page:
        fill(page, Texts="the cat\ndog\ncat dog")
        press(page, "Send")
        first = page.locator(".similarity tbody tr").first
        expect(first.locator("th, td")).to_have_text(["1the cat", "1.00", "0.00", "0.71"])
        page.get_by_label("Prompt").select_option("doggy")
        press(page, "Send")
        expect(first.locator("td")).to_have_text(["1.00", "0.71", "0.95"])


@pytest.mark.slow
def test_a_classifier_takes_a_second_text_as_a_pair(server, browser):
    text = """(int64[N, L] input_ids, int64[N, L] token_type_ids) => (float[N, 2] logits) {
        pets = Gather(table, input_ids)
        is_second = Cast<to = 1>(token_type_ids)
        column = Unsqueeze(is_second, last)
        counted = Mul(pets, column)
        logits = ReduceSum<keepdims = 0>(counted, axis)
    }"""
    judge = model(text, table=PETS, last=[2], axis=[1])
    send(server, "task-pair", judge, {"labels": ["cats", "dogs"]}, True).raise_for_status()
    with visit(browser, server, "/#/try/task-pair") as page:
        classes = region(page, "Answer").get_by_role("listitem")
        fill(page, Text="cat")
        press(page, "Send")
        expect(classes).to_have_text(["cats50%", "dogs50%"])
        fill(page, Second_text="dog")
        press(page, "Send")
        expect(classes).to_have_text(["dogs73.1%", "cats26.9%"])


@pytest.mark.slow
def test_photos_are_compared(server, browser):
    text = """(float[N, 3, 4, 4] x) => (float[N, 3] y)
        { mean = GlobalAveragePool(x) y = Flatten(mean) }"""
    server.upload("task-photos", model(text), NO_OPENCL | {"image": {}, "image_embedding": {}})
    red, blue, yellow = (saved(Image.new("RGB", (8, 8), c)) for c in ("red", "blue", "yellow"))
    with visit(browser, server, "/#/try/task-photos") as page:
        fill(page)
        drop(page.locator(".drop"), {"red.png": red})
        expect(region(page, "Answer")).to_contain_text("1, 0, 0")
        drop(page.locator(".drop"), {"blue.png": blue, "yellow.png": yellow})
        first = page.locator(".similarity tbody tr").first
        expect(first.locator("td")).to_have_text(["1.00", "0.00", "0.71"])
        expect(first.get_by_alt_text("red.png")).to_be_visible()


@pytest.mark.slow
def test_a_box_that_reaches_past_the_picture_is_drawn_within_it(server, browser):
    text = """(float[1, 3, 8, 8] x) => (float[1, 1, 4] boxes, float[1, 1, 1] scores)
        { boxes = Identity(where) scores = Identity(sure) }"""
    detector = model(text, where=np.float32([[[-0.5, -1, 0.5, 2]]]), sure=np.float32([[[1]]]))
    server.upload("task-past", detector, NO_OPENCL | {"image": {}, "detect": {"clip": False}})
    with visit(browser, server, "/#/try/task-past") as page:
        fill(page)
        drop(page.locator(".drop"), {"wide.png": saved(Image.new("RGB", (200, 100)))})
        box, label, photo = (
            page.locator(each).bounding_box() for each in (".box", ".box span", ".picture img")
        )
    assert box == pytest.approx(photo | {"width": 100}, abs=1)
    assert label["y"] >= photo["y"]
