"""Large messages, taken apart by protobuf's wire format, since its library would copy them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from duolane.models.bundle import LARGEST_CONFIG
from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.tensors import has_strings
from duolane.models.spec import ModelSpec, Tensors
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.inference.body_process import LARGEST_REST
from duolane.server.inference.body_reader import QUICK_BYTES
from duolane.server.protocols.oip.body import InferRequest, take_inputs
from duolane.server.protocols.oip.grpc import messages
from duolane.server.protocols.oip.grpc.schema import MESSAGES, values_of
from duolane.server.transport.buffers import Piece, in_slices

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10

MOST_FIELDS = 1 << 14
QUICK_FIELDS = 1 << 10


class Field(NamedTuple):
    number: int  # 0 for one that is neither bytes, a string nor a message
    value: memoryview
    whole: memoryview  # with its tag and length


def fields(message: Piece) -> Iterator[Field]:
    data, at = memoryview(message), 0
    while at < len(data):
        tag, start = _read_varint(data, at)
        kind = tag & 7
        if kind == _SIZED:
            size_bytes, start = _read_varint(data, start)
            end = start + size_bytes
        elif kind == _VARINT:
            end = _read_varint(data, start)[1]
        elif kind in _FIXED_BYTES:
            end = start + _FIXED_BYTES[kind]
        else:
            raise _invalid()
        if end > len(data):
            raise _invalid()
        yield Field(tag >> 3 if kind == _SIZED else 0, data[start:end], data[at:end])
        at = end


def text_in(start: bytes, number: int) -> str:
    """A string among the first fields of a message that may be cut short, if it is there."""
    with suppress(BadInput):
        for _, field in zip(range(8), fields(start), strict=False):
            if field.number == number:
                return str(field.value, errors="replace")
    return ""


def sized_field(number: int, value: Sequence[Piece]) -> list[Piece]:
    return [_varint(number << 3 | _SIZED) + _varint(sum(map(len, value))), *value]


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for place, digit in enumerate(data[at : at + _LONGEST_VARINT]):
        number |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return number, at + place + 1
    raise _invalid()


def _invalid() -> BadInput:
    return BadInput("The request is not a valid protobuf message for this method.")


def _number(message: str, field: str) -> int:
    return int(MESSAGES[message].DESCRIPTOR.fields_by_name[field].number)


ID = _number("InferRequest", "id")
_NAMES = {ID, _number("InferRequest", "model_name"), _number("InferRequest", "model_version")}
_RAW = _number("InferRequest", "raw_input_contents")
_PARAMETERS = _number("RepositoryRequest", "parameters")
_FILE = _number("RepositoryParameter", "bytes_param")
_KEY, _VALUE = 1, 2  # in a map's entry


@dataclass(frozen=True, slots=True)
class Inference:
    outline: Any  # the model's name and version, and the request's id
    raw: list[memoryview]
    rest: list[memoryview]

    def needs_parsing(self, spec: ModelSpec) -> bool:
        """Whether much of the message must be parsed value by value."""
        is_long = len(self.rest) > QUICK_FIELDS or sum(map(len, self.rest)) > 2 * QUICK_BYTES
        return is_long or has_strings(spec)

    def read(self, spec: ModelSpec, _: bytes, limits: BodyLimits) -> tuple[InferRequest, Tensors]:
        """As `messages.read`."""
        rest = messages.parse("InferRequest", b"".join(self.rest))
        whole = {name: getattr(rest, name) for name in rest.DESCRIPTOR.fields_by_name}
        request = messages.as_request(SimpleNamespace(**whole | {"raw_input_contents": self.raw}))
        return request, take_inputs(spec, request)


async def split_inference(data: bytes) -> Inference:
    found = await _fields(data)
    outline = _parse("InferOutline", [field for field in found if field.number in _NAMES])
    raw = [field.value for field in found if field.number == _RAW]
    return Inference(outline, raw, [field.whole for field in found if field.number != _RAW])


async def split_load(data: bytes) -> tuple[Any, dict[str, object]]:
    """Split a RepositoryRequest into the message without parameters, and the parameters."""
    found = await _fields(data)
    parameters: dict[str, object] = {}
    async for entry in in_slices(field for field in found if field.number == _PARAMETERS):
        parts = {field.number: field.value for field in await _fields(entry.value)}
        value = await _fields(parts.get(_VALUE, b""))
        if [field.number for field in value] == [_FILE] and 0 < len(
            parts.get(_KEY, b"")
        ) < QUICK_BYTES:
            parameters[str(parts[_KEY], errors="replace")] = value[0].value
        elif len(entry.value) > LARGEST_CONFIG:
            raise TooLarge(f"A parameter that is not a file is over {LARGEST_CONFIG >> 20} MiB.")
        else:
            parameters |= values_of(
                messages.parse("RepositoryRequest", bytes(entry.whole)).parameters
            )
    others = [field for field in found if field.number != _PARAMETERS]
    return _parse("RepositoryRequest", others), parameters


async def _fields(data: bytes | memoryview) -> list[Field]:
    found = []
    async for field in in_slices(fields(data)):
        found.append(field)
        if len(found) > MOST_FIELDS:
            raise BadInput(f"Beside its inputs, the request has over {MOST_FIELDS} fields.")
    return found


def _parse(kind: str, found: list[Field]) -> Any:
    if sum(len(field.whole) for field in found) > LARGEST_REST:
        raise BadInput(f"Beside its inputs, the request has over {LARGEST_REST >> 20} MiB.")
    return messages.parse(kind, b"".join(field.whole for field in found))
