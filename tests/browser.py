"""Headless Chromium, in which any error and any request to another host fails the test."""

import base64
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import Error, expect, sync_playwright

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PATIENCE_MS = 120_000

# Chromium logs every answer that is not a success, however well the page handles it.
_REFUSAL = re.compile(r"Failed to load resource: the server responded with a status of (\d+)")
_NO_ANSWER = "Failed to load resource: net::ERR_"

_DROP = """(zone, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of files) {
        const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], name));
    }
    zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--disable-gpu"])


@contextmanager
def visit(browser, server, path, refusals=(), has_outage=False, unanswered=None, **options):
    """`refusals` are the statuses that the test provokes, in order.

    Requests that match `unanswered` wait for ever.
    """
    with browser.new_context(base_url=server.url, reduced_motion="reduce", **options) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        elsewhere, errors, statuses = [], [], []

        def note(message):
            if refusal := _REFUSAL.match(message.text):
                statuses.append(int(refusal[1]))
            elif has_outage and message.text.startswith(_NO_ANSWER):
                pass
            elif message.type in ("error", "warning"):
                errors.append(message.text)

        page.route(
            lambda url: not url.removeprefix("blob:").startswith(f"{server.url}/"),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        if unanswered:
            page.route(unanswered, lambda route: None)
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.goto(path)
        try:
            yield page
        finally:
            assert (elsewhere, errors) == ([], [])
        assert statuses == list(refusals), statuses


@contextmanager
def held(page, pattern):
    """Requests for such addresses wait in the browser until the block ends. Yields their routes."""
    routes, is_open = [], False
    page.route(pattern, lambda route: route.fallback() if is_open else routes.append(route))
    yield routes
    is_open = True
    for route in routes:
        route.fallback()


@contextmanager
def rewritten(page, pattern, edit):
    """Within the block, `edit` changes the JSON of such answers in place before the page has it."""

    def answer(route):
        with suppress(Error):  # the page may give a request up, or close, meanwhile
            edit(document := route.fetch().json())
            route.fulfill(json=document)

    page.route(pattern, answer)
    yield
    page.unroute(pattern, answer)


def drop(zone, files):
    """As if these files, by name, were dragged there."""
    zone.evaluate(_DROP, [[name, base64.b64encode(data).decode()] for name, data in files.items()])


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def confirm(page, verb, *words):
    """Agrees to the question that is open, which must have these words."""
    dialog = page.get_by_role("dialog").filter(has=page.get_by_role("button", name=verb))
    for each in words:
        expect(dialog).to_contain_text(each)
    press(dialog, verb)
    expect(page.get_by_role("dialog")).to_have_count(0)


def choose(scope, label):
    scope.get_by_role("radiogroup").get_by_text(label, exact=True).click()


def run_copied(command, folder=None, **variables):
    """What a line from the page prints in a shell, or its Python does."""
    environment = os.environ | {"no_proxy": "*", "NO_PROXY": "*"} | variables
    program = ["sh", "-c"] if command.startswith("curl") else [sys.executable, "-c"]
    done = subprocess.run(
        [*program, command], capture_output=True, check=True, cwd=folder, env=environment
    )
    return done.stdout.decode()
