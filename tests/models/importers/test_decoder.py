"""Graphs written from safetensors. test_language_models.py compares them with Transformers."""

import json

import numpy as np
import onnx
import pytest

from duolane.models.errors import BadConfig, BadModel
from duolane.models.importers import decoder
from duolane.models.importers.local import import_path
from tests.models.decoders import CHAT_TEMPLATE, FAMILIES, Reference, imported_decoder, tiny_decoder

IDS = [5, 300, 17, 17, 250, 9, 41]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_and_padding_change_no_logits(tmp_path, family):
    model, _, _ = imported_decoder(tmp_path, family, "bfloat16")
    onnx.checker.check_model(model, full_check=True)
    reference = Reference(model)
    whole = reference.logits(IDS)
    assert len(set(whole.argmax(1))) > 3

    first = reference.inputs([0, 0, *IDS[:4]])
    first["attention_mask"][0, :2] = 0
    first["position_ids"] = np.array([[0, 0, 0, 1, 2, 3]])
    logits, *cache = reference.session.run(None, first)
    second = dict(zip([name for name in first if "past" in name], cache, strict=True))
    second |= {"input_ids": [IDS[4:]], "attention_mask": [[0, 0] + [1] * 7]}
    [later] = reference.session.run(["logits"], second | {"position_ids": [[4, 5, 6]]})
    np.testing.assert_allclose(np.concatenate([logits[0, 2:], later[0]]), whole, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_weight_is_stored_once_in_its_own_type(tmp_path, family, dtype):
    model, _, _ = imported_decoder(tmp_path, family, dtype)
    stored = sum(len(tensor.raw_data) for tensor in onnx.load(model).graph.initializer)
    assert 0.95 < stored / (tmp_path / "checkpoint/model.safetensors").stat().st_size < 1.01


def test_shards_and_external_data_give_the_same_model(tmp_path, monkeypatch):
    plain, _, _ = imported_decoder(tmp_path / "plain", tied=False)
    monkeypatch.setattr(decoder, "LARGEST_INLINE", 1000)
    source = import_path(tiny_decoder(tmp_path / "shards", tied=False, shards=3), "", tmp_path)
    assert source.data["model.onnx_data"].stat().st_size == 2 * 320 * 64 * 4
    np.testing.assert_array_equal(Reference(source.model).logits(IDS), Reference(plain).logits(IDS))


def test_the_config_is_read_from_the_folder(tmp_path):
    _, _, config = imported_decoder(tmp_path)
    assert config.as_json()["generate"] == {
        "context": 256,
        "end_tokens": [2],
        "chat_template": CHAT_TEMPLATE,
        "template_tokens": {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, "`rope_type` .* 'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`"),
        ({"hidden_act": "xielu"}, "`hidden_act` .* 'xielu'"),
        ({"model_type": "mistral", "sliding_window": 8}, "`sliding_window`"),
        ({"model_type": "gemma"}, "'gemma'.*optimum-cli export onnx"),
        ({"quantization_config": {"bits": 4}}, "quantized for PyTorch"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "needs code"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"tie_word_embeddings": False}, "lack lm_head"),
        ({"intermediate_size": 80}, r"is \[96, 64\], but config.json implies \[80, 64\]"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"rope_scaling": 2}, "malformed"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, settings, message):
    file = tiny_decoder(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises((BadModel, BadConfig), match=message):
        import_path(tmp_path, "", tmp_path)


def test_weights_that_were_cut_short_are_refused(tmp_path):
    file = tiny_decoder(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(BadModel, match="cut short or damaged"):
        import_path(tmp_path, "", tmp_path)
