"""The first step, which lists what is here, and the devices that the others run on."""

import os
import platform
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from benchmarks.gpu_check.steps import Lacking, Setup
from duolane.backends.base import Device
from duolane.backends.catalog import NO_DEVICE, ONNX_RUNTIME, OPENCL, Catalog
from duolane.backends.opencl.devices import AS_GPU
from duolane.backends.ort.nvidia import cuda_gpus

THREADS = len(os.sched_getaffinity(0))


def catalog(setup: Setup) -> Catalog:
    """All steps share its cache of compiled kernels and of tuning."""
    return Catalog(THREADS, setup.scratch / "cache")


def survey(setup: Setup) -> None:
    setup.note("Host", f"{platform.machine()}, {THREADS} cores, Python {platform.python_version()}")
    with setup.attempt("NVIDIA's GPUs"):
        _nvidia(setup)
    with setup.attempt("OpenCL"):
        found = catalog(setup).survey(OPENCL)
        listed = [f"{each.name} ({each.kind}, {each.driver})" for each in found.found]
        setup.note("OpenCL", "; ".join([*listed, *found.notes]))
        gpu = next((device for device in found.chosen if device.kind == "gpu"), None)
        if gpu and not (setup.gpu or setup.must_rehearse):
            setup.gpu, setup.hardware = gpu.name, gpu.hardware
            setup.save()
    with setup.attempt("ONNX Runtime"):
        found = catalog(setup).survey(ONNX_RUNTIME)
        told = "; ".join([found.chosen[0].driver, *found.notes])
        if found.problem and setup.gpu:
            setup.check("ONNX Runtime", told, "CUDA starts", False)
        else:
            setup.note("ONNX Runtime", told)
    with setup.attempt("PyTorch"):
        if not find_spec("torch"):
            raise Lacking("It is not installed.")
        torch = import_module("torch")
        setup.note("PyTorch", f"{torch.__version__}, cuDNN {torch.backends.cudnn.version()}")


def _nvidia(setup: Setup) -> None:
    gpus = []
    with suppress(OSError):  # ONNX Runtime's survey tells of a broken driver
        gpus = cuda_gpus()
    listed = (
        f"{gpu.name}, {gpu.memory_bytes >> 20} MiB, compute capability {gpu.capability}, "
        f"driver {gpu.driver}"
        for gpu in gpus
    )
    setup.note("NVIDIA's GPUs", "; ".join(listed) or "None")
    if gpus and not setup.must_rehearse:
        setup.gpu, setup.uuid, setup.hardware = gpus[0].name, gpus[0].uuid, gpus[0].hardware
        setup.save()


def kernel_device(setup: Setup) -> Device:
    """Where our GPU kernels run. In a rehearsal that is the CPU's OpenCL device."""
    found = catalog(setup).survey(OPENCL, None if setup.gpu else AS_GPU)
    for device in found.chosen:
        if not setup.gpu or device.hardware == setup.hardware:
            return device
    raise Lacking(" ".join(found.notes) or "OpenCL does not list this GPU.")


def session_device(setup: Setup) -> Device:
    """Where ONNX Runtime runs: on CUDA, or in a rehearsal on the CPU."""
    device = catalog(setup).survey(ONNX_RUNTIME, None if setup.gpu else NO_DEVICE).chosen[0]
    if setup.gpu and device.hardware != setup.hardware:
        raise Lacking("ONNX Runtime does not run on this GPU. See `make gpu`.")
    return device
