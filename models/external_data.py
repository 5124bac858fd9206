"""Weights that an ONNX file keeps in other files.

The file names them by path, which any engine would open. So before an engine sees the model, each
path is replaced by the hash of the uploaded file that has that name, in a folder of their own.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import Message

from duolane.models.errors import BadModel
from duolane.models.file_names import normal_name

_LINKED = re.compile(r"[0-9a-f]{64}\.weights")


def locations(model: onnx.ModelProto) -> dict[str, str]:
    """The files that the model needs, each with the name of a tensor in it."""
    return {_location(tensor): tensor.name for tensor in _external(model)}


def link(model: onnx.ModelProto, files: Mapping[str, Path], folder: Path) -> None:
    """Make the model refer to copies in `folder`. `files` are stored ones, named by their hash."""
    for tensor in _external(model):
        if (file := files.get(_location(tensor))) is None:
            raise _missing(tensor)
        linked = folder / f"{file.name}.weights"
        if not linked.exists():
            shutil.copyfile(file, linked)  # ONNX's checker refuses links, hard or symbolic
        span = {e.key: e.value for e in tensor.external_data if e.key in ("offset", "length")}
        tensor.ClearField("external_data")
        for key, value in {"location": linked.name, **span}.items():
            tensor.external_data.add(key=key, value=value)


def check_linked(model: onnx.ModelProto, folder: Path) -> None:
    for tensor in _external(model):
        paths = [entry.value for entry in tensor.external_data if entry.key == "location"]
        if not (len(paths) == 1 and _LINKED.fullmatch(paths[0]) and (folder / paths[0]).is_file()):
            raise _missing(tensor)


def _location(tensor: onnx.TensorProto) -> str:
    path = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    name = normal_name(path) if isinstance(path, str) else None  # bytes, if it is not UTF-8
    if name is None:
        raise BadModel(
            f"The weights {tensor.name!r:.100} are said to be in {path!r:.200}, which is outside "
            "the model's folder. Save the model again, with its data beside it."
        )
    return name


def _missing(tensor: onnx.TensorProto) -> BadModel:
    name = f"{_location(tensor)!r:.200}"
    return BadModel(
        f"The weights {tensor.name!r:.100} are in {name}, which is not in the upload. Send it too: "
        f"in a zip with the model, as -F data=@{name}, or with `duolane push`."
    )


def _external(message: Message) -> Iterator[onnx.TensorProto]:
    """The tensors that have external data, including those in subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _external(child)
