"""Tensors from JSON values and NumPy files, checked against what the model takes."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Collection
from functools import reduce
from operator import iadd
from tokenize import TokenError
from typing import Any

import msgspec
import numpy as np

from duolane.models.errors import BadInput, TooLarge
from duolane.models.spec import DTYPES, ModelSpec, Tensor, Tensors, TensorSpec

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"

MOST_AXES = 32
MOST_OBJECTS = 1 << 20  # strings or empty rows: each is a Python object, and so is slow

_PACKED = {"INT64": "q", "UINT64": "Q"}  # the others have NumPy's own letters in `struct`
_VALUES: dict[str, Any] = {"f": list[float], "i": list[int], "u": list[int], "b": list[bool]}
# For each datatype: its dtype, its `struct` format, and the values that convert without loss.
_PLAIN = {
    name: (dtype, f"<%d{_PACKED.get(name, dtype.char)}", _VALUES[dtype.kind])
    for name, dtype in DTYPES.items()
    if dtype.kind in _VALUES
}
_EXACT_FLOATS = 2**53  # from here on, parsing has already rounded a float to another integer
_NOT_FINITE = {"NaN": math.nan, None: math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ZIP_ENTRY = b"PK\x01\x02"
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_NOT_NUMPY = (ValueError, EOFError, OSError, MemoryError, SyntaxError, RuntimeError, zlib.error)


def check_names(spec: ModelSpec, names: Collection[str]) -> tuple[TensorSpec, ...]:
    """The inputs of these names: all that the model needs, then any that have a default value."""
    expected = [tensor.name for tensor in spec.inputs]
    overriding: tuple[TensorSpec, ...] = ()
    if others := [name for name in names if name not in expected]:
        optional = {tensor.name: tensor for tensor in spec.optional_inputs}
        for name in others:
            if name not in optional:
                known = expected + [tensor.name for tensor in spec.listed_optional_inputs]
                raise BadInput(f"The model has no input {name!r:.150}. Its inputs are {known}.")
        overriding = tuple(optional[name] for name in others)
    if len(names) - len(others) < len(expected):
        missing = [name for name in expected if name not in names]
        raise BadInput(f"Input {missing[0]!r} is missing. The model's inputs are {expected}.")
    return spec.inputs + overriding


def has_strings(spec: ModelSpec) -> bool:
    return any(tensor.datatype == "BYTES" for tensor in spec.inputs + spec.optional_inputs)


def check_count(count: int, subject: str, things: str) -> None:
    if count > MOST_OBJECTS:
        raise TooLarge(f"{subject} over {MOST_OBJECTS} {things}. Send fewer at a time.")


def check_shape(spec: TensorSpec, tensor: Tensor) -> Tensor:
    """One row may come without its batch axis."""
    if spec.accepts(tensor.shape):
        return tensor
    if tensor.size and spec.accepts((1, *tensor.shape)):
        return tensor[np.newaxis]
    raise BadInput(
        f"Input {spec.name!r} must have shape {list(spec.shape or ())} (-1 is any size), "
        f"but has {list(tensor.shape)}."
    )


def from_json(spec: TensorSpec, values: Any) -> Tensor:
    """Nested lists as a tensor of the input's type. No value is truncated or wrapped."""
    shape: list[int] = []
    level = [values]
    while level and type(level[0]) is list:
        size = len(level[0])
        for i, item in enumerate(level):
            if type(item) is not list or len(item) != size:
                found = f"has {len(item)}" if type(item) is list else f"is {item!r:.40}"
                place = _place(spec, i, shape)
                raise BadInput(
                    f"Input {place} {found}, but must be a list of {size}: it is ragged."
                )
        shape.append(size)
        level = level[0] if len(level) == 1 else reduce(iadd, level, [])
        if len(shape) > MOST_AXES:
            raise BadInput(f"Input {spec.name!r} is nested too deeply.")
    tensor = from_plain_json(spec, level, shape)
    return _convert_each(spec, level, shape) if tensor is None else tensor


def from_plain_json(spec: TensorSpec, values: Any, shape: list[int]) -> Tensor | None:
    """A flat list of ordinary values that fill `shape`. None for anything else."""
    # Left to infer a type, NumPy would read `true` as 1, and give every number among texts
    # as much memory as the longest text. `pack` refuses what does not fit, and is quicker too.
    try:
        dtype, layout, plain = _PLAIN[spec.datatype]
        return np.ndarray(
            shape, dtype, struct.pack(layout % math.prod(shape), *msgspec.convert(values, plain))
        )
    except (KeyError, msgspec.ValidationError, struct.error, OverflowError, ValueError):
        return None


