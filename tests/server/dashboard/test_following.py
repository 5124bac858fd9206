"""Every view follows the server, and no click moves traffic without saying so."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import choose, confirm, press, region, rewritten, visit
from tests.live import NO_OPENCL, free_port, running
from tests.onnx_models import scale

ROW = {"x": [[1, 2, 3]]}
GRAPH = "**/graph?*"  # it would fail if its version went while it was being timed


def two_versions(server, name, **second):
    server.upload(name, scale(2), NO_OPENCL)
    server.upload(name, scale(3), NO_OPENCL, **second)


def row(page, version):
    return page.get_by_role("row", name=f"Version {version}")


def test_a_promoted_version_keeps_the_traffic_when_the_alias_goes(server, browser):
    two_versions(server, "follow-staged", activate=False)
    with visit(browser, server, "/#/models/follow-staged", unanswered=GRAPH) as page:
        expect(row(page, 2)).to_contain_text("staged")
        press(row(page, 2), "Promote")
        assert server.answer("follow-staged", ROW)["version"] == 1
        confirm(page, "Promote", "100% to version 1", "no longer be staged")
        expect(page.get_by_label("Version", exact=True)).to_have_value("2")
        # The button is gone, and the keyboard stays in its row.
        expect(row(page, 2).get_by_role("link")).to_be_focused()

        press(page, "Remove")
        confirm(page, "Remove", "Version 2 will then take all the traffic")
        expect(row(page, 2)).to_contain_text("100%")
        assert server.answer("follow-staged", ROW)["version"] == 2


def test_a_split_shows_the_share_that_a_version_really_takes(server, browser):
    two_versions(server, "follow-split")
    server.put("/models/follow-split/aliases/default", json={"weights": {"1": 90, "2": 10}})
    with visit(browser, server, "/#/models/follow-split", unanswered=GRAPH) as page:
        title = page.get_by_role("heading", level=1)
        expect(row(page, 2)).to_contain_text("10%")
        press(page, "Unload model")
        confirm(page, "Unload", "All requests to it will fail")
        expect(title).to_contain_text("unloaded")
        press(row(page, 2), "Load")
        confirm(page, "Load", "No version takes traffic now")
        expect(row(page, 2)).to_contain_text("100%")
        expect(title).to_contain_text("ready")
        expect(page.locator(".alias")).to_contain_text("100% to version 2. Version 1 has a weight")


def test_a_model_page_follows_changes_made_beside_it_and_keeps_the_focus(server, browser):
    server.upload("follow-api", scale(2), NO_OPENCL)
    with visit(browser, server, "/#/models/follow-api", unanswered=GRAPH) as page:
        menu, top = page.get_by_label("Version", exact=True), page.locator(".heading")
        (button := page.get_by_role("button", name="Add an alias")).focus()
        server.upload("follow-api", scale(3), NO_OPENCL)
        expect(menu).to_have_value("2")
        expect(top).to_contain_text("100% to version 2")
        expect(region(page, "Call it")).to_contain_text("/versions/2/")
        expect(button).to_be_focused()

        menu.focus()
        menu.press("ArrowDown")
        expect(region(page, "Call it")).to_contain_text("/versions/1/")
        expect(menu).to_be_focused()
        server.delete("/models/follow-api/versions/1")
        expect(page.get_by_role("alert")).to_contain_text("follow-api has no version 1")
        page.get_by_role("link", name="Go to follow-api").click()
        expect(menu).to_have_text("Version 2")
        server.delete("/models/follow-api")
        expect(page.get_by_role("alert")).to_contain_text("There is no model follow-api")


@pytest.mark.slow
def test_the_list_the_menus_and_try_it_follow_changes_made_beside_them(server, browser, double):
    with visit(browser, server, f"/#/try/{double}") as page:
        menu = page.get_by_label("Model", exact=True)
        expect(menu).to_have_value(double)
        two_versions(server, "follow-all")
        menu.select_option("follow-all")
        expect(page.get_by_role("link", name="Version 2")).to_be_visible()
        server.put("/models/follow-all/aliases/default", json={"version": 1})
        expect(page.get_by_role("link", name="Version 1")).to_be_visible()

        page.goto("/#/models")
        expect(entry := region(page, "follow-all")).to_contain_text("Version 1 · 2 versions")
        server.put("/models/follow-all/aliases/default", json={"weights": {"1": 1, "2": 3}})
        expect(entry).to_contain_text("Version 2 takes 75% of the traffic")

        page.goto("/#/overview")
        expect(menu).to_contain_text("follow-all")
        server.delete("/models/follow-all")
        expect(menu).not_to_contain_text("follow-all")


def test_unloading_and_moving_an_alias_ask_first_and_weights_are_checked(server, browser):
    two_versions(server, "follow-ask")
    with visit(browser, server, "/#/models/follow-ask", unanswered=GRAPH) as page:
        dialog = page.get_by_role("dialog")
        expect(row(page, 2)).to_be_visible()
        server.put("/models/follow-ask/aliases/stable", json={"version": 1})
        expect(page.locator(".alias")).to_contain_text("stable")
        press(page, "Add an alias")
        dialog.get_by_label("Alias").fill("stable")
        dialog.get_by_label("Version 2").fill("0")
        press(dialog, "Save")
        expect(dialog.get_by_role("alert")).to_have_text(re.compile("^Give at least one version"))
        dialog.get_by_label("Version 2").fill("1")
        press(dialog, "Save")
        expect(page.get_by_role("heading", name="Move the alias stable?")).to_be_visible()
        assert server.get("/models/follow-ask/aliases/stable").json() == {"version": 1}
        confirm(page, "Move", "sends 100% to version 1", "would send 100% to version 2")
        assert server.get("/models/follow-ask/aliases/stable").json() == {"version": 2}

        server.delete("/models/follow-ask/aliases/stable")
        press(row(page, 2), "Unload")
        confirm(page, "Unload", "Version 1 will then take all the traffic")
        assert server.answer("follow-ask", ROW)["version"] == 1
        press(row(page, 2), "Load")
        confirm(page, "Load", "Version 2 will then take all the traffic")
        assert server.answer("follow-ask", ROW)["version"] == 2


def test_bad_input_is_among_the_failures_and_the_choices_outlast_a_reload(server, browser):
    name = server.upload("follow-choices", scale(2), NO_OPENCL)["name"]
    server.answer(name, ROW)
    assert server.predict(name, b"neither JSON nor a picture").status_code == 400
    assert server.post(f"/models/{name}/versions/9/predict", content=b"{}").status_code == 404
    with visit(browser, server, "/#/overview") as page:
        choose(page, "15 min")
        choose(page, "Refused or failed")
        page.get_by_label("Model", exact=True).select_option(name)
        expect(page).to_have_url(re.compile(name))
        press(page, "Live")
        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value(name)
        expect(page.get_by_role("radio", name="15 min")).to_be_checked()
        expect(page.get_by_role("button", name="Paused")).to_be_visible()
        rows = region(page, "Recent requests").locator("tbody tr")
        expect(rows).to_contain_text(["not_found", "bad_input"])
        expect(rows).to_have_count(2)
        rows.last.click()
        expect(page.get_by_role("dialog")).to_contain_text("neither JSON")


@pytest.mark.slow
def test_try_it_waits_for_a_model_and_recovers_from_a_restart(tmp_path, browser):
    def on_a_slower_machine(state):
        if offer := (state["shown"] or {}).get("offer"):
            offer["costs"] |= {"fastest_ms": 7, "tight_below_ms": 77}

    start = (tmp_path / "data", "--port", str(free_port()), "--opencl-device=none")
    with running(*start) as first, visit(browser, first, "/#/try", has_outage=True) as page:
        expect(page.get_by_text("Upload one first")).to_be_visible()
        with first.throughput_lane_held():
            first.send_model("slow", scale(2), NO_OPENCL, wait="none")
            expect(page.get_by_text("A model is loading")).to_be_visible()
        page.get_by_role("textbox", name="JSON").fill('{"inputs": [[4, 5, 6]]}')
        page.get_by_label("Deadline in ms").fill("0")
        expect(axis := page.locator(".timeline .axis")).to_be_visible()

        first.process.terminate()
        first.process.wait()
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
        expect(axis).to_contain_text("offline")

        with running(*start), rewritten(page, "**/api/state?*", on_a_slower_machine):
            expect(page.locator(".deadline")).to_contain_text("under 7 msLatency under 77 ms")
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(axis).not_to_contain_text("offline")
            press(page, "Send")
            expect(region(page, "Answer")).to_contain_text("8, 10, 12")
