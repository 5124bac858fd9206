"""Where ONNX Runtime can run on this machine."""

import platform
import re
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from duolane.backends.base import HOST, Device, Survey
from duolane.backends.ort.nvidia import Gpu, NoGpu, cuda_gpus
from duolane.backends.ort.session import CUDA
from duolane.models.errors import DuolaneError

NAME = "onnxruntime"

# By the major version of CUDA: the least driver, and the least compute capability with its cards.
NEEDS = {
    "12": (525, "6.0", "Pascal, such as a P100"),
    "13": (580, "7.5", "Turing, such as a T4"),
}


def survey(wanted: str = "auto") -> Survey:
    """Every GPU on which CUDA really runs, or else the CPU.

    `wanted` is a value of --cuda, or the `hardware` of the one GPU that is required.
    """
    cpu = Device(NAME, 0, _cpu_name(), "cpu", f"CPUExecutionProvider {ort.__version__}", HOST)
    if wanted == "none":
        return Survey((cpu,), (cpu,), ("CUDA is switched off by --cuda none.",))
    notes, gpus = [], []
    faults: list[str] = []
    if all(any(metadata.distributions(name=name)) for name in (NAME, "onnxruntime-gpu")):
        notes.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
            "Run `make gpu`."
        )
    is_required = wanted != "auto"
    if CUDA in ort.get_available_providers():
        try:
            gpus = _list_gpus(wanted)
        except OSError as error:
            # The CUDA build on a machine without a GPU was given none. A broken driver is a fault.
            told = faults if is_required or not isinstance(error, NoGpu) else notes
            told.append(f"CUDA cannot start. {error} {_needs()}")
    elif is_required:
        faults.append(
            "This ONNX Runtime has no CUDA provider. Run `make gpu`, or use the -cuda image."
        )
    working = []
    for device, gpu in gpus:
        if fault := _try(device, gpu):
            faults.append(fault)
        else:
            working.append(device)
    problem = " ".join(faults) if faults and (is_required or not working) else None
    found = (*(device for device, _ in gpus), cpu)
    return Survey(found, tuple(working or [cpu]), (*notes, *faults), problem=problem)


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _list_gpus(wanted: str) -> list[tuple[Device, Gpu]]:
    provider = f"{CUDA} {ort.__version__}"
    gpus = [
        (Device(NAME, index, gpu.name, "gpu", provider, gpu.hardware, True, gpu.memory_bytes), gpu)
        for index, gpu in enumerate(cuda_gpus())
        if wanted in ("auto", "required", gpu.hardware)
    ]
    if not gpus:
        raise NoGpu("No GPU is visible: see CUDA_VISIBLE_DEVICES.")
    return gpus


def _try(device: Device, gpu: Gpu) -> str | None:
    """Why CUDA does not work on it. Versions only explain: a compatibility package may bridge."""
    from duolane.backends.ort.cuda.context import Context  # it needs onnx, which is large

    try:
        Context(device.index, threads=1)
    except DuolaneError as error:
        has = f"driver {gpu.driver} and compute capability {gpu.capability}"
        return f"The {gpu.name} cannot be used. {_needs()} It has {has}. {error}"
    return None


def _needs() -> str:
    cuda = getattr(ort, "cuda_version", "").partition(".")[0]
    if cuda not in NEEDS:
        return f"This ONNX Runtime needs a driver for CUDA {cuda}."
    driver, capability, cards = NEEDS[cuda]
    return (
        f"This ONNX Runtime is built for CUDA {cuda}, which needs NVIDIA's driver {driver} or "
        f"later, and compute capability {capability} ({cards}) or later."
    )
