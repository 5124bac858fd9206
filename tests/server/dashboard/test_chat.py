"""Try it for a model that generates text, and its requests in the live view."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser import press, region, run_copied, visit
from tests.chats import CONTEXT, upload_talker
from tests.live import eventually

QUESTION = "<b>the cat</b>"


def set_terms(page, **terms):
    patient = {"First token, ms": 60_000, "Each gap, ms": 30_000, "Temperature": 0}
    for label, value in (patient | {"Most tokens": 12} | terms).items():
        page.get_by_label(label).fill(str(value))


def test_a_chat_shows_its_answers_and_their_pace_beside_the_promise(server, browser):
    name = upload_talker(server, "try-chat")
    with visit(browser, server, f"/#/try/{name}", refusals=[422]) as page:
        expect(page.get_by_role("heading", level=1)).to_contain_text("Text generation")
        message, pace, turns = (
            page.get_by_label("Message"),
            region(page, "Pace"),
            page.locator(".turn"),
        )
        set_terms(page, **{"Each gap, ms": 0.001})
        message.fill(QUESTION)
        message.press("Enter")
        expect(pace).to_contain_text("Refused at once")
        expect(message).to_have_value(QUESTION)

        set_terms(page)
        for count in (2, 4):
            message.fill(QUESTION)
            press(page, "Send")
            expect(turns).to_have_count(count)
            expect(pace).to_contain_text("It reached its limit of tokens")
        for words in ("Promised 60 s", "Promised 30 s", "12 tokens", "On time"):
            expect(pace).to_contain_text(words)
        said = turns.all_text_contents()
        line = region(page, "The same request").locator("code").text_content()
        assert said[::2] == [QUESTION] * 2 and '"role":"assistant"' in line
        assert json.loads(run_copied(line))["choices"][0]["message"]["content"] == said[3]

        page.goto(f"/#/overview/{name}")
        rows = region(page, "Recent requests").get_by_role("row").filter(has_text="max_tokens")
        rows.first.get_by_role("button").click()
        expect(page.get_by_role("dialog")).to_contain_text("Longest gap")


@pytest.mark.slow
def test_a_model_without_a_template_goes_on_with_a_text_until_it_is_stopped(server, browser):
    name = upload_talker(server, "try-plain", chat_template=None, end_tokens=[])
    with visit(browser, server, f"/#/try/{name}") as page:
        set_terms(page, **{"Most tokens": CONTEXT - 100})
        page.get_by_label("Text to go on with").fill(QUESTION)
        press(page, "Send")
        expect(page.locator(".turn .assistant")).not_to_be_empty()
        press(page, "Stop")
        expect(region(page, "Pace")).to_contain_text("You stopped it")
        expect(region(page, "Completion").get_by_role("log")).to_contain_text(QUESTION)
        eventually(
            lambda: server.metric("duolane_generation_endings_total", model=name, ended_by="client")
        )

        page.get_by_role("link", name="Version 1").click()
        expect(region(page, "Summary")).to_contain_text("One token, alone")
        line = region(page, "Call it").locator("code").inner_text()
    assert json.loads(run_copied(line))["usage"]["completion_tokens"] == 64
