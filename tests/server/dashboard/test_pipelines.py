"""The dashboard draws a pipeline, and Try it names its boxes."""

import re

from playwright.sync_api import expect

from tests.browser import drop, region, visit
from tests.pipelines import BLACK, BLUE, RED, namer, photo


def test_try_it_names_the_boxes_and_the_drawing_then_has_each_steps_time_and_lane(server, browser):
    name = namer(server)
    with visit(browser, server, f"/#/try/{name}") as page:
        expect(page.get_by_role("heading", level=1)).to_contain_text("Pipeline")
        page.get_by_label("Deadline in ms").fill("0")
        drop(page.locator(".drop"), {"squares.png": photo(RED, BLACK, BLUE)})
        expect(page.locator(".picture .box")).to_have_text(["red", "blue"])
        rows = region(page, "Answer").locator("tbody tr")
        expect(rows).to_have_text([re.compile("^find.*1 row"), re.compile("^name.*2 rows")])

        page.get_by_role("link", name="Version 1").click()
        boxes = region(page, "Steps").locator("svg .layer")
        expect(boxes).to_have_count(3)
        expect(boxes.last).to_have_text(
            re.compile(r"name[\d.]+ m?seach · colours(Throughput|Latency)")
        )
        page.get_by_role("link", name="Models").first.click()
        expect(region(page, name)).to_contain_text("Runs squares, colours")
