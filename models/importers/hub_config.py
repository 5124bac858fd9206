"""The settings of Transformers and sentence-transformers, as keys of Duolane's config.

What cannot be said in those keys is left out, and added to `notes`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from duolane.models.spec import ModelSpec

Document: TypeAlias = dict[str, Any]

TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}

_BILINEAR = 2
_NO_LIMIT = 1 << 20  # a tokenizer without one says 1e30
_POOLINGS = {
    "cls_token": "cls",
    "cls": "cls",
    "mean_tokens": "mean",
    "mean": "mean",
    "max_tokens": "max",
    "max": "max",
    "lasttoken": "last",
}


def labels(config: Document, spec: ModelSpec, notes: list[str]) -> Document:
    """Many configs list labels that their model never had, so the output must be a score each."""
    names, output = config.get("id2label") or {}, spec.outputs[0]
    if not names or output.name != "logits":
        return {}
    if output.shape is None or output.shape[1:] != (len(names),):
        notes.append("The labels are left out: the output is not one score for each.")
        return {}
    keys: Document = {"labels": [names[str(index)] for index in range(len(names))]}
    if len(names) == 1 or config.get("problem_type") in (
        "multi_label_classification",
        "regression",
    ):
        notes.append("The classes do not exclude each other, so scores are the model's logits.")
        keys["softmax"] = False
    return keys


def image(processor: Document, config: Document, notes: list[str]) -> Document:
    resize, crop = _size(processor.get("size")), None
    if processor.get("do_center_crop"):
        crop = _size(processor.get("crop_size"))
    elif isinstance(resize, int) and (share := processor.get("crop_pct")):
        # ConvNeXt's processor, which ResNets use too, crops only small pictures.
        resize, crop = (int(resize / share), resize) if resize < 384 else ([resize] * 2, None)
    elif isinstance(processor.get("size"), int) and config.get("model_type") != "detr":
        resize = [processor["size"]] * 2
    if not (crop or isinstance(resize, list)) or not processor.get("do_resize", True):
        notes.append("Its pictures have no fixed size, so set `image` with --config.")
        return {}
    keys: Document = {"resize": resize, "crop": crop or resize}
    keys["scale"] = (
        processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    )
    if processor.get("do_normalize", "image_mean" in processor):
        keys |= {"mean": processor["image_mean"], "std": processor["image_std"]}
    if processor.get("do_flip_channel_order"):
        keys["channel_order"] = "BGR"
    if processor.get("resample", _BILINEAR) != _BILINEAR:
        notes.append("Pictures are resized bilinearly, unlike the original's. Scores differ a bit.")
    for key in ("rescale_offset", "include_top", "do_pad"):
        if processor.get(key):
            notes.append(f"The preprocessor's `{key}` is not applied. Check the `image` config.")
    return {"image": keys}


def text(tokenizer: Document, config: Document) -> Document:
    limits = (tokenizer.get("model_max_length"), config.get("max_position_embeddings"))
    known = [int(limit) for limit in limits if limit and limit < _NO_LIMIT]
    return {"max_tokens": min(known)} if known else {}


def embedding(read: Callable[[str], Any], notes: list[str]) -> Document:
    """From sentence-transformers' list of modules. `read` gives a repository's JSON files."""
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    pooling = read(f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
    modes = [key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True]
    modes = [
        mode for mode in (*modes, pooling.get("pooling_mode")) if mode and "prompt" not in mode
    ]
    others = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    if len(modes) != 1 or modes[0] not in _POOLINGS or others:
        why = f"it uses {[*modes, *others]}" if paths else "the repository names none"
        notes.append(f"No pooling is set, since {why}. Texts give the model's own outputs.")
        return {}
    keys = {"pooling": _POOLINGS[modes[0]], "normalize": "Normalize" in paths}
    limit = read("sentence_bert_config.json").get("max_seq_length")
    return keys | ({"max_tokens": limit} if limit else {})


def _size(size: Any) -> int | list[int] | None:
    """The shorter side, or height and width."""
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    return size if isinstance(size, int | list) else None
