"""One caller's deadly or huge request, and what it costs the others, under a real server."""

import platform
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.live import assert_error, eventually, running
from tests.onnx_models import assert_matches, mlp, model, normal, npy, scale
from tests.server.deployments.faults.test_faults import FOR_EVER, ONES, TWOS, looping

DIVIDE = model("(int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }")
DEADLY, HARMLESS = {"a": [-(2**63)], "b": [-1]}, {"a": [6], "b": [3]}
KEYS = {name: name.ljust(16, "-") for name in ("admin", "culprit")}

traps = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this division")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    (keys := folder / "keys").write_text(f"admin {KEYS['admin']}\ninfer {KEYS['culprit']}\n")
    with running(folder / "data", "--api-keys", keys, "--opencl-device", "none") as server:
        server.headers["authorization"] = f"Bearer {KEYS['admin']}"
        server.upload("k", scale(2))
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def from_culprit(server, name, inputs, **params):
    headers = {"authorization": f"Bearer {KEYS['culprit']}"}
    path = f"/models/{name}/predict"
    return server.post(path, json={"inputs": inputs}, params=params, headers=headers)


def lane_pids(server):
    for mode in ("latency", "throughput"):
        assert server.answer("k", ONES, mode=mode)["outputs"] == TWOS
    return [server.worker(mode).pid for mode in ("latency", "throughput")]


@traps
def test_deadly_inputs_fail_alone_cost_the_lanes_one_worker_and_slow_their_caller(server):
    server.upload("divide", DIVIDE)
    assert_error(from_culprit(server, "divide", DEADLY), 503, "worker_failed", "signal 8")
    workers = lane_pids(server)
    assert_error(from_culprit(server, "divide", DEADLY), 503, "worker_failed", "signal 8")
    refused = from_culprit(server, "divide", DEADLY)
    assert_error(refused, 429, "rate_limited", "slowed")
    assert refused.json()["retry_after_ms"] > 10_000

    own = from_culprit(server, "divide", HARMLESS).json()
    assert own["outputs"] == {"y": [2]} and "worker of their own" in own["served"]["fallback"]
    other = server.answer("divide", HARMLESS, mode="throughput")
    assert other["outputs"] == {"y": [2]} and "fallback" not in other["served"]
    assert "fallback" not in from_culprit(server, "k", ONES, mode="throughput").json()["served"]
    assert server.get("/models/divide").json()["state"] == "ready"
    assert lane_pids(server) == workers
    assert server.metric("duolane_quarantined_requests_total") >= 4


@traps
def test_a_request_that_shared_a_deadly_batch_is_answered_and_its_caller_cleared(server, pool):
    server.upload("shared", DIVIDE)
    lane_pids(server)
    with server.throughput_lane_held():
        sent = [pool.submit(server.predict, "k", ONES, mode="throughput")]
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        sent.append(pool.submit(from_culprit, server, "shared", DEADLY, mode="throughput"))
        sent.append(pool.submit(server.predict, "shared", HARMLESS, mode="throughput"))
        eventually(lambda: server.metric("duolane_waiting_requests") == 2)
    assert [each.result().status_code for each in sent] == [200, 503, 200]
    assert sent[2].result().json()["outputs"] == {"y": [2]}
    # In the latency lane, which takes over while the worker is replaced, all runs are fallbacks.
    assert "fallback" not in server.answer("shared", HARMLESS, mode="throughput")["served"]


def test_a_run_that_never_ends_holds_up_no_other_caller(server, pool):
    server.upload("loop", looping())
    hung = pool.submit(from_culprit, server, "loop", FOR_EVER)
    eventually(lambda: server.metric("duolane_running_batches") == 1)
    for mode in ("latency", "throughput"):
        assert "worker of" not in str(server.answer("loop", {"turns": 3}, mode=mode)["served"])
    assert not hung.done()

    # Nor its own caller's, even if that sends another: they may be clients behind one proxy.
    quarantined = server.metric("duolane_quarantined_requests_total")
    again = pool.submit(from_culprit, server, "loop", {"turns": 2**61})
    eventually(lambda: server.metric("duolane_quarantined_requests_total") > quarantined)
    eventually(lambda: server.metric("duolane_running_batches") == 2)
    assert from_culprit(server, "loop", {"turns": 3}).status_code == 200
    assert not hung.done() and not again.done()
    for each in (hung, again):  # rather than wait for --run-timeout-s
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        server.worker("long-quarantine").kill()
        assert_error(each.result(), 503, "worker_failed")


@pytest.mark.slow
def test_a_model_that_fails_on_its_own_sample_is_set_aside_and_comes_back_by_itself(server, pool):
    # Long enough to be caught running. The signal stands in for a crash in the engine.
    steady = model(
        """(float[2] start) => (float[2] y) {
            y = Loop(turns, , start) <body = turn (int64 i, bool go, float[2] x) =>
                (bool more, float[2] next) { more = Identity(go) next = Tanh(x) }>
        }""",
        turns=np.int64(150_000),
    )
    server.upload("steady", steady)

    def crash_the_next_run():
        deaths = server.metric("duolane_worker_deaths_total")
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        server.worker("throughput").send_signal(signal.SIGSEGV)
        eventually(lambda: server.metric("duolane_worker_deaths_total") > deaths)

    def quarantine():
        return next((each for each in server.workers() if "quarantine" in each.cmdline()), None)

    if running_already := quarantine():
        running_already.suspend()
    pool.submit(server.predict, "steady", {"start": [1, 2]}, mode="throughput")
    crash_the_next_run()
    # With the request's retry held back, the next two runs are of the sample.
    (held := eventually(quarantine)).suspend()
    for _ in range(2):
        crash_the_next_run()
    eventually(lambda: server.get("/models/steady").json()["state"] == "failed")
    held.resume()
    assert "used to run" in server.get("/models/steady").json()["reason"]
    assert server.metric("duolane_versions_set_aside_total") == 1
    eventually(lambda: server.predict("steady", {"start": [1, 2]}).status_code == 200)


def test_other_requests_run_between_the_pieces_of_a_big_one(server, pool):
    network, rows = mlp(4, 2048, 2048, 2), normal(40_000, 4)
    server.upload("wide", network)
    big = pool.submit(server.answer, "wide", npy(rows), mode="throughput")
    eventually(lambda: server.metric("duolane_running_batches") == 1)
    for params in ({}, {"mode": "throughput", "deadline_ms": 1000}):
        assert server.answer("k", ONES, **params)["outputs"] == TWOS
    assert server.metric("duolane_answers_total", model="wide") == 0
    assert big.result()["served"]["batch_size"] == len(rows)
    picked = np.array(big.result()["outputs"]["y"])[::97]
    assert_matches({"y": picked}, network, {"x": rows[::97]})


def test_a_big_request_whose_worker_is_killed_twice_is_not_tried_for_ever(server, pool):
    server.upload("wide", mlp(4, 2048, 2048, 2))
    big = pool.submit(server.predict, "wide", npy(normal(200_000, 4)), mode="throughput")
    for _ in range(2):
        eventually(lambda: server.metric("duolane_running_batches") == 1)
        before = server.metric("duolane_worker_deaths_total")
        server.worker("throughput").kill()
        eventually(lambda n=before: server.metric("duolane_worker_deaths_total") > n)
    assert_error(big.result(), 503, "worker_failed", "second try")
