"""Tiny language models against Transformers: `make test-export`."""

import numpy as np
import pytest

from duolane.models.importers.local import import_path
from duolane.models.processing.language import Language
from duolane.models.processing.tokenizer import Tokenizer
from tests import varied
from tests.libraries import torch, transformers
from tests.models.decoders import (
    CHAT_TEMPLATE,
    Reference,
    byte_level_tokenizer,
    imported_decoder,
    sentencepiece_tokenizer,
)

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 320, 200).tolist()
TRAINED_ON = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED_ON
MODELS = {
    "llama": ("llama", {}),
    "bfloat16": ("llama", {"dtype": "bfloat16", "rope_theta": 500, "shards": 2}),
    "untied": ("llama", {"tied": False, "kv_heads": 4, "head_dim": 8, "hidden_act": "gelu"}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "kv_heads": 1}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn"} | TRAINED_ON}),
    "qwen2": ("qwen2", {"dtype": "float16", "sliding_window": 8, "use_sliding_window": False}),
    "mistral": ("mistral", {"sliding_window": None}),
    "gpt2": ("gpt2", {}),
    "scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "unscaled": ("gpt2", {"scale_attn_weights": False, "tied": False, "dtype": "bfloat16"}),
}
# With the habits of real ones: whitespace control, a namespace, slices, filters and a refusal.
ELABORATE = """\
{{- bos_token }}
{% set state = namespace(system='') %}
{% if messages[0].role == 'system' %}
    {% set state.system = messages[0].content | trim %}
    {% set messages = messages[1:] %}
{% endif %}
{% if tools is not none %}{{ raise_exception('No tools.') }}{% endif %}
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %} {{ message.content.strip() + eos_token }}{% endgeneration %}
    {% else %}
[INST] {{ state.system if loop.first }} {{ message.content | tojson }} [/INST]
    {% endif %}
{% endfor %}
"""


@pytest.mark.parametrize("case", MODELS)
def test_the_logits_are_those_of_transformers(tmp_path, case):
    family, options = MODELS[case]
    file, _, _ = imported_decoder(tmp_path, family, **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "checkpoint",
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(Reference(file).logits(IDS), expected, atol=2e-3)

    model.save_pretrained(tmp_path / "saved")  # in the library's newest spelling
    (tmp_path / "checkpoint/tokenizer.json").rename(tmp_path / "saved/tokenizer.json")
    again = import_path(tmp_path / "saved", "", tmp_path).model
    np.testing.assert_allclose(Reference(again).logits(IDS), expected, atol=2e-3)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, ELABORATE], ids=["plain", "elaborate"])
@pytest.mark.parametrize(
    "document",
    [byte_level_tokenizer(), sentencepiece_tokenizer(), sentencepiece_tokenizer(legacy=True)],
    ids=["bytes", "pieces", "legacy"],
)
def test_prompts_and_answers_are_those_of_transformers(tmp_path, template, document):
    _, file, config = imported_decoder(
        tmp_path, tokenizer=document, chat_template=template, context=1 << 16
    )
    ours = Language(config.generate, Tokenizer(file))
    theirs = transformers.AutoTokenizer.from_pretrained(file.parent)
    texts = varied.texts(24)
    for first in range(0, len(texts), 4):
        roles = ["system", "user", "assistant", "user"]
        turns = zip(roles, texts[first:], strict=False)
        chat = [{"role": role, "content": text} for role, text in turns][first % 8 // 4 :]
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert ours.chat_prompt(chat) == expected
    for text in filter(None, texts):
        ids = theirs(text)["input_ids"]
        assert ours.text_prompt(text) == ids
        stream = ours.text_stream([], [])
        answer = "".join(map(stream.add, ids)) + stream.finish()
        assert answer == theirs.decode(ids, skip_special_tokens=True)
