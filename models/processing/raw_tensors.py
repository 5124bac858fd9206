"""Tensors as little-endian bytes. Each BYTES element follows its length, in four bytes."""

import numpy as np

from duolane.models.errors import BadInput
from duolane.models.processing.tensors import MOST_OBJECTS, check_count
from duolane.models.spec import Tensor, TensorSpec


def from_raw(spec: TensorSpec, data: memoryview) -> Tensor:
    """A flat tensor. A numeric one shares `data`'s memory."""
    if spec.datatype == "BYTES":
        return _texts(spec, data)
    if len(data) % spec.dtype.itemsize:
        raise BadInput(
            f"Input {spec.name!r} has {len(data)} bytes: not whole {spec.datatype} values."
        )
    if spec.datatype == "BOOL":
        return np.frombuffer(data, np.uint8).astype(bool)
    return np.frombuffer(data, spec.dtype)


def to_raw(tensor: Tensor) -> bytes:
    if tensor.dtype.kind != "O":
        return tensor.tobytes()
    texts = [text.encode() for text in tensor.flat]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def _texts(spec: TensorSpec, data: memoryview) -> Tensor:
    texts: list[str | bytes] = []
    while len(data) and len(texts) <= MOST_OBJECTS:
        end = 4 + int.from_bytes(data[:4], "little")
        if end > len(data):
            raise BadInput(f"Element {len(texts)} of input {spec.name!r} is cut short.")
        try:
            texts.append(bytes(data[4:end]) if spec.holds_files else str(data[4:end], "utf-8"))
        except UnicodeDecodeError as error:
            raise BadInput(f"Element {len(texts)} of input {spec.name!r} is not UTF-8.") from error
        data = data[end:]
    check_count(len(texts), f"Input {spec.name!r} has", "strings")
    return np.array(texts, dtype=object)
