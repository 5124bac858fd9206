import pytest
from playwright.sync_api import expect

from tests.browser import press, visit
from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import scale

pytestmark = pytest.mark.slow

ADMIN, TENANT, CALLER = (f"{who}-0123456789abcdef" for who in ("admin", "tenant", "caller"))
KEYS = f"admin {ADMIN}\nadmin {TENANT} models=ours\ninfer {CALLER}\n"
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


def test_a_revoked_key_clears_the_page(keyed, keys, browser):
    with visit(browser, keyed, "/", refusals=[401]) as page:
        enter(page, TENANT)
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        keys.write_text(KEYS.replace(f"admin {TENANT}", "# revoked"))
        try:
            expect(page.get_by_label("API key")).to_be_visible()
        finally:
            keys.write_text(KEYS)
