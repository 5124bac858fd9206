from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from tests.browser import drop, held, press, region, run_copied, visit
from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import scale

pytestmark = pytest.mark.slow

ADMIN, TENANT, CALLER, FRUGAL, LEAVER = (
    f"{who}-0123456789abcdef" for who in ("admin", "tenant", "caller", "frugal", "leaver")
)
KEYS = f"admin {ADMIN}\nadmin {TENANT} models=ours\ninfer {CALLER}\nadmin {FRUGAL} rate=2\n"
ROW = {"x": [[1, 2, 3]]}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keyed") / "keys").write_text(KEYS)
    return file


@pytest.fixture(scope="module")
def keyed(keys):
    with running(keys.with_name("data"), "--api-keys", keys, "--opencl-device=none") as server:
        server.headers.update(bearer(ADMIN))
        for name, requests in (("ours", 1), ("secret", 3)):
            server.upload(name, scale(2), NO_OPENCL)
            server.predict(name, ROW, deadline_ms=0.001)
            for _ in range(requests):
                server.answer(name, ROW)
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_a_key_for_one_model_hears_nothing_of_another(keyed):
    def live(key, **params):
        return keyed.get("/dashboard/api/live", headers=bearer(key), params=params)

    def answers(key, **params):
        seconds = live(key, **params).json()["seconds"]
        lanes = [lane for second in seconds for lane in second["traffic"]["lanes"].values()]
        return sum(sum(lane["batch_sizes"].values()) for lane in lanes)

    eventually(lambda: answers(ADMIN) == 4)
    assert (answers(TENANT), answers(TENANT, model="secret")) == (1, 0)
    assert "secret" in live(ADMIN).text
    assert "secret" not in live(TENANT).text + live(TENANT, model="secret").text
    assert {span["model"] for span in live(TENANT).json()["spans"]} == {"ours"}
    assert_error(live(CALLER), 403, "forbidden")
    assert_error(live("wrong"), 401, "unauthenticated")
    for key, name in ((TENANT, "secret"), (CALLER, "ours")):
        for route in ("graph", "burst", "tune"):
            path = f"/dashboard/api/models/{name}/versions/1/{route}"
            assert_error(keyed.post(path, headers=bearer(key)), 403, "forbidden")
    offer = keyed.get("/dashboard/api/models/secret/versions/1/offer", headers=bearer(TENANT))
    assert_error(offer, 403, "forbidden")


def test_the_page_asks_for_a_key_and_offers_only_what_it_allows(keyed, browser):
    with visit(browser, keyed, "/") as page:
        enter(page, "not-a-key")
        expect(page.get_by_role("alert")).to_contain_text("does not know this key")
        enter(page, TENANT)
        expect(page.get_by_label("Model", exact=True)).to_have_text("All modelsours")
        assert "secret" not in page.content() and TENANT not in page.content() + page.url

        press(page, "Forget key")
        enter(page, CALLER)
        entry = page.get_by_role("region", name="ours")
        press(entry, "Versions")
        expect(entry.get_by_role("table")).to_be_visible()
        expect(page.locator(".drop").or_(page.get_by_text("Delete"))).to_have_count(0)
        entry.get_by_role("link", name="Try it").click()
        page.get_by_label("Deadline in ms").fill("0")
        press(page, "Send")
        expect(page.get_by_role("region", name="Answer")).to_contain_text("1, 1, 1")


def test_the_state_tells_a_key_only_of_its_own_models_and_uploads(keyed):
    def state(key):
        params = {"model": "secret"}
        return keyed.get("/dashboard/api/state", headers=bearer(key), params=params)

    keyed.post("/models/secret/uploads", content=b"not a model").raise_for_status()
    everything = state(ADMIN).json()
    assert everything["shown"]["name"] == everything["uploads"][0]["name"] == "secret"
    assert [model["name"] for model in state(TENANT).json()["models"]] == ["ours"]
    assert "secret" not in state(TENANT).text + state("wrong").text
    assert state("wrong").json()["models"] == state(CALLER).json()["uploads"] == []


