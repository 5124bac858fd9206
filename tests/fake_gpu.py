"""A stand-in for an NVIDIA card, at the edge of ONNX Runtime's session and of NVML.

Sessions compute on the CPU, and fail in the ways and words of the CUDA provider. The card's state
is in a folder, which every process of a server shares. None of this has met a real driver.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pynvml
from onnx import helper, numpy_helper

CUDA = "CUDAExecutionProvider"
HARDWARE = "pci:0000:3b:00"
MIB = 1 << 20
SCALE = 1024  # a byte of a model or an input takes this many of the card's, so models can be tiny
POISON = 666  # an input that holds it kills the context

_WHERE = (
    "; GPU=0 ; hostname=secret-host ; file=/onnxruntime_src/cuda_call.cc ; line=1 ; expr=f(x); "
)
_NODE = "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node. "
_ARENA = "/onnxruntime_src/bfc_arena.cc:376 void* onnxruntime::BFCArena::AllocateRaw(size_t, bool) "
_RealSession = ort.InferenceSession


class Card:
    DEFAULTS = (
        *(("driver", "580.95"), ("capability", (8, 9)), ("mib", 1000), ("others_mib", 0)),
        *(("has_cudnn", True), ("is_dead", False), ("nvml_error", 0), ("lists_pids", True)),
    )

    def __init__(self, folder):
        self.folder = Path(folder)

    def __getattr__(self, name):
        file = self.folder / "card.json"
        return (dict(self.DEFAULTS) | (json.loads(file.read_text()) if file.exists() else {}))[name]

    def set(self, **state):
        state = {name: getattr(self, name) for name, _ in self.DEFAULTS} | state
        self._write("card.json", json.dumps(state))

    def environment(self):
        """For a server whose workers are to have this card."""
        (self.folder / "sitecustomize.py").write_text(
            "import sys\n"
            "if 'duolane.server.execution.workers.worker_main' in sys.orig_argv:\n"
            "    from tests.fake_gpu import Card, install\n"
            f"    install(Card({str(self.folder)!r}))\n"
        )
        paths = self.folder, Path(__file__).parents[1], os.environ.get("PYTHONPATH")
        return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}

    def processes(self):
        sizes = {int(f.suffix[1:]): int(f.read_text()) for f in self.folder.glob("used.*")}
        return {pid: size for pid, size in sizes.items() if psutil.pid_exists(pid)}

    def used_bytes(self):
        return sum(self.processes().values()) + self.others_mib * MIB

    def take(self, size):
        if size > 0 and self.used_bytes() + size > self.mib * MIB:
            raise RuntimeError(f"{_ARENA}Failed to allocate memory for requested buffer of size 9")
        self._write(f"used.{os.getpid()}", str(self.processes().get(os.getpid(), 0) + size))

    def note_plan(self):
        with (self.folder / "plans").open("a") as file:
            file.write(".")

    def plans_built(self):
        file = self.folder / "plans"
        return file.stat().st_size if file.exists() else 0

    def _write(self, name, text):
        staged = self.folder / f"staged-{os.getpid()}-{id(text)}"
        staged.write_text(text)
        staged.replace(self.folder / name)


def install(card, patch=setattr):
    """Give this process the card. Returns the provider options of the sessions that it opens."""
    opened, context = [], SimpleNamespace(is_dead=False)

    def session(source, options=None, providers=(), **rest):
        if not isinstance(providers[0], tuple):
            return _RealSession(source, options, providers=providers, **rest)
        opened.append(providers[0][1])
        return Session(card, context, source, options, providers[0][1])

    def init():
        if card.nvml_error:
            raise pynvml.NVMLError(card.nvml_error)

    def processes(_):
        listed = card.processes().items() if card.lists_pids else ()
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in listed]

    patch(ort, "InferenceSession", session)
    patch(ort, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    patch(ort, "preload_dlls", lambda: None)
    patch(ort, "cuda_version", "13.0")
    for name, function in {
        "Init": init,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: card.driver,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda _: card,
        "DeviceGetHandleByUUID": lambda _: card,
        "DeviceGetPciInfo": lambda _: SimpleNamespace(domain=0, bus=0x3B, device=0),
        "DeviceGetName": lambda _: "Stand-in GPU",
        "DeviceGetUUID": lambda _: "GPU-1",
        "DeviceGetCudaComputeCapability": lambda _: card.capability,
        "DeviceGetMigMode": lambda _: [0, 0],
        "DeviceGetComputeRunningProcesses": processes,
        "DeviceGetMemoryInfo": lambda *_: SimpleNamespace(
            used=card.used_bytes(), total=card.mib * MIB
        ),
    }.items():
        patch(pynvml, f"nvml{name}", function)
    return opened


class Session:
    _taken = 0

    def __init__(self, card, context, source, options, provider):
        self._card, self._context, self._provider = card, context, provider
        if int(card.driver.partition(".")[0]) < 580:
            raise RuntimeError(f"CUDA failure 35: CUDA driver version is insufficient {_WHERE}")
        if card.is_dead:
            raise RuntimeError(f"CUDA failure 999: unknown error {_WHERE}")
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        self._operators = {node.op_type for node in model.graph.node}
        self._shapes, self._last_shapes, self._largest_block = set(), None, 0
        card.take(weights := SCALE * sum(t.ByteSize() for t in model.graph.initializer))
        self._taken = weights
        self._real = _RealSession(_with_lenient_gathers(model).SerializeToString(), options)
        self.get_inputs, self.get_outputs = self._real.get_inputs, self._real.get_outputs

    def __del__(self):
        if self._taken:
            self._card.take(-self._taken)

    def get_providers(self):
        return [CUDA, "CPUExecutionProvider"]

    def run(self, outputs, inputs, options=None):
        self._context.is_dead |= self._card.is_dead or any(POISON in x for x in inputs.values())
        if self._context.is_dead:  # and as cuDNN tells it, which does not name CUDA's own error
            raise RuntimeError(f"{_NODE}CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED {_WHERE}")
        if "Conv" in self._operators and not self._card.has_cudnn:
            raise RuntimeError(f"{_NODE}cuDNN is unavailable for CUDA Execution Provider: absent")
        self._grow_arena(SCALE * sum(x.nbytes for x in inputs.values()))
        shapes = tuple(x.shape for x in inputs.values())
        if ("ConvTranspose" in self._operators and shapes != self._last_shapes) or (
            "Conv" in self._operators and shapes not in self._shapes
        ):
            self._card.note_plan()
        self._shapes.add(shapes)
        self._last_shapes = shapes
        return self._real.run(outputs, inputs, options)

    def _grow_arena(self, size):
        """A size that no block holds gets a new one, and the old ones stay."""
        if size <= self._largest_block:
            return
        if size > (left := self._provider.get("gpu_mem_limit", 1 << 62) - self._taken):
            raise RuntimeError(
                f"{_ARENA}Available memory of {left} is smaller than requested bytes of {size}"
            )
        self._card.take(size)
        self._taken, self._largest_block = self._taken + size, size


def _with_lenient_gathers(model):
    """CUDA's Gather takes any index. So does this model's, from a table of its weights."""
    graph = model.graph
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    for position, node in reversed([*enumerate(graph.node)]):
        if node.op_type == "Gather" and node.input[0] in rows and not node.attribute:
            size, wrapped = f"size{position}", f"wrapped{position}"
            graph.initializer.append(numpy_helper.from_array(np.array(rows[node.input[0]]), size))
            graph.node.insert(position, helper.make_node("Mod", [node.input[1], size], [wrapped]))
            node.input[1] = wrapped
    return model
