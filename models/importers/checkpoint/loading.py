"""Loads a checkpoint with its own library, and decides the inputs and outputs of its graph."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from duolane.models.errors import BadModel
from duolane.models.importers.checkpoint.survey import VOCABULARIES, Checkpoint, Head
from duolane.models.importers.checkpoint.trials import (
    IDS,
    MASK,
    PIXELS,
    TYPES,
    Trials,
    picture_trials,
    text_trials,
    without_padding,
)
from duolane.models.library import LibrarySettings, ModelFiles
from duolane.models.library.files import CONFIG
from duolane.models.library.images import read_processor
from duolane.models.library.text import token_limit
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensors

_AUTO_CLASSES = {
    Head.TEXT_CLASSES: "AutoModelForSequenceClassification",
    Head.TOKEN_CLASSES: "AutoModelForTokenClassification",
    Head.IMAGE_CLASSES: "AutoModelForImageClassification",
    Head.DETECTIONS: "AutoModelForObjectDetection",
    Head.TEXT_FEATURES: "AutoModel",
    Head.IMAGE_FEATURES: "AutoModel",
}
_TEXT_HEADS = (Head.TEXT_CLASSES, Head.TOKEN_CLASSES, Head.TEXT_FEATURES)
_HIDDEN, _POOLED, _PROJECTED = "last_hidden_state", "pooler_output", "image_embeds"
# Only training reads these, so checkpoints often leave them out.
_UNUSED = ("mask_token", "num_batches_tracked")


@dataclass(frozen=True, slots=True)
class Network:
    model: Any  # a torch.nn.Module
    call: Callable[..., Mapping[str, Any]]  # runs it on PyTorch's tensors, given by name
    inputs: tuple[str, ...]  # of the graph. The trials may have more, which only the original gets
    outputs: tuple[str, ...]
    trials: Trials
    notes: list[str]

    def run(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():
            outputs = self.call(**{name: torch.tensor(x) for name, x in inputs.items()})
        return {name: outputs[name].numpy() for name in self.outputs}


def load(checkpoint: Checkpoint, original: Path, exported: Path) -> Network:
    """Also writes to `exported` what only the library knows: the tokenizer, and timm's labels."""
    if checkpoint.head is Head.TIMM:
        return _timm(original, exported)
    model, has_pooler = _pretrained(checkpoint, original)
    is_text = checkpoint.head in _TEXT_HEADS
    if (IDS if is_text else PIXELS) not in inspect.signature(model.forward).parameters:
        raise BadModel(
            f"{checkpoint.name} is a {type(model).__name__}, which Duolane does not export: it "
            f"takes {model.main_input_name}, not {IDS if is_text else PIXELS}."
        )
    if is_text:
        return _for_texts(checkpoint, model, original, exported)
    return _for_pictures(checkpoint, model, has_pooler, exported)


def _pretrained(checkpoint: Checkpoint, folder: Path) -> tuple[Any, bool]:
    """The model, and whether its pooler, if it has one, was among the weights."""
    safely = {"trust_remote_code": False, "local_files_only": True}
    _spell_out_backbone(folder / CONFIG)
    config = transformers.AutoConfig.from_pretrained(folder, **safely)
    kind, architecture = _AUTO_CLASSES[checkpoint.head], checkpoint.architecture
    if checkpoint.head is Head.TEXT_FEATURES:
        if config.is_encoder_decoder or architecture.endswith("EncoderModel"):
            kind = "AutoModelForTextEncoding"
    elif checkpoint.head is Head.IMAGE_FEATURES and "VisionModel" in architecture:
        kind = architecture
    config.use_cache, config.return_dict = False, True
    model, report = getattr(transformers, kind).from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",  # whatever the config says, which may name code on the hub
        use_safetensors=True,
        output_loading_info=True,
        **safely,
    )
    # Transformers fills what is missing with noise, and an export would agree with that.
    missing = sorted(key for key in report["missing_keys"] if not key.endswith(_UNUSED))
    is_bare = checkpoint.head in (Head.TEXT_FEATURES, Head.IMAGE_FEATURES)
    if needed := [key for key in missing if not (is_bare and key.startswith("pooler."))]:
        raise BadModel(
            f"{checkpoint.name} lacks {len(needed)} weights of a {type(model).__name__}, such as "
            f"{needed[0]}. Check `architectures` in its {CONFIG}."
        )
    return model.eval(), not missing


def _spell_out_backbone(file: Path) -> None:
    """Or Transformers would ask the hub whether an older config's backbone is a repository."""
    config = json.loads(file.read_bytes())
    options, is_timm = config.get("backbone_kwargs"), config.get("use_timm_backbone", True)
    if options and is_timm and config.get("backbone") and not config.get("backbone_config"):
        backbone = {"model_type": "timm_backbone", "backbone": config["backbone"], **options}
        file.unlink()  # a link to the user's own
        file.write_text(json.dumps(config | {"backbone_config": backbone}))


