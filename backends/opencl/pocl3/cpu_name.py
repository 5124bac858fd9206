"""Gives PoCL 3 a name for the host's processor, when its compiler does not recognise it.

That compiler calls a processor of a newer family, such as Zen 5, "generic", and then refuses to
build anything for that name. PoCL 3 has no setting for the name, so it is replaced in PoCL's record
of the device (`llvm_cpu` in `struct _cl_device_id`, which follows the target triple).
"""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Callable, Set
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

_UNKNOWN = b"generic"
_POINTER_BYTES = 8
_RECORD_BYTES = 1024  # the name lies within this much of the record's start
# The closest first, each with the flags that tell a processor which can run its code.
_KNOWN_CPUS: tuple[tuple[bytes, Set[str]], ...] = (
    (b"znver3", {"avx2", "fma", "bmi2", "sse4a", "vaes"}),
    (b"haswell", {"avx2", "fma", "bmi2"}),
    (b"x86-64", set()),
)

log = logging.getLogger(__name__)


def name_if_unknown(handle: cl.Device, read_flags: Callable[[], Set[str]]) -> None:
    """`handle` must be a device of PoCL 3. `read_flags` gives the processor's flags."""
    name = cpu_name_field(handle)
    if name is not None and name.value == _UNKNOWN:
        name.value = closest_known(read_flags())  # a constant, so the pointer stays valid
    elif name is None and "x86_64" in handle.version and handle.version.endswith("-generic"):
        log.warning(
            "PoCL does not know this processor, and could not be told through /proc/self/mem. "
            "If kernels fail to build, install a newer PoCL."
        )


def closest_known(flags: Set[str]) -> bytes:
    return next(name for name, needs in _KNOWN_CPUS if needs <= flags)


def cpu_name_field(handle: cl.Device) -> ctypes.c_char_p | None:
    """The field of PoCL's record that holds the name, which can be assigned to. Only on x86-64."""
    if "x86_64" not in handle.version:
        return None
    fields = range(handle.int_ptr, handle.int_ptr + _RECORD_BYTES, _POINTER_BYTES)
    with suppress(OSError), Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for field, following in pairwise(fields):
            if _points_to(memory.fileno(), field, b"x86_64-"):
                return ctypes.c_char_p.from_address(following)
    return None


def _points_to(memory: int, field: int, text: bytes) -> bool:
    """Read through the kernel, so that a field which is no pointer gives an error, not a crash."""
    try:
        address = int.from_bytes(os.pread(memory, _POINTER_BYTES, field), "little")
        return os.pread(memory, len(text), address) == text
    except (OSError, OverflowError):
        return False
