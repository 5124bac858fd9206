"""Version n of each model here multiplies by n, so an answer shows which version gave it."""

import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.live import NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import scale
from tests.uploads import with_external_data, zipped


def answered_by(server, name):
    answer = server.answer(name, {"x": [[1, 1, 1]]})
    assert answer["outputs"]["y"] == [[answer["version"]] * 3]
    return answer["version"]


def point(server, name, alias, **target):
    return server.put(f"/models/{name}/aliases/{alias}", content=json.dumps(target))


def outcome(server, response):
    """The description of an upload that was not waited for, once it has ended."""
    assert response.status_code == 202, response.text
    location = response.headers["location"]
    eventually(lambda: server.get(location).json()["state"] != "loading")
    return server.get(location).json()


@pytest.fixture(scope="module")
def pair(server):
    """Version 1 serves, and version 2 is staged."""
    server.upload("pair", scale(1), NO_OPENCL)
    assert server.upload("pair", scale(2), activate=False)["staged"]
    return "pair"


def test_a_staged_version_serves_only_when_it_is_named(server, pair):
    assert (answered_by(server, pair), answered_by(server, "pair/versions/2")) == (1, 2)
    assert point(server, pair, "next", version=2).json() == {"version": 2}
    assert (answered_by(server, pair), answered_by(server, "pair/versions/next")) == (1, 2)
    assert server.get("/models/pair/versions/next").json()["aliases"] == ["next"]
    assert_error(server.delete("/models/pair/versions/2"), 409, "conflict", "next")
    assert_error(server.post("/models/pair/versions/2/unload"), 409, "conflict", "next")
    assert_error(server.delete("/models/pair/versions/next"), 404, "not_found", "number")
    assert server.delete("/models/pair/aliases/next").json() == {"version": 2}
    assert_error(server.predict("pair/versions/next", b"{}"), 404, "not_found", "'next'")


def test_a_canary_gets_its_share_and_a_rollback_takes_it_away(server, pair):
    weights = {"1": 80, "2": 20}
    point(server, pair, "default", weights=weights)
    assert server.get("/models/pair/aliases").json() == {"default": {"weights": weights}}
    assert server.get("/models/pair").json()["version"] == 1
    seen = Counter(answered_by(server, pair) for _ in range(300))
    assert 25 < seen[2] < 100  # five standard deviations around 60
    point(server, pair, "default", weights={"1": 1, "2": 0})
    assert {answered_by(server, pair) for _ in range(30)} == {1}
    server.delete("/models/pair/aliases/default")


@pytest.mark.parametrize(
    ("alias", "target", "status", "mention"),
    [
        ("7", {"version": 1}, 400, "letter"),
        (".a", {"version": 1}, 400, "not a valid alias"),
        ("a", {}, 400, "either"),
        ("a", {"version": 1, "weights": {"1": 1}}, 400, "either"),
        ("a", {"version": True}, 400, "version"),
        ("a", {"weights": {"1": 0}}, 400, "above 0"),
        ("a", {"weights": {"1": 2, "2": -1}}, 400, "weights.2"),
        ("a", {"weights": {"1": 1, "9": 1}}, 404, "'9'"),
    ],
)
def test_a_bad_alias_changes_nothing(server, pair, alias, target, status, mention):
    code = "bad_input" if status == 400 else "not_found"
    assert_error(point(server, pair, alias, **target), status, code, mention)
    assert server.get("/models/pair/aliases").json() == {}


def test_an_upload_that_is_not_waited_for_shows_its_progress_or_its_failure(server):
    server.upload("later", scale(1), NO_OPENCL)
    with server.throughput_lane_held():
        accepted = server.send_model("later", scale(2), wait="none")
        location = accepted.headers["location"]
        eventually(lambda: "throughput" in server.get(location).json()["progress"])
        assert server.send_model("later", scale(2), wait="none").headers["location"] == location
        assert server.get("/models/later").json()["version"] == 1
        assert_error(point(server, "later", "a", version=2), 409, "conflict", "loading")
        assert point(server, "later", "a", version=1).status_code == 200
    assert (outcome(server, accepted)["state"], answered_by(server, "later")) == ("ready", 2)

    failed = outcome(server, server.send_model("later", scale(3), {"labels": ["a"]}, wait="none"))
    assert failed["state"] == "failed" and "1 labels" in failed["reason"]
    assert answered_by(server, "later") == 2
    assert server.upload("later", scale(4))["config"] == NO_OPENCL


