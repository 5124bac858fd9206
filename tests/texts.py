"""A small tokenizer, and the files that sentence-transformers saves with a model."""

import json
from pathlib import Path

import onnx

PEER = Path(__file__).parents[1] / "build/libraries/bin/python"

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "dog", "sat", "żółw"]

# What a tokenizer.json holds if it was saved after a call that cut and padded to 4 tokens.
LEFTOVERS = {
    "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 4},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
}


def tokenizer(words=WORDS, **parts):
    vocabulary = {word: i for i, word in enumerate(words)}
    document = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    }
    return json.dumps(document | parts).encode()


def modules(*kinds, **pooling):
    """The steps after the encoder, and the keys of the first one's config."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, kind in enumerate(kinds, 1):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"})
    pooling = pooling or {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    return {"modules.json": listed, "1_Pooling/config.json": pooling}


def as_files(contents):
    """From bytes, ONNX models and JSON documents."""

    def saved(content):
        if isinstance(content, onnx.ModelProto):
            return content.SerializeToString()
        return content if isinstance(content, bytes) else json.dumps(content).encode()

    return {name: saved(content) for name, content in contents.items()}
