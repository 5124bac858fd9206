"""The backends, by name. Each is imported on first use, since a worker may need only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from duolane.backends.base import Backend, Compiler, Device, Survey
from duolane.backends.opencl import devices
from duolane.backends.opencl.cache import forget_unchecked as forget_unchecked
from duolane.backends.opencl.shared_tuning import SharedTuning as SharedTuning
from duolane.backends.overlay.design import OverlaySetup as OverlaySetup
from duolane.backends.overlay.survey import BACKEND, choose_overlay
from duolane.backends.steps import GeneratorBackend, GeneratorReport, GeneratorRequest
from duolane.models.errors import BadInput

if TYPE_CHECKING:
    from duolane.backends.shards.parts import PartLoader

ONNX_RUNTIME = "onnxruntime"
OPENCL = devices.BACKEND
OVERLAY = BACKEND
NO_DEVICE = "none"

# The rest is for each process's context and libraries, and for the builder's trials.
GPU_BUDGET_SHARE = 0.8

# The parts that backends play. The server knows them only by these.
SESSIONS = ONNX_RUNTIME  # runs any model as it is, in either lane
KERNELS = OPENCL  # compiles plans for the hardware that the lanes share
BOARDS = OVERLAY  # compiles plans for a device that has a timeline of its own


@dataclass(frozen=True, slots=True)
class Inventory:
    """The devices that each backend found, and which of them a model's config asks for."""

    sessions: Survey
    kernels: Survey
    boards: Survey

    @property
    def in_use(self) -> tuple[Device, ...]:
        return *self.kernels.chosen, *self.boards.preferred, *self.sessions.chosen

    def plan_devices(self, latency: str, precision: str) -> list[tuple[Device, ...]]:
        """For a config's `backends.latency`: each compiler's devices, in the order to try them."""
        kernels, boards = self.kernels.chosen, self.boards
        choices = {
            "auto": [boards.preferred, kernels] if precision == "int8" else [kernels],
            OPENCL: [kernels],
            OVERLAY: [boards.chosen],
        }
        return [chosen for chosen in choices.get(latency, ()) if chosen]

    def why_no_plan_device(self, latency: str) -> str:
        if latency == ONNX_RUNTIME:
            return "The config sets backends.latency to onnxruntime."
        return " ".join((self.boards if latency == OVERLAY else self.kernels).notes)

    def check_precision(self, precision: str) -> None:
        used = (*self.kernels.chosen, *self.sessions.chosen)
        if precision == "fp16" and not any(device.has_fp16 for device in used):
            names = ", ".join(f"{device.name} ({device.backend})" for device in used)
            raise BadInput(
                "FP16 needs a GPU or an OpenCL device with cl_khr_fp16, and this server uses "
                f"neither: {names}. Ask for int8 instead."
            )


def gpu_memory() -> dict[str, tuple[int, int]]:
    """Bytes used and in all, by `Device.hardware`. It may take seconds."""
    from duolane.backends.ort.nvidia import memory_by_hardware

    return memory_by_hardware()


def gpu_meter(device: Device) -> Callable[[], int]:
    """Tells the bytes in use on this GPU, of which only changes count. Always 0 without NVML."""
    from duolane.backends.ort.nvidia import memory_meter

    return memory_meter(device.hardware)


@dataclass(frozen=True, slots=True)
class Catalog:
    threads: int
    cache_dir: Path
    overlay: OverlaySetup = field(default_factory=OverlaySetup)
    gpu_budget_mib: int | None = None
    cores: tuple[int, ...] = ()  # that a worker keeps to, if they are divided into devices

    def gpu_budget_bytes(self, device: Device) -> int | None:
        """The memory that models may hold on this GPU, or None if there is no telling."""
        if self.gpu_budget_mib:
            return self.gpu_budget_mib << 20
        return int(GPU_BUDGET_SHARE * device.memory_bytes) or None

    def open(self, device: Device) -> Backend:
        if device.backend in (OPENCL, OVERLAY):
            return self.compiler(device)
        if device.kind == "gpu":
            from duolane.backends.ort.cuda.backend import CudaBackend

            return CudaBackend(device.index, self.threads, self.gpu_budget_bytes(device))
        from duolane.backends.ort.cpu import CpuBackend

        return CpuBackend(self.threads)

    def compiler(self, device: Device) -> Compiler:
        devices.configure(self.threads, self.cache_dir)
        from duolane.backends.hybrid import Hybrid, HybridBackend

        if device.backend == OVERLAY:
            from duolane.backends.overlay.backend import OverlayBackend

            return Hybrid(OverlayBackend(device, self.overlay, self.cache_dir), self.threads)
        return HybridBackend(device, threads=self.threads, cache_dir=self.cache_dir)

    def build_generator(self, request: GeneratorRequest, folder: Path) -> GeneratorReport:
        """Fill the empty `folder` for `generator`. Raises UnsupportedModel with the reason."""
        return self.generator(request.device).build(request, folder)

    def generator(self, device: Device) -> GeneratorBackend:
        if device.backend == OPENCL:
            devices.configure(self.threads, self.cache_dir)
            from duolane.backends.generators import ProvedDecoderBackend

            return ProvedDecoderBackend(device, threads=self.threads, cache_dir=self.cache_dir)
        from duolane.backends.ort.generator import SessionGeneratorBackend

        return SessionGeneratorBackend(device, self.threads)

    def part_loader(self, device: Device) -> "PartLoader":
        """For a rank's parts of sharded models."""
        devices.configure(self.threads, self.cache_dir)
        from duolane.backends.opencl.backend import OpenCLBackend
        from duolane.backends.shards.parts import PartLoader

        return PartLoader(OpenCLBackend(device, threads=self.threads, cache_dir=self.cache_dir))

    def survey(self, backend: str, wanted: str | None = None) -> Survey:
        """`wanted` is a value of --opencl-device, --overlay-device or --cuda."""
        if backend == ONNX_RUNTIME:
            from duolane.backends.ort.devices import survey

            return survey(wanted or "auto")
        if wanted == NO_DEVICE:
            what = "OpenCL" if backend == OPENCL else "The overlay"
            return Survey(notes=(f"{what} is switched off by --{backend}-device none.",))
        devices.configure(self.threads, self.cache_dir)
        try:
            listed = devices.list_devices()
        except ImportError as error:
            return Survey(notes=(f"pyopencl cannot be imported: {error.name} is missing.",))
        boards = [device for device in listed if not devices.has_compiler(device)]
        if backend == OVERLAY:
            found = choose_overlay(listed, boards, wanted, self.overlay.binary is not None)
            self._check_binary(found.chosen)
        else:
            found = choose_opencl([device for device in listed if device not in boards], wanted)
        fingerprints = tuple(self.compiler(device).fingerprint for device in found.chosen)
        return replace(found, fingerprints=fingerprints)

    def _check_binary(self, chosen: Sequence[Device]) -> None:
        from duolane.backends.overlay.backend import OverlayBackend

        if binary := self.overlay.binary:
            for device in chosen:
                OverlayBackend(device, self.overlay, self.cache_dir).load_binary(binary)


def choose_opencl(found: list[Device], wanted: str | None) -> Survey:
    """Those that match, or by default the GPUs, or else the CPU."""
    chosen = devices.select(found, wanted, kinds=("gpu", "cpu"))
    notes = (
        () if chosen else ("No OpenCL device was found. `duolane devices` tells how to get one.",)
    )
    return Survey(tuple(found), chosen, notes)
