"""The settings that Ultralytics writes into the metadata of a YOLO detector's ONNX file."""

import ast
import re

from duolane.models.config import PRESETS
from duolane.models.library.settings import LibrarySettings
from duolane.models.signature import OnnxSignature
from duolane.models.spec import VARIABLE

# `names` is a printed Python dict. Only its strings are evaluated, each by itself.
_NAME = re.compile(r"""[{ ]\d+: ('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")


def read_ultralytics(model: OnnxSignature, settings: LibrarySettings) -> None:
    metadata, shape = model.metadata, model.outputs[0].shape or ()
    if metadata.get("author") != "Ultralytics" or metadata.get("task") != "detect":
        return
    labels = [ast.literal_eval(name) for name in _NAME.findall(metadata.get("names", ""))]
    is_packed = len(shape) == 3 and (shape[1] in (4 + len(labels), VARIABLE) or shape[2] == 6)
    # Its RT-DETR has another output, and pictures that are stretched.
    architecture = metadata.get("description", "").partition("trained on")[0]
    if not (labels and is_packed) or "detr" in architecture.lower():
        return
    for section, presets in PRESETS.items():
        settings.keys[section] = presets["yolo"].model_dump(mode="json", exclude_unset=True)
    if size := re.findall(r"\d+", metadata.get("imgsz", "")):
        settings.keys["image"]["resize"] = [int(size[0]), int(size[-1])]
    settings.keys["labels"] = labels
