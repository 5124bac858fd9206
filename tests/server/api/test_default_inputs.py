"""Inputs that have a default value, which a request may leave out."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.live import NO_OPENCL, assert_error, eventually
from tests.onnx_models import mlp, model, normal
from tests.protocols import PROTOCOLS

ONE, FIVE = np.float32([1]), np.float32([5])


@pytest.fixture(scope="module")
def adder(server):
    adds = model("(float[N] x, float[1] b = {1}) => (float[N] y) { y = Add(x, b) }")
    return server.upload("adds-a-default", adds, {"backends": {"latency": "opencl"}})["name"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("mode", ["latency", "throughput"])
def test_a_default_holds_unless_the_input_is_sent(server, adder, protocol, mode):
    for inputs, expected in (({"x": ONE, "b": FIVE}, [6]), ({"x": ONE}, [2])):
        answer = PROTOCOLS[protocol](server, adder, inputs, ["y"], mode=mode)
        assert (list(answer.outputs["y"]), answer.mode) == (expected, mode)


def test_only_a_request_that_overrides_leaves_the_plan_and_it_says_so(server, adder):
    usual = server.answer(adder, {"x": ONE}, mode="latency")["served"]
    assert usual["backend"] == "opencl" and "fallback" not in usual
    np.savez(file := io.BytesIO(), x=ONE, b=FIVE)
    for mode in ("latency", "throughput"):
        answer = server.answer(adder, file.getvalue(), mode=mode)
        assert answer["outputs"]["y"] == [6] and "default" in answer["served"]["fallback"]


def test_one_callers_value_never_reaches_anothers_batch(server, adder):
    def send(i):
        return server.answer(
            adder, {"x": [i]} | ({"b": [100 * i]} if i % 2 else {}), mode="throughput"
        )

    with ThreadPoolExecutor(10) as pool:
        with server.throughput_lane_held():
            sent = [pool.submit(send, i) for i in range(10)]
            eventually(lambda: server.metric("duolane_waiting_requests") >= 6)
        answers = [each.result() for each in sent]
    assert [a["outputs"]["y"] for a in answers] == [
        [101 * i if i % 2 else i + 1] for i in range(10)
    ]
    assert max(a["served"]["batch_size"] for a in answers[::2]) > 1


def test_it_is_checked_like_any_other_input(server, adder):
    assert_error(server.predict(adder, {"x": ONE, "b": [1, 2]}), 400, "bad_input", "'b'", "[1]")
    assert_error(server.predict(adder, {"b": ONE}), 400, "bad_input", "'x' is missing")
    assert_error(server.predict(adder, {"x": ONE, "c": ONE}), 400, "bad_input", "['x', 'b']")
    rows = {"instances": [{"x": 1}, {"x": 1, "b": 5}]}
    assert_error(server.post(f"/v1/models/{adder}:predict", json=rows), 400, "bad_input", "'b'")


def test_an_export_that_lists_every_weight_is_described_by_its_real_input(server):
    old = mlp(*[2] * 12)
    for weight in old.graph.initializer:
        old.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    described = server.upload("lists-weights", old, NO_OPENCL | {"batching": False})
    config = server.get("/v2/models/lists-weights/config").json()
    assert [each["name"] for each in described["inputs"] + config["input"]] == ["x", "x"]
    zeroed = {"x": normal(1, 2), "w10": np.zeros((2, 2))}
    assert server.answer("lists-weights", zeroed)["outputs"]["y"] == [[0, 0]]
