"""What kind of model a checkpoint is and which files it needs, from its settings alone.

All that can be refused without the weights is refused here, before they are downloaded.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath

from duolane.models.errors import BadConfig, BadModel
from duolane.models.file_names import normal_name
from duolane.models.importers.dense import read_layers
from duolane.models.library import MALFORMED, Document, ModelFiles
from duolane.models.library.files import (
    CONFIG,
    ENCODER_CONFIGS,
    MODULES,
    PREPROCESSOR,
    PROCESSOR,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from duolane.models.library.text import OWN_MODULES, read_modules

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
VOCABULARIES = (
    TOKENIZER,
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
)
_TOKENIZER_PARTS = (TOKENIZER_CONFIG, "merges.txt", "added_tokens.json", SPECIAL_TOKENS)
# The libraries pass settings on to constructors, which open the files that these name.
_PATH_KEYS = ("checkpoint_path", "fast_tokenizer_files", "merges", "vocab")
# These are words, or the paths that a model was once saved from, which the libraries replace.
_NEVER_OPENED = ("_file", "name_or_path", "_token", "content", "id2label", "label_names")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TOP = PurePosixPath()


class Head(Enum):
    """The values end the names of Transformers' classes."""

    TEXT_CLASSES = "ForSequenceClassification"
    TOKEN_CLASSES = "ForTokenClassification"
    IMAGE_CLASSES = "ForImageClassification"
    DETECTIONS = "ForObjectDetection"
    TEXT_FEATURES = "text features"
    IMAGE_FEATURES = "image features"
    TIMM = "timm"


_NAMED_HEADS = (Head.TEXT_CLASSES, Head.TOKEN_CLASSES, Head.IMAGE_CLASSES, Head.DETECTIONS)
_BARE = ("Model", "ModelWithProjection")
_PRETRAINED = ("ForMaskedLM", "ForPreTraining")
_GENERATING = ("LMHeadModel", "DoubleHeadsModel", "EncoderDecoderModel")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    head: Head
    architecture: str
    # Both map a name in the new folder to the name in the user's.
    files: dict[str, str]  # what the library loads
    settings: dict[str, str]  # what goes with the export, from the modules' folders
    lacks_pooling: bool


def has_weights(names: Collection[str]) -> bool:
    """Whether these are the files of a checkpoint, be it one that cannot be exported."""
    if any(name.lower().endswith(".onnx") for name in names):
        return False
    return any(name.endswith((".safetensors", *_PICKLES)) for name in names)


def survey(name: str, files: ModelFiles) -> Checkpoint:
    try:
        return _survey(name, files)
    except MALFORMED as error:
        what = f"A setting is malformed in one of {files.opened!r:.300}: {error!r:.200}."
        raise BadConfig(what) from error


def _survey(name: str, files: ModelFiles) -> Checkpoint:
    modules = read_modules(files)
    types = (module["type"] for module in files.document(MODULES))
    if foreign := [name for name in types if not name.startswith(OWN_MODULES)]:
        raise _needs_code(name, f"{MODULES} names {foreign[0]!r:.100}")
    if modules and modules[0][0] != "Transformer":
        raise BadModel(f"{name} starts with a {modules[0][0]:.100} module, not a Transformer.")
    folder = PurePosixPath(modules[0][1] if modules else "")

    def present(*names: str) -> dict[str, str]:
        return {each: path for each in names if (path := str(folder / each)) in files.names}

    weights = weight_files(name, files, folder)
    described = present(CONFIG, TOKENIZER_CONFIG, PREPROCESSOR, PROCESSOR)
    if CONFIG not in described:
        raise BadModel(f"{name} has no {CONFIG}, which says what model the weights are for.")
    for file in described.values():
        if files.document(file).get("auto_map"):
            raise _needs_code(name, f"{file} has an `auto_map`")
    for file in present(CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS).values():
        _check_paths(name, file, "", files.document(file))
    config = files.document(described[CONFIG])
    if config.get("quantization_config"):
        raise BadModel(
            f"{name} is quantized for PyTorch. Push its original, and use `duolane quantize`."
        )

    layers = read_layers(files) if len(modules) > 1 else None
    processor = files.document(str(folder / PREPROCESSOR), str(folder / PROCESSOR))
    architecture = str((config.get("architectures") or [""])[0])
    head = Head.TEXT_FEATURES if layers else _head(name, architecture, config, processor)
    settings = {path: path for path in present(*ENCODER_CONFIGS).values()}
    settings |= {path: path for path in (layers.files if layers else ())}
    settings |= present(CONFIG, PREPROCESSOR, PROCESSOR)
    loaded = present(CONFIG, *VOCABULARIES, *_TOKENIZER_PARTS) | weights
    lacks_pooling = head is Head.TEXT_FEATURES and not layers
    return Checkpoint(name, head, architecture, loaded, settings, lacks_pooling)


