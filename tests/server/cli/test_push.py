import json
import socket

import numpy as np
import pytest
from PIL import Image

from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import attention, model, reference, scale
from tests.pictures import saved
from tests.texts import LEFTOVERS, as_files, modules, tokenizer
from tests.uploads import push, with_external_data, write_files, zipped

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
        "repository/net/04/model.onnx": scale(4).SerializeToString(),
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


def test_a_folder_is_cut_where_its_library_cuts_and_keeps_the_other_keys(server, tmp_path):
    settings = modules("Pooling", "Normalize") | {
        "sentence_bert_config.json": {"max_seq_length": 7}
    }
    files = {"onnx/model.onnx": attention(), "tokenizer.json": tokenizer(**LEFTOVERS)}
    write_files(tmp_path, as_files(files | settings))
    server.upload("from-folder", scale(2), NO_OPENCL | {"max_batch": 3})
    done = push(server.url, "from-folder", tmp_path)
    assert done.returncode == 0, done.stderr
    assert server.get("/models/from-folder").json()["config"]["max_batch"] == 3

    ids = np.array([[2, 4, 5, 7, 4, 6, 3]])
    hidden = reference(attention(), {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    mean = hidden["hidden"][0].mean(axis=0)
    [result] = server.answer("from-folder", b'{"text": "the cat sat the dog sat"}')["results"]
    np.testing.assert_allclose(result["embedding"], mean / np.linalg.norm(mean), atol=1e-5)


def test_a_setting_that_cannot_be_followed_fails_a_push_and_a_zip_alike(server, tmp_path):
    files = {"model.onnx": attention(), "tokenizer.json": tokenizer()}
    write_files(tmp_path, files := as_files(files | modules("Pooling", "Dense")))
    done = push(server.url, "dense", tmp_path)
    assert done.returncode == 1 and "Dense" in done.stderr and "Traceback" not in done.stderr
    assert_error(server.send_model("dense", zipped(files)), 400, "bad_config", "Dense")
    assert server.get("/models/dense").status_code == 404


def test_a_zips_classes_are_scored_as_its_library_scores_them(server):
    logits = model("(float[N, 1, 1, 2] x) => (float[N, 2] logits) { logits = Flatten(x) }")
    config = {"id2label": {"0": "a", "1": "b"}, "problem_type": "multi_label_classification"}
    processor = {"size": [1, 2], "rescale_factor": np.log(9) / 255}
    files = {"m.onnx": logits, "config.json": config, "preprocessor_config.json": processor}
    server.upload("multi", zipped(as_files(files)), NO_OPENCL)
    [result] = server.answer("multi", saved(Image.new("L", (5, 5), "white")))["results"]
    assert [entry["score"] for entry in result["classes"]] == pytest.approx([0.9, 0.9])


def test_an_empty_labels_file_fails_a_push(server, tmp_path):
    write_files(tmp_path, {"model.onnx": scale(2).SerializeToString(), "labels.txt": b""})
    done = push(server.url, "unlabelled", tmp_path)
    assert done.returncode == 1 and "labels.txt, is empty" in done.stderr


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


@pytest.mark.parametrize("field", ["labels", "tokenizer", "config", "samples"])
def test_an_empty_file_in_a_form_is_named(server, field):
    files = {"model": scale(2).SerializeToString(), field: ("nothing.txt", b"")}
    assert_error(
        server.post("/models/emptied", files=files), 400, "bad_input", field, "nothing.txt"
    )
