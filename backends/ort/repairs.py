"""Applies rewrites.py where a byte search shows a need, so that other models are not parsed."""

import re
from io import BytesIO
from pathlib import Path

# The operators' names, each after the tag and the length with which a node stores it.
_MARK = re.compile(rb"\x22(?:\x09ReduceMax|\x09ReduceMin|\x0dGlobalMaxPool|\x03LRN)")
_LONGEST_MARK = 15
_CHUNK_BYTES = 256 << 10  # searching holds the GIL, and a worker serves while it loads


def repaired(model: Path | bytes) -> bytes | None:
    """The model as ONNX Runtime should get it on a CPU, or None if it is fine as it is."""
    try:
        if not _has_mark(model):
            return None
        data = model if isinstance(model, bytes) else model.read_bytes()
    except OSError:  # ONNX Runtime will say what is wrong with the file
        return None
    from duolane.backends.ort.rewrites import rewritten

    return rewritten(data)


def _has_mark(model: Path | bytes) -> bool:
    with BytesIO(model) if isinstance(model, bytes) else model.open("rb") as file:
        tail = b""
        while chunk := file.read(_CHUNK_BYTES):
            if _MARK.search(tail + chunk):
                return True
            tail = chunk[-_LONGEST_MARK:]
    return False