@contextmanager
def accepted(keyed, keys, key):
    """An admin key that is in the file until the block ends."""

    def scope():
        return keyed.get("/access", headers=bearer(key)).json()["scope"]

    keys.write_text(f"{KEYS}admin {key}\n")
    try:
        eventually(scope)
        yield
    finally:
        keys.write_text(KEYS)
    eventually(lambda: not scope())


def all_in_the_tab(page):
    stored = page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    return page.content() + page.url + page.title() + stored


def test_a_revoked_key_clears_the_page_by_itself(keyed, keys, browser):
    with visit(browser, keyed, "/#/models/secret") as page:
        with accepted(keyed, keys, LEAVER):
            enter(page, LEAVER)
            expect(page.locator(".layer").first).to_be_visible()
        expect(page.get_by_role("alert")).to_have_text("This key is no longer accepted")
        assert "secret" not in all_in_the_tab(page) and LEAVER not in all_in_the_tab(page)


def test_a_revoked_key_is_told_what_was_not_done_and_the_next_sees_none_of_it(keyed, keys, browser):
    with visit(browser, keyed, "/#/models", refusals=[401]) as page, ExitStack() as polls:
        with accepted(keyed, keys, LEAVER):
            enter(page, LEAVER)
            drop(page.locator(".drop"), {"secret-too.onnx": b"not a model"})
            press(page, "Upload")
            notice = page.get_by_role("alert").filter(has_text="secret-too")
            expect(notice).to_contain_text("secret-too was not uploaded")
            press(entry := region(page, "secret"), "Versions")
            press(entry, "Delete model")
            # So that the click, and no poll, is the first to find out.
            polls.enter_context(held(page, "**/api/state"))
            page.wait_for_event("request")
        with page.expect_navigation(url=f"{keyed.url}/"):
            press(page.get_by_role("dialog"), "Delete")
        polls.close()
        told = "This key is no longer acceptedThe model was not deleted."
        expect(page.get_by_role("alert")).to_have_text(told)
        assert LEAVER not in all_in_the_tab(page)
        assert keyed.get("/models/secret").status_code == 200

        enter(page, TENANT)
        page.get_by_role("link", name="Models").click()
        expect(region(page, "ours")).to_be_visible()
        assert "secret" not in all_in_the_tab(page)


def test_going_back_after_forgetting_a_key_shows_nothing_that_it_saw(keyed, browser):
    with visit(browser, keyed, "/#/models") as page:
        enter(page, ADMIN)
        expect(region(page, "secret")).to_be_visible()
        page.goto("/dashboard/static/logo.svg")
        page.goto("/#/models")
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_label("Model", exact=True)).to_contain_text("secret")
        press(page, "Forget key")
        expect(page.get_by_label("API key")).to_be_visible()
        for steps in (-1, -2):  # within the page, and then to its earlier visit
            with page.expect_navigation(wait_until="commit"):
                page.evaluate("steps => history.go(steps)", steps)
            expect(page.get_by_label("API key")).to_be_visible()
            assert page.url.endswith("#/models")
            assert "secret" not in all_in_the_tab(page) and ADMIN not in all_in_the_tab(page)


def test_a_key_with_a_low_rate_tries_a_model_and_its_polls_cost_it_nothing(keyed, browser):
    for route in ("state", "live") * 5:
        keyed.get(f"/dashboard/api/{route}", headers=bearer(FRUGAL)).raise_for_status()
    with visit(browser, keyed, "/#/try/ours", refusals=[429]) as page:
        enter(page, FRUGAL)
        page.get_by_label("Deadline in ms").fill("0")
        over = {"error": "Retry later.", "code": "rate_limited", "retry_after_ms": 50}
        page.route("**/predict?*", lambda route: route.fulfill(status=429, json=over), times=1)
        press(page, "Send")
        expect(region(page, "Answer")).to_contain_text("1, 1, 1")
        expect(page.locator("canvas")).to_be_visible()
        line = region(page, "The same request").locator("code").inner_text()
    assert FRUGAL not in line and "[[1.0,1.0,1.0]]" in run_copied(line, DUOLANE_API_KEY=FRUGAL)
