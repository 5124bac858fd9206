"""Where ONNX Runtime can run on this machine."""

import platform
import re
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from duolane.backends.base import HOST, Device, Survey
from duolane.backends.ort.cuda import PROVIDER, open_cuda_session
from duolane.backends.ort.nvidia import cuda_gpus
from duolane.models.errors import BadModel

NAME = "onnxruntime"


def survey() -> Survey:
    """Every GPU on which CUDA really starts, or else the CPU."""
    notes = []
    if all(any(metadata.distributions(name=name)) for name in (NAME, "onnxruntime-gpu")):
        notes.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. "
            "Run `make gpu`."
        )
    cpu = Device(NAME, 0, _cpu_name(), "cpu", f"CPUExecutionProvider {ort.__version__}", HOST)
    gpus, working = [], []
    if PROVIDER in ort.get_available_providers():
        try:
            gpus = _list_gpus()
            if not gpus:
                raise OSError("no GPU is visible. See CUDA_VISIBLE_DEVICES.")
            ort.preload_dlls()
        except OSError as error:
            notes.append(f"CUDA is listed but failed to start: {error}")
        for gpu in gpus:
            try:
                open_cuda_session(_trivial_model(), 1, gpu.index)
                working.append(gpu)
            except BadModel as error:
                notes.append(f"CUDA is listed but failed to start on {gpu.name}: {error}")
    return Survey((*gpus, cpu), tuple(working or [cpu]), tuple(notes))


def _cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _list_gpus() -> list[Device]:
    provider = f"{PROVIDER} {ort.__version__}"
    return [
        Device(NAME, index, gpu.name, "gpu", provider, gpu.hardware, has_fp16=True)
        for index, gpu in enumerate(cuda_gpus())
    ]


def _trivial_model() -> bytes:
    from onnx import parser  # large, and a worker on the CPU never needs it

    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    model: bytes = parser.parse_model(text).SerializeToString()
    return model
