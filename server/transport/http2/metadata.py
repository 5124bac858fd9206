"""A call's headers and trailers."""

import logging
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

import hpack

from duolane.models.errors import BadInput, DuolaneError
from duolane.server.transport.http2.frames import NO_HEADER_TABLE, Code, Violation, header_block
from duolane.server.transport.status import GrpcStatus, grpc_status

LONGEST_ERROR = 2000  # bytes: it travels escaped in a trailer, and clients drop those over 8 KiB
ENTRY_BYTES = 32  # what HTTP/2 counts for a header, beside its name and value

RESPONSE = NO_HEADER_TABLE + header_block(
    [
        (":status", "200"),
        ("content-type", "application/grpc"),
        ("grpc-accept-encoding", "identity,deflate,gzip"),
    ]
)
SUCCESS = header_block([("grpc-status", "0")])

_TIMEOUT = re.compile(rb"(\d{1,9})([HMSmun])")
_UNIT_NS = {b"H": 3600 * 10**9, b"M": 60 * 10**9, b"S": 10**9, b"m": 10**6, b"u": 1000, b"n": 1}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")

logging.getLogger("hpack").setLevel(logging.WARNING)  # below this, it would log API keys


class HeaderReader:
    """Decodes one connection's HPACK header blocks."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._decoder = hpack.Decoder(most_bytes)
        self._table = self._decoder.header_table.dynamic_entries
        # Most clients send the same block with every call, and decoding is slow.
        self._usual_block: bytes | None = None
        self._usual: tuple[Mapping[bytes, bytes], int] = {}, 0

    def read(self, block: bytes) -> tuple[Mapping[bytes, bytes], int]:
        """The headers, and their size."""
        if block == self._usual_block:
            return self._usual
        before = list(self._table)
        try:
            pairs = list(self._decoder.decode(block, raw=True))
        except hpack.OversizedHeaderListError as error:
            raise self.too_large() from error
        except hpack.HPACKError as error:
            raise Violation("The headers cannot be decoded.", Code.COMPRESSION_ERROR) from error
        size_bytes = sum(len(name) + len(value) + ENTRY_BYTES for name, value in pairs)
        self._usual = dict(pairs), size_bytes
        self._usual_block = block if list(self._table) == before else None
        return self._usual

    def too_large(self) -> Violation:
        return Violation("The metadata is too large (--max-header-kib).", Code.ENHANCE_YOUR_CALM)


def timeout_ns(text: bytes) -> int:
    if not (match := _TIMEOUT.fullmatch(text)):
        raise BadInput(f"grpc-timeout must be a number and a unit, as in 50m, not {text!r:.40}.")
    return int(match[1]) * _UNIT_NS[match[2]]


def refusal(error: DuolaneError) -> bytes:
    details = [(key.replace("_", "-"), str(value)) for key, value in error.details.items()]
    return failure(grpc_status(error), str(error), [("code", error.code), *details])


def failure(status: GrpcStatus, message: str, more: Iterable[tuple[str, str]] = ()) -> bytes:
    short = message.encode(errors="replace")[:LONGEST_ERROR].decode(errors="ignore")
    escaped = quote(short.strip(), _UNESCAPED)
    return header_block([("grpc-status", str(status.value)), ("grpc-message", escaped), *more])
