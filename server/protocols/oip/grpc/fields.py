"""Protobuf's wire format, for the large values that its library would copy in one step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from duolane.models.errors import BadInput
from duolane.server.transport.buffers import Piece

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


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
    """Its value, and where it ends."""
    number = 0
    for place, digit in enumerate(data[at : at + _LONGEST_VARINT]):
        number |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return number, at + place + 1
    raise _invalid()


def _invalid() -> BadInput:
    return BadInput("The request is not a valid protobuf message for this method.")
