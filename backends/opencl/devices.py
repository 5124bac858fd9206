"""Finding OpenCL devices, and describing them to the server and to the compiler."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from duolane.backends.base import HOST, Device
from duolane.backends.opencl import cache
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.pocl3.cpu_name import name_if_unknown
from duolane.backends.opencl.pocl3.threads import COUNT_VARIABLE, get_devices_and_pin
from duolane.backends.opencl.pocl3.version import POCL, is_pocl3, prefer_newer
from duolane.models.errors import SetupError

# pyopencl reads its settings on import, so it is imported only after `configure` had its chance.
if TYPE_CHECKING:
    import pyopencl as cl

BACKEND = "opencl"
AS_GPU = "as-gpu"  # as the wanted device: the CPU, posing as a GPU, to test without one
_EMULATOR = "FPGA Emulation"  # Intel's poses as an accelerator, but uses the host's cores
_AVX512 = ("avx512f", "avx512vl", "avx512dq", "avx512bw")


def configure(threads: int, cache_dir: Path) -> None:
    """Call before anything else here: PoCL reads its settings once, at the first query."""
    os.environ.update(
        {COUNT_VARIABLE: str(threads)},
        POCL_CPU_MAX_CU_COUNT=str(threads),
        POCL_CACHE_DIR=str(cache_dir / cache.POCL),
        # Otherwise PoCL compiles each kernel again at its first launch, in the serving process.
        POCL_WORK_GROUP_SPECIALIZATION="0",
        PYOPENCL_NO_CACHE="1",  # it would write to the home folder; programs have our own cache
    )


def list_devices() -> list[Device]:
    return [_describe(index, handle) for index, handle in enumerate(_handles())]


def select(found: Sequence[Device], wanted: str | None, kinds: Sequence[str]) -> tuple[Device, ...]:
    """The devices that match `wanted`, or else all of the first of `kinds` that was found.

    Where several drivers offer the same hardware, only one of them is chosen.
    """
    if wanted == AS_GPU:
        return tuple(map(posing_as_gpu, select(found, None, ("cpu",))))
    if wanted:
        matches = [d for d in found if wanted.lower() in f"{d.name} {d.driver} {d.kind}".lower()]
        if not matches:
            names = [device.name for device in found]
            raise SetupError(f"No OpenCL device matches {wanted!r}. Found: {names}.")
    else:
        of_kinds = ([device for device in found if device.kind == kind] for kind in kinds)
        matches = next(filter(None, of_kinds), [])
    chosen: dict[str, Device] = {}
    for device in prefer_newer(matches):
        chosen.setdefault(device.hardware, device)
    return tuple(chosen.values())


def posing_as_gpu(device: Device) -> Device:
    """A CPU that gets the kernels and the copies that a GPU does. They are slow there."""
    return replace(device, kind="gpu", has_fp16=True)


def has_compiler(device: Device) -> bool:
    """Whether the device's driver can compile kernels. An FPGA's only loads binaries."""
    return bool(find(device).compiler_available)


def find(device: Device) -> cl.Device:
    for index, handle in enumerate(_handles()):
        own = replace(_describe(index, handle), kind=device.kind, has_fp16=device.has_fp16)
        if own == replace(device, backend=BACKEND):
            return handle
    raise SetupError(f"The OpenCL device {device.name} is gone. See `duolane devices`.")


def target_of(handle: cl.Device, threads: int) -> Target:
    limit = handle.max_mem_alloc_size
    if _kind(handle) != "cpu":
        return gpu_target(handle)
    threads = min(threads, handle.max_compute_units)
    # Drivers are no guide to x86: on Zen 4, PoCL 3 reports 16 lanes and generates code for 8.
    flags = processor_flags()
    pocl = handle.platform.name == POCL
    if flags.issuperset(_AVX512):
        return Target("cpu", 16, 32, threads, limit, _AVX512 if pocl else (), host_threads=pocl)
    if "sse2" in flags:
        return Target("cpu", 8 if "avx" in flags else 4, 16, threads, limit, host_threads=pocl)
    lanes = 4 if "asimd" in flags else max(4, handle.native_vector_width_float)
    return Target("cpu", lanes, 32 if "asimd" in flags else 16, threads, limit)


def gpu_target(handle: cl.Device) -> Target:
    """The target for the GPU kernels. Any device can run them, so they are tested without a GPU."""
    return Target(
        family="gpu",
        lanes=1,
        registers=64,
        threads=handle.max_compute_units,
        max_buffer_bytes=handle.max_mem_alloc_size,
        group_items=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
    )


def processor_flags() -> set[str]:
    """The instruction sets of the host's processor, as /proc/cpuinfo names them."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return set()
    listed = (line for line in lines if line.startswith(("flags", "Features")))
    return set(next(listed, "").split())


def _handles() -> list[cl.Device]:
    import pyopencl as cl

    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that no driver is installed
        return []
    handles: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # a driver whose hardware is absent
            if is_pocl3(platform):
                handles += (found := get_devices_and_pin(platform))
                for handle in found:
                    name_if_unknown(handle, processor_flags)
            else:
                handles += platform.get_devices()
    return handles


def _describe(index: int, handle: cl.Device) -> Device:
    kind = _kind(handle)
    on_host = kind == "cpu" or _EMULATOR in handle.platform.name
    hardware = HOST if on_host else _pci_address(handle) or f"{BACKEND}:{index}"
    driver = f"{handle.platform.name.strip()} {handle.driver_version.strip()}"
    has_fp16 = kind == "gpu" or "cl_khr_fp16" in handle.extensions.split()
    memory_bytes = handle.global_mem_size if kind == "gpu" else 0
    name = handle.name.strip()
    return Device(BACKEND, index, name, kind, driver, hardware, has_fp16, memory_bytes)


def _kind(handle: cl.Device) -> Literal["cpu", "gpu", "accelerator"]:
    import pyopencl as cl

    if handle.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if handle.type & cl.device_type.GPU else "accelerator"


def _pci_address(handle: cl.Device) -> str | None:
    import pyopencl as cl

    extensions = handle.extensions.split()
    try:
        if "cl_nv_device_attribute_query" in extensions:
            domain, bus = handle.pci_domain_id_nv, handle.pci_bus_id_nv
            slot = handle.pci_slot_id_nv >> 3  # the low bits number the function
        elif "cl_amd_device_attribute_query" in extensions:
            domain, bus, slot = 0, handle.topology_amd.bus, handle.topology_amd.device
        else:
            return None
    except (cl.Error, AttributeError):  # old drivers, and builds of pyopencl, lack some queries
        return None
    return f"pci:{domain:04x}:{bus & 0xFF:02x}:{slot:02x}"