def _convert_each(spec: TensorSpec, level: list[Any], shape: list[int]) -> Tensor:
    """The slow way, which can say where the problem is."""
    flat = np.empty(len(level), spec.dtype)
    with np.errstate(over="raise"):
        for i, value in enumerate(level):
            try:
                flat[i] = _convert(value, spec.dtype.kind)
            except (TypeError, KeyError, ValueError, OverflowError, FloatingPointError) as error:
                hint = ": it is ragged" if isinstance(value, list) else ""
                raise BadInput(
                    f"Input {_place(spec, i, shape)} is {value!r:.40}, which is not a valid "
                    f"{spec.datatype} value{hint}."
                ) from error
    return flat.reshape(shape)


def _convert(value: Any, kind: str) -> Any:
    is_number = type(value) in (int, float)
    if kind == "O" and isinstance(value, str):
        return value.encode().decode()  # refuses a lone surrogate
    if kind == "b" and value in (0, 1):
        return bool(value)
    if kind == "f":
        return float(value) if is_number else _NOT_FINITE[value]
    is_whole = type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS
    if kind in "iu" and (type(value) is int or is_whole):
        return int(value)
    raise TypeError


def _place(spec: TensorSpec, index: int, shape: list[int]) -> str:
    return repr(spec.name) + "".join(
        f"[{i}]" for i in np.unravel_index(index, shape or 1)[: len(shape)]
    )


def from_numpy_file(spec: ModelSpec, data: bytes, max_bytes: int) -> Tensors:
    """A .npy file for a model with one input, or a .npz with an array for each."""
    try:
        if data.startswith(NPY_MAGIC):
            if len(spec.inputs) != 1:
                names = [tensor.name for tensor in spec.inputs]
                raise BadInput(f"A .npy file holds one array. Send a .npz with {names}.")
            arrays = {spec.inputs[0].name: np.load(io.BytesIO(data), allow_pickle=False)}
        else:
            arrays = _unzip(data, max_bytes)
    except (*_NOT_NUMPY, TypeError, OverflowError, TokenError, zipfile.BadZipFile) as error:
        raise BadInput(f"The NumPy file cannot be read: {error}") from error
    return {each.name: check_type(each, arrays[each.name]) for each in check_names(spec, arrays)}


def _unzip(data: bytes, max_bytes: int) -> dict[str, Tensor]:
    # `zipfile` makes an object of every entry in the directory, however many there are.
    check_count(data.count(_ZIP_ENTRY), "The .npz has", "arrays")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # Only these two are expanded piece by piece, and so stop at the size that was declared.
        if any(entry.compress_type not in _ZIP_METHODS for entry in archive.infolist()):
            raise BadInput("The .npz must be stored or deflated, as NumPy saves it.")
        if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
            raise TooLarge(f"The .npz expands past {max_bytes >> 20} MiB (--max-body-mib).")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def check_type(spec: TensorSpec, array: Tensor) -> Tensor:
    is_text = spec.datatype == "BYTES"
    if (array.dtype.kind == "U") if is_text else (array.dtype.newbyteorder("=") == spec.dtype):
        if is_text:
            check_count(array.size, f"Input {spec.name!r} has", "strings")
            return _convert_each(spec, array.ravel().tolist(), list(array.shape))
        return array.astype(spec.dtype, copy=False)
    wanted = "str" if is_text else spec.dtype.name
    raise BadInput(
        f"Input {spec.name!r} must be {spec.datatype}, but the array is {array.dtype.name}. "
        f"Save it with .astype('{wanted}')."
    )


def to_json(tensor: Tensor) -> Any:
    """Something that orjson writes, given OPT_SERIALIZE_NUMPY. JSON has no NaN: it becomes text."""
    kind = tensor.dtype.kind
    if kind == "f" and not np.isfinite(tensor).all():
        values = tensor.astype(object)
        values[np.isnan(tensor)] = "NaN"
        values[np.isposinf(tensor)] = "Infinity"
        values[np.isneginf(tensor)] = "-Infinity"
        return values.tolist()
    if not tensor.size:
        check_count(math.prod(filter(None, tensor.shape)), "An output has", "empty rows")
    if kind == "O" or not tensor.ndim or not tensor.size:
        return tensor.tolist()
    return np.ascontiguousarray(tensor)
