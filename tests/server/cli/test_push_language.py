"""Uploading a language model to a real server."""

import json

import numpy as np
import pytest

from tests.live import assert_error
from tests.models.decoders import Reference, decoder_form, imported_decoder
from tests.onnx_models import npz
from tests.quantizing import tiny_encoder
from tests.uploads import push

ON_SESSIONS = {"backends": {"latency": "onnxruntime", "throughput": "onnxruntime"}}


@pytest.mark.slow
def test_a_folder_of_weights_generates_and_still_answers_tensors(server, tmp_path):
    model, _, config = imported_decoder(tmp_path, "qwen2", "bfloat16")
    (tmp_path / "checkpoint/duolane.json").write_text(json.dumps(ON_SESSIONS))
    done = push(server.url, "pushed-chat", tmp_path / "checkpoint")
    assert done.returncode == 0, done.stderr
    assert "generates on onnxruntime" in done.stdout and "/v1/chat/completions" in done.stdout
    described = server.get("/models/pushed-chat").json()
    assert described["config"]["generate"] == config.as_json()["generate"]

    reference = Reference(model)
    logits = server.answer("pushed-chat", npz(**reference.inputs([5, 6, 7])))["outputs"]["logits"]
    np.testing.assert_allclose(logits[0], reference.logits([5, 6, 7]), atol=1e-4)


def test_a_form_may_carry_the_librarys_files(server, tmp_path):
    model, tokenizer, config = imported_decoder(tmp_path)
    settings = tokenizer.parent.glob("*config.json")
    files = [("data", (path.name, path.read_bytes())) for path in settings]
    files += [("model", model.read_bytes()), ("tokenizer", tokenizer.read_bytes())]
    response = server.post(
        "/models/form-chat", files=files, data={"config": json.dumps(ON_SESSIONS)}
    )
    assert response.status_code == 201, response.text
    assert response.json()["config"]["generate"] == config.as_json()["generate"]
    assert response.json()["generation"]["context"] == 256

    broken = {"generate": {"chat_template": "{{ messages"}}
    refused = server.patch("/models/form-chat/config", json=broken)
    assert_error(refused, 400, "bad_config", "chat template is broken", "line 1")


@pytest.mark.slow
def test_a_context_past_the_models_positions_is_refused(server, tmp_path):
    files = decoder_form(tmp_path, "gpt2", generate={"context": 257})
    assert_error(server.post("/models/past-end", files=files), 400, "bad_config", "257 positions")


def test_generating_needs_a_tokenizer_and_a_cache(server, tmp_path):
    files = decoder_form(tmp_path)
    config = json.dumps({"generate": {"context": 8}}).encode()
    response = server.post("/models/mute", files={"model": files["model"], "config": config})
    assert_error(response, 400, "bad_config", "`generate` needs a tokenizer")
    response = server.post(
        "/models/mute",
        files=files | {"model": tiny_encoder().SerializeToString(), "config": config},
    )
    assert_error(response, 400, "bad_config", "the model cannot", "text-generation-with-past")


def test_generating_needs_a_context(server, tmp_path):
    files = decoder_form(tmp_path) | {"config": b'{"generate": {"max_tokens": 8}}'}
    response = server.post("/models/boundless", files=files)
    assert_error(response, 400, "bad_config", "`generate` needs `context`")
