"""NVIDIA's GPUs as NVML reports them. Importing this loads neither ONNX Runtime nor CUDA.

NVML lists every GPU and ignores CUDA_VISIBLE_DEVICES, so CUDA's numbering is worked out here. That
is possible only in the order of PCI addresses, which `duolane.backends` makes CUDA use on import.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any


class NoGpu(OSError):
    """There is no driver, or it shows no GPU. Other OSErrors are of a driver that is broken."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """A whole GPU, or a MIG instance of one."""

    name: str
    uuid: str  # "GPU-..." or "MIG-..."
    hardware: str  # as in `Device.hardware`
    driver: str  # its version
    capability: str  # as in "7.5"
    memory_bytes: int  # 0 if it does not tell
    instances: tuple["Gpu", ...] = ()  # the MIG instances that a whole GPU is divided into


def cuda_gpus() -> list[Gpu]:
    """The GPUs that CUDA shows this process, in CUDA's order. Raises OSError without a driver."""
    with _nvml() as nvml:
        gpus = []
        for hardware, handle in _handles(nvml):
            describe = partial(_describe, nvml, hardware, handle)
            instances = tuple(map(describe, _mig_handles(nvml, handle)))
            gpus.append(replace(describe(handle), instances=instances))
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = _listed_in(listed, gpus)
    # If it can see a MIG instance, CUDA shows only the first one, and no whole GPU.
    instance = (each for gpu in gpus for each in (gpu, *gpu.instances) if each.uuid[:4] == "MIG-")
    return [first] if (first := next(instance, None)) else gpus


def memory_by_hardware() -> dict[str, tuple[int, int]]:
    """The used and total bytes of every GPU, by `Device.hardware`. Empty without a driver.

    It blocks while the driver starts, which can take seconds if nothing else has a GPU open.
    """
    memory = {}
    with suppress(OSError), _nvml() as nvml:
        for hardware, handle in _handles(nvml):
            if any(sizes := _memory(nvml, handle)):
                memory[hardware] = sizes
    return memory


def memory_meter(hardware: str) -> Callable[[], int]:
    """Tells the bytes that this process holds on a GPU that it has opened.

    In a container NVML may not know the process by its id. Then it tells those of all processes.
    """
    with suppress(OSError), _nvml() as nvml:
        uuids = [gpu.uuid for gpu in cuda_gpus() if gpu.hardware == hardware]
        if uuids:
            handle = nvml.nvmlDeviceGetHandleByUUID(uuids[0])
            nvml.nvmlInit()  # once more, so that it stays open for as long as this process lives
            if _own_bytes(nvml, handle):
                return partial(_own_bytes, nvml, handle)
            return lambda: _memory(nvml, handle)[0]
    return lambda: 0


def _own_bytes(nvml: Any, handle: Any) -> int:
    with suppress(nvml.NVMLError):
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return sum(each.usedGpuMemory or 0 for each in processes if each.pid == os.getpid())
    return 0


def _memory(nvml: Any, handle: Any) -> tuple[int, int]:
    """Bytes used and in all, or zeros."""
    # Version 1, for older drivers, counts the driver's own reserve as used.
    for version in (nvml.nvmlMemory_v2, None):
        with suppress(nvml.NVMLError):
            info = nvml.nvmlDeviceGetMemoryInfo(handle, version)
            return info.used, info.total
    return 0, 0


@contextmanager
def _nvml() -> Iterator[Any]:
    """The initialised library. Its errors, and its absence, become OSError."""
    try:
        import pynvml  # type: ignore[import-untyped]
    except ImportError as error:
        raise NoGpu("The package nvidia-ml-py is not installed.") from error
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        absent = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        kind = NoGpu if error.value in absent else OSError
        raise kind(f"NVIDIA's driver cannot be queried: {error}.") from error


def _handles(nvml: Any) -> list[tuple[str, Any]]:
    """Each GPU's hardware name and handle, by PCI address."""
    found = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # CUDA does not count a GPU that a cgroup keeps from this process either.
        with suppress(nvml.NVMLError_NoPermission):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            pci = nvml.nvmlDeviceGetPciInfo(handle)
            found.append(((pci.domain, pci.bus, pci.device), handle))
    found.sort(key=lambda each: each[0])
    return [("pci:{:04x}:{:02x}:{:02x}".format(*address), handle) for address, handle in found]


def _mig_handles(nvml: Any, handle: Any) -> Iterator[Any]:
    with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError_NotFound, nvml.NVMLError_NoPermission):
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)


def _describe(nvml: Any, hardware: str, card: Any, handle: Any) -> Gpu:
    """`handle` is the card, or a MIG instance of it."""
    return Gpu(
        nvml.nvmlDeviceGetName(handle),
        nvml.nvmlDeviceGetUUID(handle),
        hardware,
        nvml.nvmlSystemGetDriverVersion(),
        "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card)),
        _memory(nvml, handle)[1],
    )


def _listed_in(variable: str, gpus: list[Gpu]) -> list[Gpu]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does. Each entry is a number, or the start of a UUID.

    The list ends at the first entry that names no single device. A repeat hides all devices.
    """
    everything = [each for gpu in gpus for each in (gpu, *gpu.instances)]
    visible: list[Gpu] = []
    for entry in map(str.strip, variable.split(",")):
        matches = []
        if number := re.match(r"\+?([0-9]+)", entry):
            matches = gpus[int(number[1]) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in everything if gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible
