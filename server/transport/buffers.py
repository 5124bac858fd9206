"""Large bodies and answers: never copied whole, and worked on a slice at a time.

A thread would not do for work that holds the GIL: the event loop would wait for it after every
system call.
"""

import asyncio
import ctypes
import io
import mmap
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import lru_cache
from time import monotonic_ns
from typing import TypeAlias, TypeVar

Piece: TypeAlias = bytes | memoryview

HUGE_PAGE_BYTES = 2 << 20
MOST_RESERVED_BYTES = 1 << 30

_uninitialized_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_MADV_HUGEPAGE = 14

Step = TypeVar("Step")

SLICE_NS = 500_000
STEP_BYTES = 256 << 10  # copying this much to fresh memory takes about a slice


class Collector:
    """Gathers pieces into one `bytes`.

    Joining them at the end would stop the event loop for a millisecond with each MiB, and freeing
    the result for a tenth of that. So they are written in place, and on huge pages, which are
    freed ten times as fast. Room takes no memory until it is written.
    """

    def __init__(self, most_bytes: int) -> None:
        self._room_bytes = min(most_bytes, MOST_RESERVED_BYTES)
        self._file = io.BytesIO()
        self.size_bytes = 0

    def write(self, piece: Piece | bytearray) -> None:
        # Not before this much has come, or one byte would be enough to take a huge page.
        if self.size_bytes <= HUGE_PAGE_BYTES < self.size_bytes + len(piece) <= self._room_bytes:
            start, self._file = self._file.getvalue(), io.BytesIO(_reserve(self._room_bytes))
            self._file.write(start)
        self.size_bytes += self._file.write(piece)

    def take(self) -> bytes:
        with self._file as file:
            file.truncate()
            return file.getvalue()


def cut(pieces: Iterable[Piece], most_bytes: int) -> Iterator[memoryview]:
    for piece in pieces:
        view = memoryview(piece)
        for start in range(0, len(piece), most_bytes):
            yield view[start : start + most_bytes]


def _reserve(size_bytes: int) -> bytes:
    room: bytes = _uninitialized_bytes(None, size_bytes)
    into_page = id(room) % mmap.PAGESIZE
    _madvise(id(room) - into_page, into_page + room.__sizeof__(), _MADV_HUGEPAGE)
    return room


async def in_slices(steps: Iterable[Step]) -> AsyncIterator[Step]:
    """Iterate over short steps, yielding to the event loop every SLICE_NS."""
    ends_ns = monotonic_ns() + SLICE_NS
    for step in steps:
        yield step
        if monotonic_ns() > ends_ns:
            await next_turn()
            ends_ns = monotonic_ns() + SLICE_NS


async def next_turn() -> None:
    """Yield to the event loop. Only one waiter resumes in each turn."""
    async with _line(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _line(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
