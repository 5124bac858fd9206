"""A streaming reader for the JSON of Triton's load call, which writes its files to disk.

The body may hold a whole model in base64, and a JSON parser would hold the GIL for all of it.
"""

import binascii
import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct

from duolane.models.archive import MOST_FILES
from duolane.models.bundle import LARGEST_CONFIG
from duolane.models.errors import BadInput, TooLarge
from duolane.models.json_text import ENCODING_BYTES, text_decoder
from duolane.models.registry.store.staging import StagedFile

FILE = "file:"

STEP_BYTES = 64 << 10

_INSIDE = re.compile(r'(?:[^"\\]++|\\[^u]|\\u.{4})*+', re.DOTALL)  # of a string, in whole escapes


class RepositoryRequest(Struct):
    """The body of a call to Triton's repository extension."""

    ready: Annotated[
        bool, Meta(description="For the index: lists only the versions that are ready.")
    ] = False
    parameters: Annotated[
        dict[str, Any] | None,
        Meta(
            description="For a load: `config`, a string of Triton's config in JSON, and files in "
            "base64 under keys such as `file:1/model.onnx`."
        ),
    ] = None


class LoadBody:
    """Decodes the value of each `file:` key into a staged file, and keeps the rest for a parser."""

    def __init__(self, stage: Callable[[], StagedFile]) -> None:
        self.files: list[StagedFile] = []
        self._stage = stage
        self._start = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unread = ""
        self._kept = bytearray()
        self._string_at: int | None = None  # where in `_kept` the open string starts
        self._key = ""  # the last string, if it names a file
        self._since_key = ""
        self._file: StagedFile | None = None  # that the open string is
        self._digits = ""  # of base64, too few to decode
        self._is_padded = False

    def write(self, piece: bytes) -> None:
        for start in range(0, len(piece), STEP_BYTES):
            self._read(piece[start : start + STEP_BYTES])

    def finish(self) -> bytes:
        """The JSON, in UTF-8. Each file's text is replaced by its place in `files`."""
        self._read(b"", is_last=True)
        return bytes(self._kept + self._unread.encode())

    def _read(self, data: bytes, is_last: bool = False) -> None:
        if not self._decoder:
            self._start = data = self._start + data
            if len(data) < ENCODING_BYTES and not is_last:
                return
            self._decoder = text_decoder(data)
        try:
            text = self._unread + self._decoder.decode(data, is_last)
        except UnicodeError as error:
            raise BadInput("The body is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
        at = 0
        while at < len(text):
            read = self._read_outside if self._string_at is None else self._read_inside
            if (end := read(text, at)) == at:
                break  # within an escape
            at = end
        self._unread = text[at:]
        if len(self._kept) > LARGEST_CONFIG:
            raise TooLarge(f"Beside its files, the body has over {LARGEST_CONFIG >> 20} MiB.")

    def _read_outside(self, text: str, at: int) -> int:
        quote = text.find('"', at)
        between = text[at:] if quote < 0 else text[at:quote]
        self._kept += between.encode()
        self._since_key = (self._since_key + between).strip()[:2]
        if quote < 0:
            return len(text)
        self._string_at = len(self._kept)
        self._kept += b'"'
        if self._key and self._since_key == ":":
            if len(self.files) == MOST_FILES:
                raise TooLarge(f"The upload has more than {MOST_FILES} files. Send fewer.")
            self._kept += b"%d" % len(self.files)
            self._file, self._is_padded = self._stage(), False
            self.files.append(self._file)
        return quote + 1

    def _read_inside(self, text: str, at: int) -> int:
        end = match.end() if (match := _INSIDE.match(text, at)) else at
        is_closed = text.startswith('"', end)
        if self._file:
            self._decode(self._file, text[at:end], is_closed)
        else:
            self._kept += text[at:end].encode()
        if not is_closed:
            return end
        self._kept += b'"'
        self._key, self._since_key, start = "", "", self._string_at or 0
        if self._kept.startswith((b"f", b"\\"), start + 1):  # only such a string can name a file
            with suppress(ValueError):  # the parser will say what is wrong with it
                key = json.loads(self._kept[start:].decode())
                self._key = key if key.startswith(FILE) else ""
        self._string_at = self._file = None
        return end + 1

    def _decode(self, file: StagedFile, text: str, is_last: bool) -> None:
        try:
            digits = self._digits + (json.loads(f'"{text}"') if "\\" in text else text)
            whole = len(digits) if is_last else len(digits) // 4 * 4
            if digits and self._is_padded:
                raise ValueError("Excess data after padding")
            data = binascii.a2b_base64(digits[:whole], strict_mode=True)
        except ValueError as error:
            problem = f"The parameter {self._key!r:.200} cannot be read as base64: {error}."
            raise BadInput(problem) from error
        self._digits = digits[whole:]
        self._is_padded |= digits[:whole].endswith("=")
        file.write(data)
        if is_last:
            file.close()
