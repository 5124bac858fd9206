"""Triton's extensions, through its own client, over HTTP and gRPC."""

import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.live import NO_OPENCL
from tests.onnx_models import model
from tests.protocols import triton_inputs

ROWS = np.array([[1, 3, 2], [-4, -5, -0.25]], np.float32)


@pytest.fixture
def as_json(triton):
    return {"as_json": True} if triton is tritonclient.grpc else {}


@pytest.fixture(scope="module")
def scorer(server):
    scores = model("(float[N, 3] x) => (float[N, 3] y) { y = Identity(x) }")
    config = NO_OPENCL | {"labels": ["ant", "bee", "cat"], "max_batch": 16}
    return server.upload("triton-scorer", scores, config)["name"]


@pytest.fixture(scope="module")
def unbatched(server):
    text = "(uint8[L] x, int64 k) => (uint8[L] y, int64 j) { y = Identity(x) j = Identity(k) }"
    return server.upload("triton-unbatched", model(text), NO_OPENCL)["name"]


def settings(client, name, as_json):
    config = client.get_model_config(name, **as_json)
    return config.get("config", config)


def whole(numbers):
    """gRPC's JSON has 64-bit integers as text."""
    return [int(number) for number in numbers]


def test_health_and_metadata(client, double, as_json):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(double, "1") and not client.is_model_ready("nobody")
    server = client.get_server_metadata(**as_json)
    assert server["name"] == "duolane" and "classification" in server["extensions"]
    metadata = client.get_model_metadata(double, **as_json)
    [x] = metadata["inputs"]
    assert metadata["versions"] == ["1"]
    assert (x["name"], x["datatype"], whole(x["shape"])) == ("x", "FP32", [-1, 3])


def test_the_config_leaves_out_the_batch_axis(client, as_json, scorer, unbatched, echo, classifier):
    config = settings(client, scorer, as_json)
    assert (config["max_batch_size"], whole(config["output"][0]["dims"])) == (16, [3])
    config = settings(client, unbatched, as_json)
    assert (config.get("max_batch_size", 0), whole(config["input"][0]["dims"])) == (0, [-1])
    types = {
        tensor["name"]: tensor["data_type"] for tensor in settings(client, echo, as_json)["input"]
    }
    assert (types["in_string"], types["in_float16"]) == ("TYPE_STRING", "TYPE_FP16")
    assert settings(client, classifier["name"], as_json)["input"][0]["format"] == "FORMAT_NCHW"


def test_classification_gives_the_best_scores_of_each_row(triton, client, scorer):
    top = triton.InferRequestedOutput("y", class_count=2)
    result = client.infer(scorer, triton_inputs(triton, {"x": ROWS}), outputs=[top])
    assert result.as_numpy("y").tolist() == [
        [b"3.000000:1:bee", b"2.000000:2:cat"],
        [b"-0.250000:2:cat", b"-4.000000:0:ant"],
    ]


def test_classification_without_labels_or_a_batch_axis(triton, client, unbatched):
    inputs = triton_inputs(triton, {"x": np.uint8([0, 255, 7]), "k": np.array(1)})
    top = triton.InferRequestedOutput("y", class_count=9)
    result = client.infer(unbatched, inputs, outputs=[top])
    assert result.as_numpy("y").tolist() == [b"255:1", b"7:2", b"0:0"]
    assert result.as_numpy("j") is None


def test_scalars_and_empty_tensors(triton, client, unbatched):
    result = client.infer(unbatched, triton_inputs(triton, {"x": np.uint8([]), "k": np.array(5)}))
    assert (result.as_numpy("y").shape, result.as_numpy("j").tolist()) == ((0,), 5)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, client, double, algorithm):
    options = ["request_compression_algorithm", "response_compression_algorithm"]
    chosen = dict.fromkeys(
        options if triton is tritonclient.http else ["compression_algorithm"], algorithm
    )
    x = np.tile(ROWS, (200_000, 1))  # past gRPC's usual 4 MiB
    result = client.infer(double, triton_inputs(triton, {"x": x}), **chosen)
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * x)
    too_many = triton_inputs(triton, {"x": np.zeros((800_000, 3), np.float32)})
    with pytest.raises(InferenceServerException) as refusal:
        client.infer(double, too_many, **chosen)
    assert refusal.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED"), refusal.value


def test_timeout_is_a_deadline_in_microseconds(triton, client, double, as_json):
    inputs = triton_inputs(triton, {"x": ROWS})
    answer = client.infer(double, inputs, timeout=5_000_000, request_id="7").get_response(**as_json)
    assert answer["parameters"]["deadline_ms"] in (5000, {"double_param": 5000})
    assert answer["id"] == "7"
    with pytest.raises(InferenceServerException, match="fastest on offer"):
        client.infer(double, inputs, timeout=1)


def test_sequences_and_shared_memory_are_refused_by_name(triton, client, double):
    with pytest.raises(InferenceServerException, match="sequence_id"):
        client.infer(double, triton_inputs(triton, {"x": ROWS}), sequence_id=3)
    shared = triton.InferInput("x", [2, 3], "FP32").set_shared_memory("region", 24)
    with pytest.raises(InferenceServerException, match="shared_memory_region"):
        client.infer(double, [shared])


def test_statistics_count_what_was_served(triton, client, scorer, as_json):
    def counts():
        [found] = client.get_inference_statistics(scorer, **as_json)["model_stats"]
        stages = found["inference_stats"]
        numbers = [found.get(key, 0) for key in ("inference_count", "execution_count")]
        numbers += [stages[key].get("count", 0) for key in ("success", "fail")]
        numbers += [stages["compute_infer"].get("ns", 0)]
        return np.array(whole(numbers)), int(found.get("last_inference", 0))

    (before, _), started_ms = counts(), time.time() * 1000
    inputs, run_ms = triton_inputs(triton, {"x": ROWS}), 0
    for _ in range(3):
        reported = client.infer(scorer, inputs).get_response(**as_json)["parameters"]["run_ms"]
        run_ms += reported["double_param"] if as_json else reported
    with pytest.raises(InferenceServerException):
        client.infer(scorer, inputs, timeout=1)
    after, last_ms = counts()
    assert list(after - before) == [6, 3, 3, 1, pytest.approx(run_ms * 1e6, abs=3000)]
    assert started_ms - 2 <= last_ms <= time.time() * 1000 + 2
    everything = client.get_inference_statistics(**as_json)["model_stats"]
    assert scorer in [entry["name"] for entry in everything]
