"""The backends, by name. Each is imported on first use, since a worker may need only one."""

from dataclasses import dataclass, replace
from pathlib import Path

from duolane.backends.base import Backend, Compiler, Device, Survey
from duolane.models.errors import SetupError

ONNX_RUNTIME = "onnxruntime"
OPENCL = "opencl"
NO_DEVICE = "none"


@dataclass(frozen=True, slots=True)
class Catalog:
    threads: int
    cache_dir: Path

    def open(self, device: Device) -> Backend:
        if device.backend == OPENCL:
            return self.compiler(device)
        if device.kind == "gpu":
            from duolane.backends.ort.cuda import CudaBackend

            return CudaBackend(device.index, self.threads)
        from duolane.backends.ort.cpu import CpuBackend

        return CpuBackend(self.threads)

    def compiler(self, device: Device) -> Compiler:
        from duolane.backends.hybrid import HybridBackend
        from duolane.backends.opencl.devices import configure

        configure(self.threads, self.cache_dir)
        return HybridBackend(device, threads=self.threads, cache_dir=self.cache_dir)

    def survey(self, backend: str, wanted: str | None = None) -> Survey:
        """`wanted` is part of an OpenCL device's name or driver, or NO_DEVICE."""
        if backend == ONNX_RUNTIME:
            from duolane.backends.ort.devices import survey

            return survey()
        if wanted == NO_DEVICE:
            return Survey(notes=("OpenCL is switched off by --opencl-device none.",))
        try:
            from duolane.backends.opencl.devices import configure, list_devices
        except ImportError as error:
            return Survey(notes=(f"pyopencl cannot be imported: {error.name} is missing.",))
        configure(self.threads, self.cache_dir)
        found = choose_opencl(list_devices(), wanted)
        fingerprints = tuple(self.compiler(device).fingerprint for device in found.chosen)
        return replace(found, fingerprints=fingerprints)


def choose_opencl(devices: list[Device], wanted: str | None) -> Survey:
    """Those that match, or by default the GPUs, or else the CPU. One per piece of hardware."""
    if wanted:
        matches = [d for d in devices if wanted.lower() in f"{d.name} {d.driver} {d.kind}".lower()]
        if not matches:
            names = [device.name for device in devices]
            raise SetupError(f"No OpenCL device matches {wanted!r}. Found: {names}.")
    else:
        matches = [d for d in devices if d.kind == "gpu"] or [d for d in devices if d.kind == "cpu"]
    chosen: dict[str, Device] = {}
    for device in matches:
        chosen.setdefault(device.hardware, device)
    notes = (
        () if chosen else ("No OpenCL device was found. `duolane devices` tells how to get one.",)
    )
    return Survey(tuple(devices), tuple(chosen.values()), notes)
