"""Multipart bodies, streamed part by part to wherever each should go."""

import logging
from collections.abc import Callable

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from duolane.models.errors import BadInput
from duolane.server.transport.buffers import STEP_BYTES, Collector

MOST_PARTS = 1024

Write = Callable[[bytes], object]

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the caller is told instead


def boundary_of(content_type: bytes) -> bytes | None:
    kind, options = parse_options_header(content_type)
    return options.get(b"boundary") if kind.lower() == b"multipart/form-data" else None


class MultipartReader:
    def __init__(self, boundary: bytes, open_part: Callable[[str], Write]) -> None:
        """`open_part` is given each field's name, and returns where its bytes go."""
        self._open_part = open_part
        self._boundary = boundary
        self._parser: MultipartParser | None = None
        self._header = bytearray()
        self._name = ""
        self.filename = ""  # of the part that `open_part` is called for
        self._parts = 0
        self._is_complete = False

    def write(self, piece: bytes) -> None:
        try:
            self._parser = self._parser or self._make_parser()
            self._parser.write(piece)
        except FormParserError as error:
            raise BadInput(f"The multipart body is malformed: {error}.") from error

    def finish(self) -> None:
        # Both refer back to this reader, and would keep the parts until a garbage collection.
        self._parser = None
        del self._open_part
        if not self._is_complete:
            raise BadInput("The multipart body is cut short: its closing boundary is missing.")

    def _make_parser(self) -> MultipartParser:
        return MultipartParser(
            self._boundary,
            {
                "on_header_field": self._on_header_piece,
                "on_header_value": self._on_header_piece,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header_piece(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(bytes(self._header))
            self._name = options.get(b"name", b"").decode(errors="replace")
            self.filename = options.get(b"filename", b"").decode(errors="replace")
        self._header.clear()

    def _on_headers_finished(self) -> None:
        self._parts += 1
        if self._parts > MOST_PARTS:
            raise BadInput(f"The multipart body has more than {MOST_PARTS} parts.")
        self._write_part, self._name = self._open_part(self._name), ""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._write_part(data[start:end])

    def _on_end(self) -> None:
        self._is_complete = True


def split_parts(boundary: bytes, body: bytes) -> list[tuple[str, bytes]]:
    parts: list[tuple[str, Collector]] = []

    def open_part(name: str) -> Write:
        parts.append((name, Collector(len(body))))
        return parts[-1][1].write

    reader = MultipartReader(boundary, open_part)
    for start in range(0, len(body), STEP_BYTES):  # no search or copy may hold the GIL for long
        reader.write(body[start : start + STEP_BYTES])
    reader.finish()
    return [(name, data.take()) for name, data in parts]