def _for_texts(checkpoint: Checkpoint, model: Any, original: Path, exported: Path) -> Network:
    config, notes, tokenizer = model.config.get_text_config(), [], None
    has_types = getattr(config, "type_vocab_size", 0) > 1
    if any(file in checkpoint.files for file in VOCABULARIES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            original, trust_remote_code=False, local_files_only=True
        )
        if not tokenizer.is_fast:
            raise BadModel(f"A {type(tokenizer).__name__} cannot be saved as a tokenizer.json.")
        # Transformers rebuilds parts of a tokenizer as it loads, so its file may not be what runs.
        tokenizer.save_pretrained(exported)
        has_types = TYPES in tokenizer.model_input_names
    else:
        notes.append("It has no tokenizer, so it takes only tensors unless you give --tokenizer.")
    if checkpoint.lacks_pooling:
        notes.append(
            "It names no task, so it is served as sentence-transformers would serve it: an "
            "embedding is the mean of a text's tokens."
        )

    takes_types = TYPES in inspect.signature(model.forward).parameters
    has_types = has_types and takes_types

    def call(**tensors: Any) -> Any:
        # RoBERTa would look its zeros up by position, which cannot be packed.
        if takes_types and getattr(config, "type_vocab_size", 0) > 0 and TYPES not in tensors:
            tensors[TYPES] = torch.zeros_like(tensors[IDS])
        return model(**tensors)

    trials = text_trials(
        vocabulary=model.get_input_embeddings().weight.shape[0],
        special=tokenizer.all_special_ids if tokenizer else [],
        frame=tokenizer("")[IDS] if tokenizer else [],
        pad_id=getattr(config, "pad_token_id", None) or 0,
        types=min(getattr(config, "type_vocab_size", 1), 2) if has_types else 0,
        limit=token_limit({}, config.to_dict()),
    )
    inputs = tuple(trials.inputs[0])
    output = _HIDDEN if checkpoint.head is Head.TEXT_FEATURES else "logits"
    network = Network(model, call, inputs, (output,), trials, notes)
    if output == _HIDDEN and _ignores_padding(network):
        inputs = tuple(name for name in inputs if name != MASK)
    return Network(model, call, inputs, (output,), trials, notes)


def _ignores_padding(network: Network) -> bool:
    """Whether it is a decoder, whose tokens never see the padding after them.

    Its graph then needs no mask. One that is merged with the causal mask could not be packed.
    """
    padded = network.trials.inputs[0]
    unmasked = {**padded, MASK: np.ones_like(padded[MASK])}
    masked, plain = (without_padding(network.run(each), padded) for each in (padded, unmasked))
    return difference(masked, plain, dict.fromkeys(masked, 0)) is None


def _for_pictures(checkpoint: Checkpoint, model: Any, has_pooler: bool, exported: Path) -> Network:
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", None)
    size = [size, size] if isinstance(size, int) else size
    trials, notes = _picture_trials(exported, getattr(config, "num_channels", 3), size)
    call: Callable[..., Mapping[str, Any]] = model
    outputs = ["logits", "pred_boxes"] if checkpoint.head is Head.DETECTIONS else ["logits"]
    if checkpoint.head is Head.IMAGE_FEATURES and hasattr(model, "get_text_features"):
        notes.append("Only its half for pictures is exported, not that for texts.")
        outputs = [_PROJECTED]

        def call(pixel_values: Any) -> Mapping[str, Any]:
            return {_PROJECTED: model.get_image_features(pixel_values=pixel_values).pooler_output}

    elif checkpoint.head is Head.IMAGE_FEATURES:
        with torch.no_grad():
            given = model(pixel_values=torch.tensor(trials.inputs[0][PIXELS]))
        wanted = (_PROJECTED, _HIDDEN, *([_POOLED] if has_pooler else []))
        outputs = [name for name in wanted if name in given]
    return Network(model, call, (PIXELS,), tuple(outputs), trials, notes)


def _timm(original: Path, exported: Path) -> Network:
    import timm.data

    model = timm.create_model(f"local-dir:{original}", pretrained=True, exportable=True).eval()
    config = json.loads((exported / CONFIG).read_bytes())
    config["num_classes"] = model.num_classes
    # timm's repositories leave out ImageNet's names, since timm has them.
    subset = timm.data.infer_imagenet_subset(model)
    if model.num_classes and subset and not (config.get("label_names") or config.get("id2label")):
        config["label_names"] = timm.data.ImageNetInfo(subset).label_descriptions()
    (exported / CONFIG).write_text(json.dumps(config))

    channels, *size = model.pretrained_cfg["input_size"]
    trials, notes = _picture_trials(exported, channels, size)
    output = "logits" if model.num_classes else _POOLED

    def call(pixel_values: Any) -> Mapping[str, Any]:
        return {output: model(pixel_values)}

    return Network(model, call, (PIXELS,), (output,), trials, notes)


def _picture_trials(
    folder: Path, channels: int, size: list[int] | None
) -> tuple[Trials, list[str]]:
    """At the size that the processor gives, or else at the model's own `size`."""
    settings = LibrarySettings()
    read_processor(ModelFiles([f.name for f in folder.iterdir()], folder.joinpath, ""), settings)
    if not (image := settings.keys.get("image")):
        note = "It has no image processor, so it takes only tensors unless its config has `image`."
        return picture_trials(channels, size), [note]
    if image["fit"] == "keep_aspect":
        return picture_trials(channels, None, image["resize"]), []
    return picture_trials(channels, image.get("crop") or size), []
