"""An OpenCL context for one device, which compiles programs and allocates buffers."""

import hashlib
import mmap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

import numpy as np
import pyopencl as cl

from duolane.backends.opencl.cache import write_atomically
from duolane.backends.opencl.plan import HUGE_PAGE
from duolane.backends.opencl.pocl3.linking import own_linker
from duolane.backends.opencl.pocl3.version import POCL, is_bundled
from duolane.models.errors import DeviceFull, DeviceLost, UnsupportedModel
from duolane.models.spec import Tensor

_OPTIONS = ["-cl-mad-enable", "-w"]
_NEEDS_3 = "// Needs OpenCL C 3.0."  # a line of the source; drivers otherwise take it as 1.2
_CAN_ROUND = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# Drivers say "out of resources" both when memory is short and after a fault that ends the context.
_MAY_BE_FULL = (*_NO_MEMORY, cl.status_code.OUT_OF_RESOURCES)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a driver's error into UnsupportedModel, so that the server can use another backend."""
    try:
        yield
    except (cl.Error, MemoryError, OSError) as error:
        raise UnsupportedModel(f"The OpenCL device could not {action}: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:600]


class Driver:
    def __init__(self, device: cl.Device, cache_dir: Path, as_gpu: bool = False) -> None:
        """With `as_gpu`, even a CPU is taken to have memory of its own."""
        self.device = device
        self.is_host = bool(device.type & cl.device_type.CPU) and not as_gpu
        with self.watched(has_context=False):
            self.context = cl.Context([device])
        self.identity = " ".join(
            (device.platform.version, device.name, device.version, device.driver_version)
        )
        # After a branch's last barrier, PoCL can give all items the way that the first takes at an
        # `if`. In a merged launch, attention then stores beyond its output.
        self.can_merge = device.platform.name != POCL
        self._cache_dir = cache_dir
        # Unless asked, a GPU divides only to within 2.5 ulp, so that Floor(6 / 3) may be 1.
        can_round = as_gpu and device.single_fp_config & _CAN_ROUND
        self._rounding = ["-cl-fp32-correctly-rounded-divide-sqrt"] if can_round else []

    @contextmanager
    def watched(self, has_context: bool = True) -> Iterator[None]:
        """Turn a GPU's errors into DeviceLost or DeviceFull, where they mean that."""
        try:
            yield
        except cl.Error as error:
            if self.is_host:
                raise
            name, detail = self.device.name.strip(), _brief(error)
            if has_context and self._is_lost():
                raise DeviceLost(f"The OpenCL device {name} has failed: {detail}") from error
            if error.code in _MAY_BE_FULL:
                raise DeviceFull(f"The OpenCL device {name} is out of memory: {detail}") from error
            raise

    def _is_lost(self) -> bool:
        """OpenCL has no error for a lost device, so this asks whether it still does anything."""
        try:
            queue = cl.CommandQueue(self.context)
            cl.enqueue_copy(queue, np.empty(4, np.uint8), self.resident(queue, 4))
        except cl.Error as error:
            return error.code not in _NO_MEMORY
        return False

    def compile(self, source: str) -> bytes:
        """The program's binary, from the cache if this device and driver built it before."""
        options = [*_OPTIONS, *self._rounding]
        key = hashlib.sha256(f"{self.identity} {options} {source}".encode()).hexdigest()
        path = self._cache_dir / key
        with suppress(FileNotFoundError):
            stored = path.read_bytes()
            digest, binary = stored[:32], stored[32:]
            if digest == hashlib.sha256(binary).digest():
                return binary
        language = ["-cl-std=CL3.0"] if _NEEDS_3 in source else []
        linker = own_linker(self._cache_dir) if is_bundled(self.device) else nullcontext()
        with explained("build the model's kernels"), self.watched(), linker:
            program = self._build(cl.Program(self.context, source), *self._rounding, *language)
            binary = bytes(program.binaries[0])
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
        return binary

    def program(self, binary: bytes) -> cl.Program:
        return self._build(cl.Program(self.context, [self.device], [binary]))

    def group_limits(self, source: str) -> dict[str, int]:
        """The largest work-group of each kernel. One that needs many registers allows few items."""
        binary, asked = self.compile(source), cl.kernel_work_group_info.WORK_GROUP_SIZE
        with explained("build the model's kernels"), self.watched():
            return {
                kernel.function_name: cast(int, kernel.get_work_group_info(asked, self.device))
                for kernel in self.program(binary).all_kernels()
            }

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

    def resident(self, queue: cl.CommandQueue, size: int) -> cl.Buffer:
        """A zeroed buffer. A GPU finds memory at first use, so now a full one fails the load."""
        buffer = self.allocate(size)
        if not self.is_host:
            cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.uint8), 0, size).wait()
        return buffer

    def pinned(self, queue: cl.CommandQueue, size: int) -> Tensor:
        """Bytes on the host that are never paged out: those of a buffer that stays mapped."""
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        access = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
        memory, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, (size,), np.dtype(np.uint8))
        return np.asarray(memory)

    def borrow(self, memory: memoryview) -> cl.Buffer:
        """A buffer through which a CPU reads `memory` where it lies."""
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=memory)

    @staticmethod
    def _build(program: cl.Program, *options: str) -> cl.Program:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build([*_OPTIONS, *options])
        return program
