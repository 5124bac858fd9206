"""Texts of any length, and plans in both lanes, on a real server."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from duolane.models.processing.tokenizer import Tokenizer
from tests.encoders import LIMIT, WORDS, encoder, tokens
from tests.live import NO_OPENCL, assert_error, at_once, eventually, running
from tests.onnx_models import assert_matches, mlp, model, normal, npy, reference, small_resnet
from tests.texts import tokenizer

OPENCL = {"backends": {"latency": "opencl", "throughput": "opencl"}}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{i}" for i in range(4, WORDS))]
EMBEDS = {"text": {"pooling": "mean", "max_tokens": LIMIT}}
LANES = ("latency", "throughput")


def upload(server, name, onnx_model, config):
    files = {
        "model": onnx_model.SerializeToString(),
        "config": json.dumps(config).encode(),
        "tokenizer": tokenizer(VOCABULARY),
    }
    response = server.post(f"/models/{name}", files=files)
    assert response.is_success, response.text
    return response.json()


def words(count, seed=0):
    return np.random.default_rng(seed).integers(4, WORDS, count).tolist()


def send(server, name, texts, **params):
    body = {"texts": [" ".join(f"w{i}" for i in text) for text in texts]}
    return server.predict(name, json.dumps(body).encode(), **params)


def check_texts(server, name, onnx_model, texts, **params):
    answer = send(server, name, texts, **params).json()
    for text, result in zip(texts, answer["results"], strict=True):
        ids = np.array([[2, *text[: LIMIT - 2], 3]])
        hidden = reference(onnx_model, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[
            "hidden"
        ]
        np.testing.assert_allclose(result["embedding"], hidden[0].mean(0), atol=2e-5)
    return answer["served"]


@pytest.fixture(scope="module")
def packed(server):
    return upload(server, "packed", encoder(), OPENCL | EMBEDS)


def test_one_plan_serves_every_length_in_both_lanes_from_the_start(server, packed):
    lanes = packed["lanes"]
    assert lanes["latency"]["max_tokens"] == LIMIT and lanes["throughput"]["backend"] == "opencl"
    for mode in LANES:
        for length in (0, 1, 29, 61, LIMIT - 2, LIMIT + 50):
            served = check_texts(server, "packed", encoder(), [words(length)], mode=mode)
            assert (served["backend"], served["mode"]) == ("opencl", mode)
    assert len(server.get("/models/packed").json()["lanes"]["latency"]["compiled_shapes"]) == 1


@pytest.mark.parametrize("backends", [OPENCL, NO_OPENCL])
def test_texts_share_batches_within_and_across_requests(server, backends):
    upload(server, name := f"mixed-{backends['backends']['latency']}", encoder(), backends | EMBEDS)
    random = np.random.default_rng(0)
    requests = [
        [words(n, seed=n) for n in random.integers(0, 60, count)] for count in (1, 3, 1, 5) * 3
    ]
    calls = [
        partial(check_texts, server, name, encoder(), each, mode="throughput") for each in requests
    ]
    counted = server.metric("duolane_tokens_total", model=name)
    eventually(lambda: max(served["batch_size"] for served in at_once(calls)) > 5)
    assert server.metric("duolane_tokens_total", model=name) - counted >= sum(
        len(t) + 2 for r in requests for t in r
    )
    many = [words(n, seed=n) for n in random.integers(0, LIMIT, 300)]
    assert check_texts(server, name, encoder(), many)["batch_size"] == 300


def test_tensors_keep_their_padding_whatever_their_mask(server, packed):
    inputs = tokens(21, rows=4)
    inputs["attention_mask"][0, 9:], inputs["attention_mask"][1, :5] = 0, 0
    for mode in LANES:
        answer = server.answer("packed", inputs, mode=mode)
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], encoder(), inputs)


def test_a_length_past_the_limit_is_refused_where_it_cannot_be_cut(server, packed):
    assert_error(server.predict("packed", tokens(LIMIT + 1)), 400, "bad_input", f"at most {LIMIT}")
    upload(server, "strict", encoder(), NO_OPENCL | {"text": EMBEDS["text"] | {"truncate": False}})
    assert_error(send(server, "strict", [words(3), words(LIMIT)]), 400, "bad_input", "Text 2 of 2")


def test_a_session_on_standby_takes_what_the_plan_does_not(server, packed):
    inputs = tokens(7, rows=2) | {"attention_mask": np.ones((1, 7), np.int64)}
    for mode in LANES:
        answer = server.answer("packed", inputs, mode=mode)
        assert answer["served"]["backend"] == "onnxruntime" and answer["served"]["fallback"]
        assert_matches(answer["outputs"], encoder(), inputs)


@pytest.mark.parametrize("kept", [3, 128])
def test_an_output_that_is_cut_to_some_length_keeps_its_own_shape(server, kept):
    clipped = model(
        """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, M, 4] y) {
            x = Gather(table, input_ids)
            y = Slice(x, zero, kept, one)
        }""",
        table=normal(100, 4),
        zero=[0],
        kept=[kept],
        one=[1],
    )
    server.upload("clipped", clipped, NO_OPENCL)
    for length in (2, 150):
        assert_matches(server.answer("clipped", tokens(length))["outputs"], clipped, tokens(length))


def mapped_weights(server):
    """The size of each file of weights that the workers map, by its inode."""
    maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in server.workers()]
    lines = (line.split() for text in maps for line in text.splitlines())
    ours = (line for line in lines if line[-1].endswith(("weights.bin", "shared.bin")))
    return {line[4]: Path(line[-1]).stat().st_size for line in ours}


@pytest.mark.slow
def test_a_graph_that_cannot_be_packed_gets_a_few_padded_sizes_with_one_copy_of_the_weights(
    tmp_path,
):
    onnx_model = encoder(pooling="attended", width=192)
    with running(tmp_path, "--tune-s", "0") as server:
        lane = upload(server, "padded", onnx_model, OPENCL | EMBEDS)["lanes"]["latency"]
        assert lane["padded_to"] == [32, 64, 128, LIMIT] and "Softmax" in lane["unpacked_reason"]
        for mode in LANES:
            texts = [words(n) for n in (0, 30, 31, 100, LIMIT)]
            assert (
                check_texts(server, "padded", onnx_model, texts, mode=mode)["backend"] == "opencl"
            )
        counted = server.metric("duolane_tokens_total")
        send(server, "padded", [words(1)] * 10)
        assert server.metric("duolane_tokens_total") - counted == 10 * 32
        hidden = tokens(9) | {"attention_mask": np.zeros((1, 9), np.int64)}
        answer = server.answer("padded", hidden, mode="latency")
        assert answer["served"]["backend"] == "onnxruntime"
        assert_matches(answer["outputs"], onnx_model, hidden)
        assert (
            onnx_model.ByteSize() / 2
            < sum(mapped_weights(server).values())
            < 1.25 * onnx_model.ByteSize()
        )


@pytest.mark.parametrize(
    "network", [partial(mlp, 40, 300, 7), pytest.param(small_resnet, marks=pytest.mark.slow)]
)
def test_the_throughput_lane_runs_batches_of_any_size_on_the_engine(server, network):
    described = server.upload("on-engine", onnx_model := network(), OPENCL)
    [(name, shape)] = [(each["name"], each["shape"]) for each in described["inputs"]]
    for rows in (1, 2, 5):
        inputs = {name: normal(rows, *(size if size > 0 else 224 for size in shape[1:]), seed=rows)}
        answer = server.answer("on-engine", npy(inputs[name]), mode="throughput")
        assert answer["served"]["backend"] == "opencl"
        assert_matches(answer["outputs"], onnx_model, inputs)


def test_auto_keeps_a_tiny_models_batches_on_onnx_runtime_and_says_why(server):
    lane = server.upload("stays", mlp(4, 8, 2), {"backends": {"latency": "opencl"}})["lanes"][
        "throughput"
    ]
    assert lane["backend"] == "onnxruntime" and "under a millisecond" in lane["reason"]


def test_a_model_that_the_engine_cannot_run_is_refused_if_the_config_insists(server):
    strings = model("(string[N] x) => (string[N] y) { y = Identity(x) }")
    response = server.send_model("insists", strings, {"backends": {"throughput": "opencl"}})
    assert_error(response, 400, "bad_model", "Set backends.throughput")


@pytest.mark.slow
def test_larger_pictures_run_in_tiles_at_once_and_then_on_a_plan_with_the_same_weights(tmp_path):
    onnx_model = model(
        """(float[N, 3, H, W] x) => (float[N, 3, H, W] y) {
            wide = Conv<pads = [1, 1, 1, 1]>(x, first)
            bent = Relu(wide)
            mixed = Conv(bent, second)
            y = Conv(mixed, third)
        }""",
        first=normal(256, 3, 3, 3),
        second=normal(256, 256, 1, 1) / 16,
        third=normal(3, 256, 1, 1) / 16,
    )
    config = {"backends": {"latency": "opencl"}, "shapes": {"x": [[1, 3, 32, 32]]}}
    with running(tmp_path, "--tune-s", "0") as server:
        server.upload("m", onnx_model, config)
        inputs = {"x": normal(1, 3, 45, 70)}

        def shapes_after_a_request():
            answer = server.answer("m", inputs, mode="latency")
            assert answer["served"]["backend"] == "opencl"
            assert_matches(answer["outputs"], onnx_model, inputs)
            return len(server.get("/models/m").json()["lanes"]["latency"]["compiled_shapes"])

        assert shapes_after_a_request() == 1
        eventually(lambda: shapes_after_a_request() == 2)
        assert sum(mapped_weights(server).values()) < 1.25 * onnx_model.ByteSize()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "least_cosine"), [("model", 0.999999), ("model_quantized", 0.995)]
)
def test_minilm_from_the_hub_runs_mixed_texts_on_the_engine(tmp_path, file, least_cosine):
    paths = {
        field: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
        for field, name in (("model", f"onnx/{file}.onnx"), ("tokenizer", "tokenizer.json"))
    }
    texts = ["A cat sits on the mat, and looks out at the rain. " * n for n in (9, 1, 30, 2, 4)]
    with running(tmp_path, "--tune-s", "0") as server:
        files = {field: path.read_bytes() for field, path in paths.items()}
        files["config"] = json.dumps(
            OPENCL | {"text": {"pooling": "mean", "max_tokens": 512}}
        ).encode()
        assert server.post("/models/m", files=files).json()["lanes"]["latency"]["max_tokens"] == 512
        answer = server.answer("m", json.dumps({"texts": texts}).encode())
    assert (answer["served"]["backend"], answer["served"]["batch_size"]) == ("opencl", len(texts))
    onnx_model, encoding = onnx.load(paths["model"]), Tokenizer(paths["tokenizer"])
    for text, result in zip(texts, answer["results"], strict=True):
        ids = np.array([encoding.template(1).fill(encoding.encode(text, 510))[0]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        want, got = (
            reference(onnx_model, inputs)["last_hidden_state"][0].mean(0),
            result["embedding"],
        )
        assert want @ got / np.linalg.norm(want) / np.linalg.norm(got) > least_cosine
