"""What holds on every protocol."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.live import NO_OPENCL, eventually, free_port, running
from tests.onnx_models import normal, scale
from tests.protocols import EVERY_TYPE, PROTOCOLS, Refusal

X = {"x": np.array([[1, 2, 3], [4, 5, 6]], np.float32)}


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return PROTOCOLS[request.param]


@pytest.fixture
def infer(protocol, server):
    return partial(protocol, server)


@pytest.fixture(scope="module")
def two_versions(server):
    for factor in (3, 4):
        server.upload("contract", scale(factor), NO_OPENCL)
    return "contract"


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """A server where one request may wait."""
    flags = ("--max-queue", "1", "--opencl-device", "none", "--grpc-port", str(free_port()))
    with running(tmp_path_factory.mktemp("cramped") / "data", *flags) as server:
        server.upload("k", scale(2))
        yield server


def assert_refused(call, status, mention):
    with pytest.raises(Refusal, match=mention) as refusal:
        call()
    assert refusal.value.has_status(status), refusal.value.status


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(server, running, waiting):
    eventually(lambda: server.metric("duolane_running_batches") == running)
    eventually(lambda: server.metric("duolane_waiting_requests") == waiting)


def test_every_type_comes_back_unchanged(infer, echo):
    inputs = {f"in_{kind}": array for kind, array in EVERY_TYPE.items()}
    outputs = infer(echo, inputs, [f"out_{kind}" for kind in EVERY_TYPE]).outputs
    for kind, sent in EVERY_TYPE.items():
        got = np.asarray(outputs[f"out_{kind}"], sent.dtype)
        if isinstance(got.flat[0], bytes):
            sent = np.vectorize(str.encode, otypes=[object])(sent)
        np.testing.assert_array_equal(got, sent, strict=True)


def test_nan_and_infinity_pass_both_ways(infer, double):
    x = np.array([[np.nan, np.inf, -np.inf]], np.float32)
    y = infer(double, {"x": x}, ["y"]).outputs["y"]
    np.testing.assert_array_equal(np.asarray(y, np.float32), x)


@pytest.mark.parametrize(("version", "factor"), [("", 4), ("1", 3), ("2", 4)])
def test_a_version_can_be_named(infer, two_versions, version, factor):
    y = infer(two_versions, X, ["y"], version).outputs["y"]
    np.testing.assert_array_equal(y, factor * X["x"])


@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_a_pinned_lane_is_obeyed(infer, double, mode):
    assert infer(double, X, ["y"], mode=mode).mode == mode


def test_an_impossible_deadline_is_refused_unless_late_will_do(infer, double):
    ask = partial(infer, double, X, ["y"], deadline_ms=0.001)
    assert_refused(ask, 422, "fastest on offer")
    np.testing.assert_array_equal(ask(on_miss="run").outputs["y"], 2 * X["x"])


def test_errors_name_their_cause(infer, double):
    assert_refused(lambda: infer("nobody", X, ["y"]), 404, "'nobody'")
    assert_refused(lambda: infer(double, X, ["y"], "9"), 404, "'9'")
    assert_refused(lambda: infer(double, {"z": X["x"]}, ["y"]), 400, "'z'")
    assert_refused(lambda: infer(double, {"x": normal(2, 4)}, ["y"]), 400, r"\[2, 4\]")
    assert_refused(lambda: infer(double, X, ["y"], mode="fast"), 400, "'fast'")


def test_priority_decides_who_keeps_the_last_place(protocol, cramped):
    ask = partial(protocol, cramped, "k", X, ["y"], mode="throughput")
    with ThreadPoolExecutor(3) as pool, cramped.throughput_lane_held():
        pool.submit(ask)
        wait_for(cramped, running=1, waiting=0)
        ordinary = pool.submit(ask)
        wait_for(cramped, running=1, waiting=1)
        assert_refused(ask, 429, "queue is full")
        urgent = pool.submit(ask, priority=1)
        assert_refused(partial(ordinary.result, 60), 429, "higher priority")
    np.testing.assert_array_equal(urgent.result().outputs["y"], 2 * X["x"])


def test_all_protocols_share_one_batch_and_one_count(server, two_versions):
    def statistics():
        return server.get(f"/v2/models/{two_versions}/versions/2/stats").json()["model_stats"][0]

    before = statistics()
    rows = {name: {"x": normal(1, 3, seed=i)} for i, name in enumerate(PROTOCOLS)}
    with ThreadPoolExecutor(1 + len(rows)) as pool, server.throughput_lane_held():
        pool.submit(server.answer, two_versions, X, mode="throughput")
        wait_for(server, running=1, waiting=0)
        answers = {
            name: pool.submit(infer, server, two_versions, rows[name], ["y"], mode="throughput")
            for name, infer in PROTOCOLS.items()
        }
        wait_for(server, running=1, waiting=len(rows))
    for name, answer in answers.items():
        np.testing.assert_array_equal(np.float32(answer.result().outputs["y"]), 4 * rows[name]["x"])
    after = statistics()
    assert after["execution_count"] - before["execution_count"] == 2
    assert after["inference_count"] - before["inference_count"] == 2 + len(rows)
    assert after["batch_stats"][-1]["batch_size"] == len(rows)


def test_the_schema_lists_every_protocols_routes(server):
    paths = server.get("/openapi.json").json()["paths"]
    v1, v2 = "/v1/models/{name}", "/v2/models/{name}"
    assert {v1, f"{v1}:predict", f"{v1}/metadata"} <= paths.keys()
    assert {f"{v2}/infer", f"{v2}/config", f"{v2}/stats", "/v2/repository/index"} <= paths.keys()
    assert "requestBody" in paths["/v2/repository/models/{name}/load"]["post"]


def test_a_grpc_call_under_way_is_answered_before_the_server_stops(cramped):
    """Last, as it ends the server."""
    with ThreadPoolExecutor(1) as pool, cramped.throughput_lane_held():
        answer = pool.submit(PROTOCOLS["triton-grpc"], cramped, "k", X, ["y"], mode="throughput")
        wait_for(cramped, running=1, waiting=0)
        cramped.process.terminate()
        eventually(lambda: not is_listening(cramped.port))
    np.testing.assert_array_equal(answer.result().outputs["y"], 2 * X["x"])
    assert cramped.process.wait(30) == 0
