"""The tensors that a load test sends: made up from a model's metadata, or read from a file."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from duolane.models.errors import BadInput
from duolane.models.formats import ZIP_MAGIC
from duolane.models.json_text import parse_json_file
from duolane.models.processing.synthetic import is_mask
from duolane.models.spec import VARIABLE, Shape, Tensor, Tensors, TensorSpec

Sizes = Sequence[range]  # for each axis, the sizes that it may take

_SAMPLES = 64  # when shapes vary; otherwise one will do
_EVERY_INPUT = ""
_SHAPE = re.compile(r"(?:(?P<name>.+)=)?(?P<axes>\d+(?:-\d+)?(?:[x,]\d+(?:-\d+)?)*)")


def make_inputs(specs: Sequence[TensorSpec], shapes: Sequence[str] = ()) -> list[Tensors]:
    """Seeded samples. Each of `shapes` is like `1x8-64`, with `NAME=` in front for one input."""
    given = dict(map(_parse_shape, shapes))
    _check_names([name for name in given if name != _EVERY_INPUT], specs)
    sizes = {spec: _sizes(spec, given) for spec in specs}
    widest = max((len(axis) for axes in sizes.values() for axis in axes), default=1)
    count = min(widest, _SAMPLES)
    random = np.random.default_rng(0)
    # The inputs of a sample go through their ranges in step: ids and mask have one length.
    return [
        {spec.name: _fill(spec, _shape_at(sizes[spec], position), random) for spec in specs}
        for position in np.linspace(0, 1, count)
    ]


def read_inputs(specs: Sequence[TensorSpec], path: Path) -> Tensors:
    """One sample from .npy, .npz, or JSON as the predict route takes it."""
    try:
        given = _load(path)
    except OSError as error:
        raise BadInput(f"Cannot read the input {path}: {error.strerror}.") from error
    except (BadInput, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"The input {path} is not sound .npy, .npz or JSON: {error}") from error
    if not isinstance(given, Mapping):
        given = {specs[0].name: given}
    _check_names(list(given), specs)
    if missing := [spec.name for spec in specs if spec.name not in given]:
        raise BadInput(f"The input {path} lacks {', '.join(missing)}.")
    return {spec.name: _convert(spec, given[spec.name]) for spec in specs}


def _parse_shape(text: str) -> tuple[str, Sizes]:
    match = _SHAPE.fullmatch(text.replace(" ", ""))
    if match:
        bounds = [axis.split("-") for axis in re.split("[x,]", match["axes"])]
        sizes = [range(int(axis[0]), int(axis[-1]) + 1) for axis in bounds]
        if all(sizes):
            return match["name"] or _EVERY_INPUT, sizes
    raise BadInput(f"The shape {text!r} is not like 1x128, 1x8-64 or input_ids=1x128.")


def _check_names(names: Sequence[str], specs: Sequence[TensorSpec]) -> None:
    known = [spec.name for spec in specs]
    for name in names:
        if name not in known:
            raise BadInput(f"The model has no input {name!r}. It has {', '.join(known)}.")


def _sizes(spec: TensorSpec, given: Mapping[str, Sizes]) -> Sizes:
    is_fixed = spec.shape is not None and VARIABLE not in spec.shape
    sizes = given.get(spec.name, None if is_fixed else given.get(_EVERY_INPUT))
    if sizes is not None:
        _check_shape(spec, _shape_at(sizes, 0))
        _check_shape(spec, _shape_at(sizes, 1))
        return sizes
    if spec.shape is None or VARIABLE in spec.shape[1:]:
        example = "x".join(
            str(size) if size != VARIABLE else "64" if axis else "1"
            for axis, size in enumerate(spec.shape or (1, 64))
        )
        raise BadInput(
            f"The input {spec.name!r} has no fixed shape. Choose one, as in --shape {example}."
        )
    return [range(1, 2) if size == VARIABLE else range(size, size + 1) for size in spec.shape]


def _shape_at(sizes: Sizes, position: float) -> Shape:
    return tuple(axis[round(position * (len(axis) - 1))] for axis in sizes)


def _check_shape(spec: TensorSpec, shape: Shape) -> None:
    if not spec.accepts(shape):
        raise BadInput(
            f"The input {spec.name!r} takes shape {list(spec.shape or ())}, not {list(shape)}."
        )


def _fill(spec: TensorSpec, shape: Shape, random: np.random.Generator) -> Tensor:
    if spec.datatype == "BYTES":
        return np.full(shape, "text", object)
    if is_mask(spec.name):
        return np.ones(shape, spec.dtype)
    if spec.dtype.kind == "f":
        return random.standard_normal(shape).astype(spec.dtype)
    # Integers are often indices, and even a table of token types has rows 0 and 1.
    return random.integers(0, 2, shape).astype(spec.dtype)


def _load(path: Path) -> Any:
    data = path.read_bytes()
    if data.startswith((b"\x93NUMPY", ZIP_MAGIC)):
        loaded = np.load(io.BytesIO(data))
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    document = parse_json_file(data, "it")
    return document.get("inputs", document) if isinstance(document, dict) else document


def _convert(spec: TensorSpec, values: Any) -> Tensor:
    try:
        tensor = np.asarray(values, str if spec.datatype == "BYTES" else None)
        # "same_kind" would refuse JSON's signed integers for an unsigned input.
        if tensor.dtype.kind == "i" and spec.dtype.kind == "u":
            tensor = np.array(tensor.tolist(), spec.dtype)
        tensor = tensor.astype(spec.dtype, casting="same_kind")
    except (TypeError, ValueError, OverflowError) as error:
        raise BadInput(f"The input {spec.name!r} must be {spec.datatype}: {error}") from error
    _check_shape(spec, tensor.shape)
    return tensor
