"""Inputs that have a default value, which a request may leave out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.live import NO_OPENCL, assert_error, eventually
from tests.onnx_models import mlp, model, normal, npz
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
    for mode in ("latency", "throughput"):
        answer = server.answer(adder, npz(x=ONE, b=FIVE), mode=mode)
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


def test_it_is_described_and_checked_like_any_other_input(server, adder):
    described = server.get(f"/models/{adder}").json()["optional_inputs"]
    assert described == [{"name": "b", "datatype": "FP32", "shape": [1]}]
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
    assert not described.get("optional_inputs")
    zeroed = {"x": normal(1, 2), "w10": np.zeros((2, 2))}
    assert server.answer("lists-weights", zeroed)["outputs"]["y"] == [[0, 0]]


@pytest.mark.slow
def test_a_reshaped_model_has_a_plan_and_a_variant_which_never_ignores_a_value(server):
    text = (
        "(float[N, 16] x, float[1] b = {1}) => (float[N, 4] y) { h = MatMul(x, w) y = Add(h, b) }"
    )
    weights, x = normal(16, 4) / 4, normal(1, 4, 4, seed=1)
    reshape = {
        "x": {"dims": [-1, 4, 4], "shape": [-1, 16]},
        "y": {"dims": [-1, 2, 2], "shape": [-1, 4]},
    }
    config = {"reshape": reshape, "backends": {"latency": "opencl"}}
    server.upload("reshaped", model(text, w=weights), config)
    product = (x.reshape(1, 16) @ weights).reshape(1, 2, 2)
    answer = server.answer("reshaped", {"x": x}, mode="latency")
    assert answer["served"]["backend"] == "opencl"
    np.testing.assert_allclose(answer["outputs"]["y"], product + 1, atol=1e-5)

    server.patch("/models/reshaped/config", json=NO_OPENCL).raise_for_status()
    samples = {"samples": npz(x=normal(32, 4, 4))}
    made = server.post("/models/reshaped/quantize", files=samples, params={"max_error": 0.2})
    assert made.status_code == 200, made.text
    answer = server.answer("reshaped", {"x": x}, precision="int8")
    np.testing.assert_allclose(answer["outputs"]["y"], product + 1, atol=0.1)
    inputs = {"x": x, "b": FIVE}
    answer = server.answer("reshaped", inputs, precision="auto", deadline_ms=60_000)
    np.testing.assert_allclose(answer["outputs"]["y"], product + 5, atol=1e-5)
    assert_error(server.predict("reshaped", inputs, precision="int8"), 400, "bad_input", "default")
