"""An ONNX file's inputs, outputs and metadata, found without loading it.

This steps over the file's fields in plain Python, so the server's own process may do it: no native
parser sees the file, and the weights are never read.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from duolane.models.errors import TooLarge
from duolane.models.spec import VARIABLE, TensorSpec

MOST_FIELDS = 200_000  # a node is one
_LONGEST_NAME = 4096
_LONGEST_VALUE = 1 << 18
_MOST_METADATA = 64

# The numbers of the fields in onnx.proto.
_GRAPH, _METADATA = 7, 14
_KEY, _VALUE = 1, 2
_INITIALIZER, _INPUT, _OUTPUT = 5, 11, 12
_INITIALIZER_NAME = 8
_NAME, _TYPE = 1, 2
_TENSOR_TYPE = 1
_ELEMENT_TYPE, _SHAPE = 1, 2
_DIM = _DIM_VALUE = 1
_DATATYPES = {1: "FP32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64"}
_DATATYPES |= {9: "BOOL", 10: "FP16", 11: "FP64", 12: "UINT32", 13: "UINT64"}

_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


@dataclass(frozen=True, slots=True)
class OnnxSignature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def output(self, name: str) -> TensorSpec | None:
        return next((tensor for tensor in self.outputs if tensor.name == name), None)


def read_signature(path: Path) -> OnnxSignature | None:
    """None if the file is not ONNX. The builder then reports what it is."""
    found: dict[int, list[TensorSpec]] = {_INPUT: [], _OUTPUT: []}
    weights = set()  # which an exporter may list among the inputs
    try:
        with path.open("rb") as file:
            reader = _FieldReader(file)
            whole = range(path.stat().st_size)
            metadata = {
                reader.text(entry, _KEY): reader.text(entry, _VALUE, _LONGEST_VALUE)
                for entry in reader.messages(whole, _METADATA)[:_MOST_METADATA]
            }
            for graph in reader.messages(whole, _GRAPH):
                for number, value in reader.fields(graph):
                    if number in found and isinstance(value, range):
                        found[number].append(reader.tensor(value))
                    elif number == _INITIALIZER and isinstance(value, range):
                        weights.add(reader.text(value, _INITIALIZER_NAME))
    except _Malformed:
        return None
    inputs = tuple(tensor for tensor in found[_INPUT] if tensor.name not in weights)
    return OnnxSignature(inputs, tuple(found[_OUTPUT]), metadata) if found[_OUTPUT] else None


class _Malformed(Exception):
    pass


class _FieldReader:
    """Reads protobuf fields. A message or a string is given as its range of bytes in the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._fields = 0

    def tensor(self, value: range) -> TensorSpec:
        name = self.text(value, _NAME)
        for kind in self.messages(value, _TYPE):
            for tensor in self.messages(kind, _TENSOR_TYPE):
                datatype = _DATATYPES.get(self._number(tensor, _ELEMENT_TYPE), "BYTES")
                shapes = [self._shape(shape) for shape in self.messages(tensor, _SHAPE)]
                return TensorSpec(name, datatype, shapes[0] if shapes else None)
        return TensorSpec(name, "BYTES", None)

    def text(self, message: range, wanted: int, longest: int = _LONGEST_NAME) -> str:
        for text in self.messages(message, wanted):
            self._file.seek(text.start)
            return self._file.read(len(text[:longest])).decode(errors="replace")
        return ""

    def messages(self, message: range, wanted: int) -> list[range]:
        return [
            v for number, v in self.fields(message) if number == wanted and isinstance(v, range)
        ]

    def fields(self, message: range) -> Iterator[tuple[int, int | range]]:
        place = message.start
        while place < message.stop:
            self._fields += 1
            if self._fields > MOST_FIELDS:
                raise TooLarge(f"The model has over {MOST_FIELDS} parts. Send its ONNX file alone.")
            self._file.seek(place)
            number, wire_type = divmod(self._varint(), 8)
            if not number or wire_type not in (_VARINT, _BYTES, *_FIXED_SIZES):
                raise _Malformed
            value = _FIXED_SIZES.get(wire_type) or self._varint()
            start = self._file.tell()
            place = start if wire_type == _VARINT else start + value
            if place > message.stop:
                raise _Malformed
            yield number, value if wire_type == _VARINT else range(start, place)

    def _shape(self, shape: range) -> tuple[int, ...]:
        sizes = (self._number(dim, _DIM_VALUE) for dim in self.messages(shape, _DIM))
        return tuple(size if 0 < size < 1 << 63 else VARIABLE for size in sizes)

    def _number(self, message: range, wanted: int) -> int:
        return next((v for n, v in self.fields(message) if n == wanted and isinstance(v, int)), 0)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise _Malformed
