"""An OpenCL context for one device, which compiles programs and allocates buffers."""

import hashlib
import mmap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pyopencl as cl

from duolane.backends.opencl.cache import write_atomically
from duolane.backends.opencl.plan import HUGE_PAGE
from duolane.backends.opencl.pocl3.linking import own_linker
from duolane.backends.opencl.pocl3.version import is_bundled
from duolane.models.errors import UnsupportedModel

_OPTIONS = ["-cl-mad-enable", "-w"]
_NEEDS_3 = "// Needs OpenCL C 3.0."  # a line of the source; drivers otherwise take it as 1.2


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a driver's error into UnsupportedModel, so that the server can use another backend."""
    try:
        yield
    except (cl.Error, MemoryError, OSError) as error:
        detail = " ".join(str(error).split())[:600]
        raise UnsupportedModel(f"The OpenCL device could not {action}: {detail}") from error


class Driver:
    def __init__(self, device: cl.Device, cache_dir: Path) -> None:
        self.device = device
        self.context = cl.Context([device])
        self.identity = " ".join(
            (device.platform.version, device.name, device.version, device.driver_version)
        )
        self.is_host = bool(device.type & cl.device_type.CPU)
        self._cache_dir = cache_dir

    def compile(self, source: str) -> bytes:
        """The program's binary, from the cache if this device and driver built it before."""
        key = hashlib.sha256(f"{self.identity} {_OPTIONS} {source}".encode()).hexdigest()
        path = self._cache_dir / key
        with suppress(FileNotFoundError):
            stored = path.read_bytes()
            digest, binary = stored[:32], stored[32:]
            if digest == hashlib.sha256(binary).digest():
                return binary
        language = ["-cl-std=CL3.0"] if _NEEDS_3 in source else []
        linker = own_linker(self._cache_dir) if is_bundled(self.device) else nullcontext()
        with explained("build the model's kernels"), linker:
            binary = bytes(self._build(cl.Program(self.context, source), *language).binaries[0])
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
        return binary

    def program(self, binary: bytes) -> cl.Program:
        return self._build(cl.Program(self.context, [self.device], [binary]))

    def allocate(self, size: int) -> cl.Buffer:
        """A device buffer. On a CPU, its memory is zeroed."""
        if not self.is_host:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        # A processor streams weights faster from huge pages, which drivers do not ask for.
        huge = size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
        length = size + (-size % HUGE_PAGE if huge else 0)
        memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if huge:
            with suppress(OSError):  # a kernel without them
                memory.madvise(mmap.MADV_HUGEPAGE)
        return cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def borrow(self, memory: memoryview) -> cl.Buffer:
        """A buffer through which a CPU reads `memory` where it lies."""
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=memory)

    @staticmethod
    def _build(program: cl.Program, *options: str) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build([*_OPTIONS, *options])
        return program
