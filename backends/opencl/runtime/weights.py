"""A plan's weights on disk, and mapped from there, so that all who use a file share its memory.

weights.bin   exactly as the device reads them
shared.bin    a hard link to the weights.bin of another plan of the model. It comes first in memory,
              and this plan's own file then has only what that one lacks
"""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from duolane.backends.opencl.plan import HUGE_PAGE

OWN, SHARED = "weights.bin", "shared.bin"
_MAP_FIXED = 0x10  # the mmap module can neither place a mapping nor join two

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_mmap.restype = ctypes.c_void_p


def in_huge_pages(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """The same bytes, a huge page at a time. Written so, a file is cached in huge pages."""
    page = bytearray()
    for piece in pieces:
        while piece:
            room = HUGE_PAGE - len(page)
            page += piece[:room]
            piece = piece[room:]
            if len(page) == HUGE_PAGE:
                yield bytes(page)
                page.clear()
    yield bytes(page)


def map_files(files: Sequence[tuple[Path, int]], size: int) -> memoryview:
    """`size` read-only bytes, with each file at its offset and zeros elsewhere."""
    reserved = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(reserved, np.uint8).ctypes.data
    start = -address % HUGE_PAGE
    for path, offset in files:
        with path.open("rb") as file:
            length = min(os.fstat(file.fileno()).st_size, size - offset)
            place, flags = address + start + offset, mmap.MAP_SHARED | _MAP_FIXED
            if length and _mmap(place, length, mmap.PROT_READ, flags, file.fileno(), 0) != place:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
    with suppress(OSError, AttributeError):  # a system without huge pages
        reserved.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(reserved)[start : start + size]
