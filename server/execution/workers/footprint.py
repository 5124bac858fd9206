"""What a worker uses: its memory, with a cap on a run's, and its waits for a processor."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

_PAGE_BYTES = resource.getpagesize()


class Footprint:
    def __init__(self, run_memory_mib: int) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._given = resource.getrlimit(resource.RLIMIT_DATA)
        self._private_bytes = self._read()[0]
        self.run_memory_mib: int | None = run_memory_mib

    def grown_bytes(self) -> int:
        """Since the last call. The arena and mapped files do not count."""
        before, self._private_bytes = self._private_bytes, self._read()[0]
        return self._private_bytes - before

    def cap(self, loading_bytes: int = 0) -> None:
        """Past it an allocation fails, which costs one request and not the whole machine."""
        soft, hard = self._given
        if self.run_memory_mib:
            wanted = self._read()[1] + loading_bytes + (self.run_memory_mib << 20)
            soft = wanted if soft == resource.RLIM_INFINITY else min(soft, wanted)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def uncap(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._given)

    def _read(self) -> tuple[int, int]:
        """Bytes in use, and bytes reserved."""
        _, resident, shared, _, _, data, _ = map(int, os.pread(self._statm, 200, 0).split())
        return (resident - shared) * _PAGE_BYTES, data * _PAGE_BYTES


def return_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heap until it is told."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def total_delay_ns() -> int:
    """How long its threads have waited for a processor, or 0 if the kernel does not count it."""
    delay_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            delay_ns += int((thread / "schedstat").read_bytes().split()[1])
    return delay_ns
