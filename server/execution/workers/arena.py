"""Memory shared with one worker, through which a batch's tensors cross.

It is a `memfd`, so nothing is left behind after a crash and /dev/shm's size does not matter. It
is sparse: only pages that a batch has touched take memory.
"""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Sequence
from math import prod
from typing import Annotated

import msgspec
import numpy as np

from duolane.models.errors import TooLarge
from duolane.models.spec import DATATYPES, DTYPES, Shape, Tensor, Tensors

SIZE = 4 << 30
KEPT = 32 << 20
ALIGNMENT = 64
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_FALLOC_FLSIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2

# Strings are coded so many at a time, since one call holds the GIL until it returns.
_STRINGS_A_CALL = 4096
_PIECES = msgspec.msgpack.Decoder(list[msgspec.Raw])
_STRINGS = msgspec.msgpack.Decoder(list[str])

_libc = ctypes.CDLL(None, use_errno=True)


class Placed(msgspec.Struct, array_like=True, frozen=True):
    name: str
    datatype: str
    shape: Shape
    start: Annotated[int, msgspec.Meta(ge=0)]  # or a worker could point outside the arena
    end: int


class Arena:
    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _memfd_create()
            os.ftruncate(descriptor, SIZE)
            # A worker that could shrink it could crash the server.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, SIZE)

    def write(self, tensors: Tensors, after: Sequence[Placed] = ()) -> list[Placed]:
        placed = []
        end = after[-1].end if after else 0
        for name, tensor in tensors.items():
            datatype, shape = DATATYPES[tensor.dtype], tensor.shape
            if datatype == "BYTES":
                tensor = _pack_strings(tensor.ravel())
            start = -(-end // ALIGNMENT) * ALIGNMENT
            end = start + tensor.nbytes
            if end > SIZE:
                raise TooLarge(f"A run's inputs and outputs must fit in {SIZE >> 30} GiB.")
            np.ndarray(tensor.shape, tensor.dtype, self._memory, start)[...] = tensor
            placed.append(Placed(name, datatype, shape, start, end))
        return placed

    def view(self, placed: Sequence[Placed]) -> dict[str, Tensor]:
        """The tensors without a copy, valid until the next `write`."""
        tensors = {}
        for tensor in placed:
            tensors[tensor.name] = self._view(tensor)
        return tensors

    def take(self, placed: Sequence[Placed]) -> dict[str, Tensor]:
        """Copy a run's outputs out, and hand back the memory if the run was unusually large."""
        tensors = {}
        for tensor in placed:
            tensors[tensor.name] = self._view(tensor).copy()
        if placed and placed[-1].end > KEPT:
            self.release()
        return tensors

    def release(self) -> None:
        """Free the pages beyond KEPT. Uses libc, since `mmap.madvise` would hold the GIL."""
        mode = _FALLOC_FLSIZE | _FALLOC_FL_PUNCH_HOLE
        _libc.fallocate(self.descriptor, mode, ctypes.c_int64(KEPT), ctypes.c_int64(SIZE - KEPT))

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)

    def _view(self, tensor: Placed) -> Tensor:
        if tensor.datatype == "BYTES":
            packed = np.frombuffer(self._memory, np.uint8, tensor.end - tensor.start, tensor.start)
            return _unpack_strings(packed.data, prod(tensor.shape)).reshape(tensor.shape)
        return np.ndarray(tensor.shape, DTYPES[tensor.datatype], self._memory, tensor.start)


def _pack_strings(texts: Tensor) -> Tensor:
    pieces = [
        msgspec.Raw(msgspec.msgpack.encode(texts[start : start + _STRINGS_A_CALL].tolist()))
        for start in range(0, len(texts), _STRINGS_A_CALL)
    ]
    return np.frombuffer(msgspec.msgpack.encode(pieces), np.uint8)


def _unpack_strings(packed: memoryview, count: int) -> Tensor:
    texts = np.empty(count, object)
    for number, piece in enumerate(_PIECES.decode(packed)):
        start = number * _STRINGS_A_CALL
        texts[start : start + _STRINGS_A_CALL] = _STRINGS.decode(piece)
    return texts


def _memfd_create() -> int:
    """Through libc, since Android's Python has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"duolane", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor
