"""HTTP/2's frames (RFC 9113), as far as a gRPC server needs them."""

import struct
from collections.abc import Iterable, Mapping
from enum import IntEnum

from hpack.hpack import encode_integer

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Kinds of frame
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE = range(6)
PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(6, 10)
# Flags
END_STREAM = ACK = 0x1
END_HEADERS, PADDED, HAS_PRIORITY = 0x4, 0x8, 0x20
# Settings
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = range(1, 5)
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6

HEAD = struct.Struct("!IBI")  # the length and the kind in one word, the flags, and the stream
HEAD_BYTES = HEAD.size
SETTING = struct.Struct("!HI")
FRAME_BYTES = 16384  # the largest that either side must take, and that we send or take
FIRST_WINDOW_BYTES = 65535
LARGEST = 2**31 - 1  # of windows and of streams' numbers
NO_HEADER_TABLE = b"\x20"  # in a header block, says that its sender keeps none


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The client has broken the protocol, which ends its connection."""

    def __init__(self, problem: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        super().__init__(problem)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def settings(values: Mapping[int, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(SETTING.pack(*pair) for pair in values.items()))


def window_update(stream: int, more_bytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, more_bytes.to_bytes(4))


def reset(stream: int, code: Code) -> bytes:
    return frame(RST_STREAM, 0, stream, code.to_bytes(4))


def goaway(last_stream: int, code: Code = Code.NO_ERROR, reason: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream.to_bytes(4) + code.to_bytes(4) + reason.encode())


def header_block(headers: Iterable[tuple[str, str]]) -> bytes:
    """Encode headers as HPACK literals, which are stateless, so a block can be reused."""
    return b"".join(b"\0" + _string(name) + _string(value) for name, value in headers)


def unpadded(flags: int, payload: memoryview) -> memoryview:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise Violation("A frame has more padding than room.")
    return payload[1 : len(payload) - payload[0]]


def sized(payload: memoryview, size_bytes: int) -> memoryview:
    if len(payload) != size_bytes:
        raise Violation(f"A frame must have {size_bytes} bytes.", Code.FRAME_SIZE_ERROR)
    return payload


def _string(text: str) -> bytes:
    data = text.encode()
    return bytes(encode_integer(len(data), 7)) + data