def _check_paths(name: str, file: str, key: str, value: object) -> None:
    """Refuse a setting that would have a library read some other file on this machine."""
    # Unlike `Path.is_file`, this takes a text of any length.
    if isinstance(value, str) and value and (key in _PATH_KEYS or os.path.isfile(value)):  # noqa: PTH113
        raise BadModel(
            f"In the {file} of {name}, {key!r:.50} names the file {value!r:.200}. Duolane reads "
            "only a model's usual files: remove that key."
        )
    if isinstance(value, dict):
        for inner, each in value.items():
            if not (inner.endswith(_NEVER_OPENED) and (isinstance(each, str) or "label" in inner)):
                _check_paths(name, file, inner, each)
    elif isinstance(value, list) and key not in ("merges", "vocab"):  # which then hold tokens
        for each in value:
            _check_paths(name, file, key, each)


def weight_files(name: str, files: ModelFiles, folder: PurePosixPath = _TOP) -> dict[str, str]:
    """The safetensors files in `folder`, with their index: each one's name, and its path."""
    if (whole := str(folder / WEIGHTS)) in files.names:
        return {WEIGHTS: whole}
    if (index := str(folder / INDEX)) in files.names:
        shards = sorted(set(files.document(index)["weight_map"].values()))
        for shard in shards:
            is_safe = normal_name(shard) == shard and shard.endswith(".safetensors")
            if not (is_safe and str(folder / shard) in files.names):
                raise BadModel(f"{INDEX} names {shard!r:.200}, which is no safetensors file here.")
        return {each: str(folder / each) for each in (INDEX, *shards)}
    if others := sorted(file for file in files.names if file.endswith(".safetensors")):
        raise BadModel(
            f"{name} has no {WEIGHTS}, only {others!r:.200}. Save the whole model with "
            "`save_pretrained`, after merging any adapter into it."
        )
    pickles = sorted(file for file in files.names if file.endswith(_PICKLES))
    raise BadModel(
        f"{name} has no ONNX file and no safetensors weights, only {pickles!r:.200}. Those are "
        "pickles, which can run code, so Duolane never opens them. If you trust the model, load "
        "it with its library, save it with `save_pretrained`, and push that folder."
    )


def _head(name: str, architecture: str, config: Document, processor: Document) -> Head:
    if "pretrained_cfg" in config:
        return Head.TIMM
    if not config.get("model_type"):
        raise BadModel(f"The {CONFIG} of {name} is neither Transformers' nor timm's.")
    for head in _NAMED_HEADS:
        if head.value in architecture:
            return head
    is_bare = not architecture or architecture.endswith(_BARE)
    is_encoder = architecture.endswith("EncoderModel") or not (
        architecture.endswith(_GENERATING) or config.get("is_encoder_decoder")
    )
    hears = "sampling_rate" in processor
    if is_encoder and is_bare and not hears and (processor or "image_size" in config):
        return Head.IMAGE_FEATURES
    if is_encoder and not processor and (is_bare or architecture.endswith(_PRETRAINED)):
        return Head.TEXT_FEATURES
    raise BadModel(
        f"{name} is a {architecture or config['model_type']:.100}, which Duolane does not export. "
        "It exports models that embed or classify texts or pictures, tag tokens or detect "
        f"objects. A model that generates is taken for an embedder only if it has a {MODULES}. "
        "Export any other to ONNX yourself, and push that."
    )


def _needs_code(name: str, sign: str) -> BadModel:
    return BadModel(
        f"{name} needs code from its repository ({sign}), which Duolane never runs. If you trust "
        "that code, export the model to ONNX yourself, and push that."
    )