def test_swapping_under_load_loses_no_request(server):
    server.upload("swap", scale(1), NO_OPENCL)
    seen, done = Counter(), threading.Event()

    def keep_asking():
        while not done.is_set():
            seen[answered_by(server, "swap")] += 1

    def until_it_answers(version):
        before = seen[version]
        eventually(lambda: seen[version] > before + 20 or any(c.done() for c in clients))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            server.upload("swap", scale(2))
            until_it_answers(2)
            point(server, "swap", "default", version=1).raise_for_status()
            until_it_answers(1)
            outcome(server, server.send_model("swap", scale(3), wait="none"))
            point(server, "swap", "default", weights={"2": 1, "3": 1}).raise_for_status()
            server.delete("/models/swap/versions/1").raise_for_status()
            until_it_answers(3)
            assert server.send_model("swap", b"junk").status_code == 400
            server.delete("/models/swap/aliases/default").raise_for_status()
            server.delete("/models/swap/versions/3").raise_for_status()
            until_it_answers(2)
        finally:
            done.set()
    for client in clients:
        client.result()
    assert set(seen) == {1, 2, 3}


@pytest.mark.slow
def test_a_restart_keeps_aliases_staging_unloading_and_accepted_uploads(tmp_path):
    flags = ("--opencl-device", "none")
    graph, weights = with_external_data(scale(1))
    with running(tmp_path / "data", *flags) as server:
        server.upload("m", zipped({"m.onnx": graph, "weights.bin": weights}), activate=False)
        assert_error(server.predict("m", b"{}"), 503, "not_ready", "staged")
        assert server.send_model("m", zipped({"m.onnx": graph, "weights.bin": weights})).is_success
        server.upload("m", scale(2))
        assert server.post("/models/m/versions/2/unload").json()["state"] == "unloaded"
        assert answered_by(server, "m") == 1
        point(server, "m", "stable", version=1)
        assert server.send_model("m", scale(3), wait="none", activate=False).status_code == 202

    shutil.move(tmp_path / "data", tmp_path / "moved")
    next((tmp_path / "moved" / "cache").rglob("*.weights")).unlink()
    with running(tmp_path / "moved", *flags) as server:
        names = ("m", "m/versions/stable", "m/versions/3")
        assert [answered_by(server, name) for name in names] == [1, 1, 3]
        assert_error(server.predict("m/versions/2", b"{}"), 503, "not_ready", "unloaded")
        assert server.post("/models/m/load").json()["version"] == answered_by(server, "m") == 2

        assert server.post("/models/m/unload").json()["state"] == "unloaded"
        assert server.delete("/models/m").json()["deleted"] == [1, 2, 3]
        server.upload("m", scale(4))
        assert (answered_by(server, "m"), server.get("/models/m/aliases").json()) == (4, {})


def traffic(server, name):
    """Each version's share, which the list of models and every description must agree on."""
    [listed] = [each for each in server.get("/models").json()["models"] if each["name"] == name]
    shares = {each["version"]: each["traffic"] for each in listed["rollout"]["versions"]}
    for number, share in shares.items():
        assert server.get(f"/models/{name}/versions/{number}").json()["traffic"] == share
    return shares


def test_the_shares_of_traffic_are_those_of_the_versions_that_really_answer(server):
    server.upload("shared", scale(1), NO_OPENCL, activate=False)
    assert traffic(server, "shared") == {1: 0}
    server.upload("shared", scale(2))
    assert traffic(server, "shared") == {1: 0, 2: 1}
    point(server, "shared", "default", weights={"1": 90, "2": 10})
    assert traffic(server, "shared") == {1: 0.9, 2: 0.1}
    server.post("/models/shared/unload")
    assert traffic(server, "shared") == {1: 0, 2: 0}

    server.post("/models/shared/versions/2/load")
    assert traffic(server, "shared") == {1: 0, 2: 1}
    assert {answered_by(server, "shared") for _ in range(20)} == {2}
    model = server.get("/models/shared").json()
    assert (model["version"], model["state"], model["rollout"]["next_in_line"]) == (2, "ready", [2])
    assert model["rollout"]["aliases"] == {
        "default": {"weights": {"1": 90, "2": 10}, "traffic": {"2": 1}}
    }


def test_promoting_a_version_unstages_it_and_a_canary_does_not(server):
    server.upload("promoted", scale(1), NO_OPENCL)
    server.upload("promoted", scale(2), activate=False)
    point(server, "promoted", "default", weights={"1": 9, "2": 1})
    server.delete("/models/promoted/aliases/default")
    assert answered_by(server, "promoted") == 1

    point(server, "promoted", "default", version=2)
    assert not server.get("/models/promoted/versions/2").json()["staged"]
    server.delete("/models/promoted/aliases/default")
    assert answered_by(server, "promoted") == 2


def test_an_alias_can_be_set_only_if_it_is_new(server, pair):
    path = "/models/pair/aliases/once"
    assert server.put(f"{path}?replace=false", json={"version": 1}).status_code == 200
    assert_error(server.put(f"{path}?replace=false", json={"version": 2}), 409, "conflict", "once")
    assert server.delete(path).json() == {"version": 1}


def test_weights_that_give_no_traffic_are_refused_in_plain_words(server, pair):
    assert point(server, pair, "none", weights={"1": 0, "2": 0}).json()["error"] == (
        "No version would get any traffic. Give at least one a weight above 0."
    )
    refusal = point(server, pair, "none", weights={"1": -1})
    assert_error(refusal, 400, "bad_input", "`weights.1` must be 0 or more, not -1.")
