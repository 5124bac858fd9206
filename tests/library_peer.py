"""Saves models with their own libraries, beside what those libraries answer for them.

Run by `make test-hub`, with a folder that holds texts.json and photos/.
Each model gets a folder there, with model.onnx and expected.json.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from tests.libraries import (
    load_image,
    modules,
    pillow_processor,
    sentence_transformers,
    torch,
    transformers,
)

ROOT = Path(sys.argv[1])
TEXTS = json.loads((ROOT / "texts.json").read_text())
PHOTOS = sorted(map(str, (ROOT / "photos").iterdir()))

KINDS = "Beit Bit Blip ChineseCLIP CLIP ConvNext DeiT EfficientNet Levit MobileNetV1 MobileNetV2"
KINDS += " MobileViT PoolFormer Pvt RTDetr Segformer Siglip ViT"
CROP = {"do_center_crop": True, "crop_size": 40}
PROCESSORS = [
    {},
    {"size": 48} | CROP,
    {"size": {"shortest_edge": 48}, "crop_pct": 0.9, "resample": 1} | CROP,
    {"size": {"height": 51, "width": 44}, "crop_pct": 0.8, "resample": 0} | CROP,
    {"size": [48, 40], "do_center_crop": False, "do_normalize": False, "do_rescale": False},
    {"size": 48, "rescale_offset": True, "do_flip_channel_order": False, "image_std": [1, 2, 3]}
    | CROP,
]


class Graph(torch.nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *inputs):
        return self.run(*inputs)


def export(folder, model, run, example, outputs, expected):
    """With every axis of the inputs open, as Optimum leaves them."""
    axes = {name: dict(enumerate("NLHW"[: x.ndim])) for name, x in example.items()}
    axes |= {name: dict(enumerate("NL" if "token" in name else "N")) for name in outputs}
    names = {"input_names": list(example), "output_names": outputs, "dynamic_axes": axes}
    graph = Graph(model, run).eval()
    torch.onnx.export(graph, tuple(example.values()), folder / "model.onnx", dynamo=False, **names)
    (folder / "expected.json").write_text(json.dumps(expected))


def tokens():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": mask * 7, "attention_mask": mask}


def embedder(folder, outputs=("token_embeddings",)):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")

    def run(ids, mask):
        features = model({"input_ids": ids, "attention_mask": mask})
        return tuple(features[name] for name in outputs)

    export(folder, model, run, tokens(), list(outputs), model.encode(TEXTS).tolist())


def classifier(folder, task="text-classification", inputs=TEXTS, **options):
    given = {} if inputs is TEXTS else {"image_processor": pillow_processor(folder)}
    pipe = transformers.pipeline(task, str(folder), device="cpu", **given)
    answers = [{c["label"]: c["score"] for c in each} for each in pipe(inputs, top_k=5, **options)]
    example = tokens() if inputs is TEXTS else {"pixel_values": torch.zeros(2, 3, 224, 224)}

    def run(*tensors):
        return pipe.model(**dict(zip(example, tensors, strict=True))).logits

    export(folder, pipe.model, run, example, ["logits"], answers)


def downloaded(name):
    files = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return Path(shutil.copytree(files, ROOT / name.partition("/")[2]))


def tiny_bert(name, kind=transformers.BertModel, side="right", **config):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.BertTokenizer(
        vocabulary, do_lower_case=False, model_max_length=24, truncation_side=side
    )
    tokenizer("a call that leaves its limit behind", truncation=True, max_length=4)
    tokenizer.save_pretrained(ROOT / name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config |= {"vocab_size": len(words), "num_hidden_layers": 1, "initializer_range": 0.5}
    kind(transformers.BertConfig(**sizes, **config)).save_pretrained(ROOT / name)
    return ROOT / name


def tiny_embedder(name, *steps, outputs=("token_embeddings",), lowers=False, **options):
    folder = tiny_bert(name, side="left" if lowers else "right")
    model = sentence_transformers.SentenceTransformer(
        modules=[modules.Transformer(str(folder)), *steps], **options
    )
    model.save(str(folder), create_model_card=False)
    older = {"max_seq_length": 12, "do_lower_case": True}
    if lowers:
        (folder / "sentence_bert_config.json").write_text(json.dumps(older))
    embedder(folder, outputs)


def tiny():
    prompt = {"prompts": {"query": "the lazy dog "}, "default_prompt_name": "query"}
    for mode in ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"):
        tiny_embedder(mode, modules.Pooling(16, mode, include_prompt=False), **prompt)
    tiny_embedder("prompt", modules.Pooling(16), modules.Normalize(), truncate_dim=5, **prompt)
    tiny_embedder("lowercase", modules.Pooling(16), lowers=True)
    both = ("token_embeddings", "sentence_embedding")
    tiny_embedder("dense", modules.Pooling(16), modules.Dense(16, 4), outputs=both)

    for name, config in {
        "binary": {},
        "one-logit": {"num_labels": 1},
        "regression": {"num_labels": 1, "problem_type": "regression"},
        "multi-label": {"num_labels": 3, "problem_type": "multi_label_classification"},
    }.items():
        folder = tiny_bert(name, transformers.BertForSequenceClassification, **config)
        classifier(folder, truncation=True)

    folder = tiny_bert("cross-encoder", transformers.BertForSequenceClassification, num_labels=1)
    sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Identity()).save(
        str(folder)
    )
    classifier(folder, truncation=True)
    ranker = sentence_transformers.CrossEncoder(str(folder))
    logits = [
        ranker.model(**ranker.tokenizer(t, truncation=True, return_tensors="pt")) for t in TEXTS
    ]
    scores = [{"LABEL_0": ranker.activation_fn(each.logits).item()} for each in logits]
    (folder / "expected.json").write_text(json.dumps(scores))


def real():
    both = ("token_embeddings", "sentence_embedding")
    embedder(downloaded("sentence-transformers/all-mpnet-base-v2"), both)
    classifier(downloaded("microsoft/resnet-50"), "image-classification", PHOTOS)


def processors():
    for kind in KINDS.split():
        for number, keys in enumerate(PROCESSORS):
            processor = getattr(transformers, f"{kind}ImageProcessorPil")(**keys)
            try:
                pixels = [processor(load_image(photo))["pixel_values"][0] for photo in PHOTOS]
            except (AttributeError, ValueError):  # not every processor takes every form of size
                continue
            (folder := ROOT / f"{kind}-{number}").mkdir()
            keys = keys | {"image_processor_type": f"{kind}ImageProcessor"}
            (folder / "preprocessor_config.json").write_text(json.dumps(keys))
            np.savez(folder / "expected.npz", *pixels)


torch.manual_seed(0)
{"tiny": tiny, "real": real, "processors": processors}[sys.argv[2]]()
