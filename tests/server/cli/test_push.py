import json
import socket

import numpy as np
import pytest

from tests.live import NO_OPENCL
from tests.onnx_models import scale
from tests.uploads import push, with_external_data, write_files

ONES = {"x": [[1, 1, 1]]}


@pytest.fixture
def no_opencl(tmp_path):
    (path := tmp_path / "no-opencl.json").write_text(json.dumps(NO_OPENCL), "utf-16")
    return "--config", path


def test_a_triton_model_is_pushed_with_its_data_and_labels(server, tmp_path, no_opencl):
    graph, weights = with_external_data(scale(2), "poids/é.bin")
    files = {
        "repository/net/config.pbtxt": b'max_batch_size: 2 output { label_filename: "l.txt" }',
        "repository/net/l.txt": b"a\r\nb\r\nc\r\n",
        "repository/net/3/model.onnx": graph,
        "repository/net/3/poids/é.bin": weights,
        "next.onnx": scale(3).SerializeToString(),
    }
    write_files(tmp_path, files)
    done = push(server.url, "pushed", tmp_path / "repository", *no_opencl)
    assert "pushed version 1 is ready" in done.stdout and "100%" in done.stderr, done.stderr
    assert server.answer("pushed", ONES)["outputs"] == {"y": [[2, 2, 2]]}

    done = push(server.url, "pushed", tmp_path / "next.onnx", "--no-activate")
    assert f"{server.url}/models/pushed/versions/2/predict" in done.stdout, done.stderr
    assert server.answer("pushed", ONES)["version"] == 1
    config = server.get("/models/pushed/versions/2").json()["config"]
    assert config == NO_OPENCL | {"max_batch": 2, "labels": ["a", "b", "c"]}


def test_a_push_that_fails_says_why_in_one_message(server, tmp_path):
    write_files(tmp_path, {"m.onnx": scale(2).SerializeToString(), "c.json": b'{"lables": []}'})
    refused = push(server.url, "m", tmp_path / "m.onnx", "--config", tmp_path / "c.json")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        alone = push(f"127.0.0.1:{deaf.getsockname()[1]}", "m", tmp_path / "m.onnx")
    for done, mention in ((refused, "unknown key 'lables'"), (alone, "duolane serve")):
        assert done.returncode == 1 and mention in done.stderr and "Traceback" not in done.stderr


def test_a_hubs_model_comes_with_its_tokenizer_and_pooling(server, no_opencl):
    done = push(
        server.url, "from-hub", "hf:Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx", *no_opencl
    )
    if "could not be downloaded" in done.stderr:
        pytest.skip("huggingface.co cannot be reached")
    assert done.returncode == 0, done.stderr
    text = server.get("/models/from-hub").json()["config"]["text"]
    assert text == {"max_tokens": 256, "pooling": "mean", "normalize": True}
    texts = {"text": ["A cat sleeps.", "A kitten is napping.", "Interest rates rose."]}
    results = server.answer("from-hub", json.dumps(texts).encode())["results"]
    cat, kitten, rates = (np.array(result["embedding"]) for result in results)
    assert cat @ cat == pytest.approx(1, abs=1e-4) and cat @ kitten > 0.5 > cat @ rates
