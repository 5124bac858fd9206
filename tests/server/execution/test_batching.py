"""Batching never changes or leaks an answer. Each case runs on a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from duolane.backends.base import load_now
from duolane.backends.ort.cpu import CpuBackend
from duolane.server.execution.batching import run_in_sizes
from tests.live import NO_OPENCL, assert_error, eventually
from tests.onnx_models import assert_matches, attention, mlp, model, normal, scale


def together(server, name, requests, params=None):
    """Responses to requests that all waited at the same time, and so could share a batch."""
    params = params or [{}] * len(requests)
    with ThreadPoolExecutor(len(requests) + 1) as pool, server.throughput_lane_held():
        pairs = [(requests[0], {}), *zip(requests, params, strict=True)]
        futures = []
        for inputs, extra in pairs:
            futures.append(pool.submit(server.predict, name, inputs, mode="throughput", **extra))
            # The first is sent twice: one copy occupies the worker while the others queue.
            eventually(lambda: server.metric("duolane_running_batches") == 1)
            eventually(lambda: server.metric("duolane_waiting_requests") == len(futures) - 1)
    return [future.result() for future in futures[1:]]


def batch_sizes_of_right_answers(server, name, onnx_model, requests):
    answers = [response.json() for response in together(server, name, requests)]
    for answer, inputs in zip(answers, requests, strict=True):
        assert_matches(answer["outputs"], onnx_model, inputs)
    return [answer["served"]["batch_size"] for answer in answers]


def test_requests_with_different_row_counts_get_their_own_rows(server):
    network = mlp(8, 16, 4)
    server.upload("rows", network, NO_OPENCL | {"max_batch": 8})
    requests = [{"x": normal(rows, 8, seed=rows)} for rows in (1, 3, 2, 21)]
    assert batch_sizes_of_right_answers(server, "rows", network, requests) == [6, 6, 6, 21]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }", "fixed at 1"),
        ("(float[N, 3] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", "no batch axis"),
        # Three requests make three values here, but only by accident.
        (
            "(float[N, 3] x) => (float[N] y) { y = ReduceMax<axes = [0], keepdims = 0>(x) }",
            "no batch axis",
        ),
        (
            "(float[N, 3] x) => (float[N, 3] y) { m = ReduceMean<axes = [0]>(x) y = Add(x, m) }",
            "rows affect",
        ),
        (
            "(float[N, 3] x) => (float[N, 3] y) "
            "{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }",
            "dynamic quantization",
        ),
        ("(float[N, 3] x, float k) => (float[N, 3] y) { y = Mul(x, k) }", "scalar"),
    ],
    ids=lambda value: "" if "=>" in value else value,
)
def test_a_model_that_batching_would_change_is_served_unbatched(server, text, reason):
    network = model(text)
    batching = server.upload("unbatchable", network, NO_OPENCL)["batching"]
    assert not batching["enabled"] and reason in batching["reason"]
    requests = [{"x": normal(1, 3, seed=i) * 10**i} for i in range(3)]
    if "float k" in text:
        requests = [
            inputs | {"k": np.array(i + 2, np.float32)} for i, inputs in enumerate(requests)
        ]
    assert batch_sizes_of_right_answers(server, "unbatchable", network, requests) == [1, 1, 1]


def tokens(length, mask=1):
    ids = np.random.default_rng(length).integers(1, 100, (1, length))
    return {"input_ids": ids, "attention_mask": np.full_like(ids, mask)}


def test_sequences_are_padded_only_where_the_mask_hides_it(server):
    assert server.upload("masked", attention(), NO_OPENCL)["batching"]["pads"]
    requests = [tokens(3), tokens(7), tokens(5), tokens(6, mask=0)]
    assert batch_sizes_of_right_answers(server, "masked", attention(), requests) == [4, 4, 4, 4]


def test_with_a_mask_that_hides_nothing_only_equal_lengths_share_a_batch(server):
    careless = attention()
    [large] = [weights for weights in careless.graph.initializer if weights.name == "large"]
    large.raw_data = np.float32(0).tobytes()
    batching = server.upload("careless", careless, NO_OPENCL)["batching"]
    assert batching["enabled"] and not batching["pads"]
    requests = [tokens(3), tokens(7), tokens(3)]
    assert batch_sizes_of_right_answers(server, "careless", careless, requests) == [2, 1, 2]


def test_callers_in_one_batch_get_the_outputs_that_each_asked_for(server):
    both = model("(float[N, 1] x) => (float[N, 1] a, float[N, 1] b) { a = Neg(x) b = Abs(x) }")
    server.upload("two-outputs", both, NO_OPENCL)
    requests = [{"x": [[i]]} for i in (1, 2, 3)]
    responses = together(server, "two-outputs", requests, [{"outputs": "a"}, {"outputs": "b"}, {}])
    assert [response.json()["served"]["batch_size"] for response in responses] == [3, 3, 3]
    outputs = [response.json()["outputs"] for response in responses]
    assert outputs == [{"a": [[-1]]}, {"b": [[2]]}, {"a": [[-3]], "b": [[3]]}]


def test_a_request_that_fails_the_run_fails_alone(server):
    server.upload("masked", attention(), NO_OPENCL)
    poison = tokens(4) | {"input_ids": np.full((1, 4), 4242)}
    first, failed, last = together(server, "masked", [tokens(4), poison, tokens(5)])
    assert_error(failed, 400, "bad_input", "4242")
    assert_matches(first.json()["outputs"], attention(), tokens(4))
    assert_matches(last.json()["outputs"], attention(), tokens(5))


def test_where_only_some_sizes_are_warm_no_other_size_is_run(tmp_path):
    (tmp_path / "m.onnx").write_bytes(scale(2).SerializeToString())
    runner, seen = load_now(CpuBackend(1), tmp_path / "m.onnx"), []

    class Watched:
        def run(self, inputs):
            seen.append(len(inputs["x"]))
            return runner.run(inputs)

    x = normal(11, 3)
    np.testing.assert_array_equal(run_in_sizes(Watched(), {"x": x}, (1, 2, 4, 8))["y"], 2 * x)
    assert seen == [8, 4]
