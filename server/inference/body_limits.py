"""Limits on the size of a parsed body."""

from dataclasses import dataclass
from math import prod

import numpy as np

from duolane.models.errors import BadInput, TooLarge
from duolane.models.json_text import decode_text
from duolane.models.processing.media import Media
from duolane.models.processing.tensors import check_count
from duolane.models.spec import Tensors
from duolane.server.inference.prompt import Prompt

_AS_LISTS = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))


@dataclass(frozen=True, slots=True)
class BodyLimits:
    body_bytes: int
    tensor_bytes: int
    json_depth: int
    json_values: int

    def check_json(self, text: bytes) -> None:
        """Check JSON before parsing, when each value grows to up to 25 times its text."""
        opened = text.count(b"[") + text.count(b"{")
        if len(text) > self.json_values and opened + text.count(b",") > self.json_values:
            raise TooLarge(
                f"The JSON has over {self.json_values} values (--max-json-values). Send the "
                "tensors in binary, or as a .npy file."
            )
        if opened > self.json_depth and is_deeper(text, self.json_depth):
            raise BadInput(
                f"The JSON is nested too deeply: over {self.json_depth} levels (--max-json-depth)."
            )

    def check_inputs(self, inputs: Tensors | Media | Prompt | bytes) -> None:
        if not isinstance(inputs, dict):
            count = len(inputs.items) if isinstance(inputs, Media) else 1
            return check_count(count, "The request has", "items")
        size_bytes = 0
        for name, tensor in inputs.items():
            size_bytes += tensor.nbytes
            if not tensor.size:  # it takes no room, yet has rows to schedule and to write out
                check_count(prod(filter(None, tensor.shape)), f"Input {name!r} has", "empty rows")
            elif tensor.dtype.hasobject:
                check_count(tensor.size, f"Input {name!r} has", "strings")
        if size_bytes > self.tensor_bytes:
            raise TooLarge(
                f"The tensors are over {self.tensor_bytes >> 20} MiB (--max-tensor-mib). Send "
                "fewer rows at a time."
            )
        return None


def is_deeper(text: bytes, depth: int) -> bool:
    """Whether JSON nests further than this. Exact if it is valid."""
    text = decode_text(text, "The body").encode()
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = text.translate(_AS_LISTS, _NOT_MARKS).replace(b'""', b"")
    if b'"' in brackets:  # a string has brackets in it
        marks = np.frombuffer(brackets, np.uint8)
        is_quote = marks == ord('"')
        brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)].tobytes()
    for left in range(depth, 0, -1):
        if b"[]" not in brackets:
            return brackets.count(b"[") > left
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return b"[" in brackets
