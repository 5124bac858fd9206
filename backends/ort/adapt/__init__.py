"""Adapts an uploaded model to its config and to ONNX Runtime, before any engine gets it."""

import hashlib
import shutil
from pathlib import Path

import onnx

from duolane.backends.ort.adapt.interface import keep_outputs, reshape
from duolane.backends.ort.adapt.locales import use_builtin_locale
from duolane.backends.ort.adapt.opsets import convert_down
from duolane.models import external_data
from duolane.models.config import ModelConfig


def adapt(
    model: onnx.ModelProto,
    file: Path,
    config: ModelConfig,
    folder: Path,
    lacks_kernel: bool = False,
) -> Path:
    """Change `model`, read from `file`, in place. Returns `file`, or a new one in `folder`."""
    changes = [
        convert_down(model, lacks_kernel),
        use_builtin_locale(model),
        keep_outputs(model, config.outputs),
        reshape(model, config.reshape),
    ]
    if not any(changes):
        return file
    for weights in external_data.locations(model):
        shutil.copyfile(file.parent / weights, folder / weights)  # ONNX's checker refuses links
    data = model.SerializeToString()
    adapted = folder / hashlib.sha256(data).hexdigest()  # a model's name keys all its builds
    adapted.write_bytes(data)
    return adapted
