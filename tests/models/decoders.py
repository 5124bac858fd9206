"""Tiny language models with random weights, saved as Transformers saves them."""

import json
from collections import Counter
from itertools import pairwise

import ml_dtypes
import numpy as np
import onnxruntime
from safetensors.numpy import save_file

from duolane.models.config import parse_config
from duolane.models.importers.local import import_path

FAMILIES = ("llama", "qwen2", "gpt2")
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the ids 0 to 2
END_TOKEN = 2
VOCABULARY = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "the cat sat on the mat and the dog ran in the rain when the user said hello to the assistant "
    "then there was a system of things that is not what you think żółw żółw café café 你好 你好"
)


def tiny_decoder(
    folder,
    family="llama",
    dtype="float32",
    seed=0,
    *,
    layers=2,
    width=64,
    heads=4,
    kv_heads=2,  # GPT-2 has as many as `heads`
    inner=96,
    vocabulary=VOCABULARY,  # at least VOCABULARY, which is the tokenizer's
    context=256,
    tied=True,
    shards=1,
    tokenizer=None,
    chat_template=CHAT_TEMPLATE,
    **settings,  # more keys for config.json
):
    """Write a folder like a hub's, and return it. Its likeliest token varies with the context."""
    config = {"model_type": family, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    config |= {"torch_dtype": dtype, "bos_token_id": 1, "eos_token_id": END_TOKEN}
    if family == "gpt2":
        config |= {"architectures": ["GPT2LMHeadModel"], "n_layer": layers, "n_embd": width}
        config |= {"n_head": heads, "n_inner": inner, "n_positions": context} | settings
        shapes = _gpt2_shapes(config)
    else:
        config |= {"architectures": [f"{family.title()}ForCausalLM"], "hidden_size": width}
        config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
        config |= {"num_key_value_heads": kv_heads, "intermediate_size": inner}
        config |= {"max_position_embeddings": context, "rms_norm_eps": 1e-5} | settings
        shapes = _llama_shapes(config)
    if not tied:
        shapes["lm_head.weight"] = (vocabulary, width)

    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape) * (1.5 / width**0.5 if len(shape) == 2 else 0.2)
        is_scale = len(shape) == 1 and name.endswith("weight")
        weights[name] = (values + is_scale).astype(DTYPES[dtype])

    folder.mkdir(parents=True, exist_ok=True)
    documents = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": END_TOKEN},
        "tokenizer.json": tokenizer or byte_level_tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL[1],
            "eos_token": SPECIAL[2],
            "chat_template": chat_template,
        },
    }
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[number % shards] for number, name in enumerate(weights)}
    if shards > 1:
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for file in files:
        own = {name: weights[name] for name in weights if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def imported_decoder(folder, *args, **options):
    """What `duolane push` makes of a `tiny_decoder`: the ONNX file, tokenizer.json and config."""
    source = import_path(tiny_decoder(folder / "checkpoint", *args, **options), "", folder)
    return (
        source.model,
        source.tokenizer,
        parse_config(json.dumps(source.library.config()).encode()),
    )


def decoder_form(folder, *args, generate=(), **options):
    """A `tiny_decoder` as the `files` of an upload. `generate` has more keys for that section."""
    model, tokenizer, config = imported_decoder(folder, *args, **options)
    keys = config.as_json()
    keys["generate"] |= generate
    return {
        "model": model.read_bytes(),
        "tokenizer": tokenizer.read_bytes(),
        "config": json.dumps(keys).encode(),
    }


class Reference:
    """A decoder's graph in ONNX Runtime, given each sequence whole and alone."""

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Or it would round the activations that meet 8-bit weights.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        self.session = onnxruntime.InferenceSession(model, options)

    def inputs(self, ids):
        ids = np.array([ids], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        known["position_ids"] = np.arange(ids.size)[None]
        return {
            each.name: known[each.name]
            if each.name in known
            else np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
            for each in self.session.get_inputs()
        }

    def logits(self, ids):
        """[tokens, vocabulary]"""
        return self.session.run(["logits"], self.inputs(ids))[0][0]

    def greedy(self, prompt, count):
        """The next `count` ids at temperature 0. An end token does not stop it."""
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[len(prompt) :]


def byte_level_tokenizer():
    """A tokenizer.json like GPT-2's. Some of its tokens are parts of characters."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {byte: chr(byte) for byte in shown} | {b: chr(256 + n) for n, b in enumerate(hidden)}
    words = [[letters[byte] for byte in f" {word}".encode()] for word in _CORPUS.split()]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    alphabet = [letters[byte] for byte in range(256)]
    return _bpe(alphabet, words) | {"pre_tokenizer": level, "decoder": level}


def sentencepiece_tokenizer(legacy=False):
    """A tokenizer.json like Llama 2's, with a mark for spaces and a token for each byte.

    A legacy one marks the start of every stretch between special tokens, and not only the first.
    """
    words = [list(f"▁{word}") for word in _CORPUS.split() if word.isascii()]
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abcdefghiklmnorstuwy")
    document = _bpe(alphabet, words, byte_fallback=True)
    if legacy:
        marks = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, marks]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    else:
        marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        document["pre_tokenizer"] = marks
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    document["decoder"] = {"type": "Sequence", "decoders": steps}
    start = {"SpecialToken": {"id": SPECIAL[1], "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    document["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {SPECIAL[1]: {"id": SPECIAL[1], "ids": [1], "tokens": [SPECIAL[1]]}},
    }
    return document


def _bpe(alphabet, words, **model):
    tokens, merges = [*SPECIAL, *alphabet], []
    while len(tokens) < VOCABULARY:
        [((left, right), _)] = Counter(p for word in words for p in pairwise(word)).most_common(1)
        merges.append([left, right])
        tokens += [] if left + right in tokens else [left + right]
        for word in words:
            for place in reversed(range(len(word) - 1)):
                if word[place : place + 2] == [left, right]:
                    word[place : place + 2] = [left + right]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {token: id for id, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": True, **flags}
            for id, token in enumerate(SPECIAL)
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **model},
    }


def _llama_shapes(config):
    width, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    size = config.get("head_dim", width // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for layer in range(config["num_hidden_layers"]):
        for number, (name, shape) in enumerate(matrices.items()):
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            has_bias = config.get("mlp_bias" if "mlp" in name else "attention_bias")
            if has_bias or (config["model_type"] == "qwen2" and number < 3):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{name}.weight"] = (width,)
    return shapes | {"model.norm.weight": (width,)}


def _gpt2_shapes(config):
    width, inner = config["n_embd"], config["n_inner"]
    parts = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    layers = {f"h.{n}.{name}": s for n in range(config["n_layer"]) for name, s in parts.items()}
    shapes = {"wte.weight": (config["vocab_size"], width)}
    shapes["wpe.weight"] = (config["n_positions"], width)
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}
