"""ONNX Runtime on an NVIDIA GPU."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from duolane.backends.base import Loading
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import CPU, explain, in_steps, open_session
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.spec import Shape, Tensors

PROVIDER = "CUDAExecutionProvider"
KEPT_SHAPES = 16


class BoundRunner:
    """Keeps input buffers on the device between runs, so that a run allocates none."""

    def __init__(self, session: ort.InferenceSession, device: str, index: int) -> None:
        self._session = session
        self._place = device, index
        self._outputs = [output.name for output in session.get_outputs()]
        self._buffers: dict[tuple[Shape, ...], dict[str, ort.OrtValue]] = {}

    def run(self, inputs: Tensors) -> Tensors:
        try:
            binding = self._session.io_binding()
            for name, buffer in self._buffers_for(inputs).items():
                buffer.update_inplace(np.require(inputs[name], requirements="C"))
                binding.bind_ortvalue_input(name, buffer)
            for name in self._outputs:
                binding.bind_output(name, *self._place)  # from the session's own device arena
            self._session.run_with_iobinding(binding)
            return dict(zip(self._outputs, binding.copy_outputs_to_cpu(), strict=True))
        except Exception as error:
            raise BadInput(f"The model failed on this input: {explain(error)}") from error

    def close(self) -> None:
        self._buffers.clear()
        del self._session

    def _buffers_for(self, inputs: Tensors) -> dict[str, ort.OrtValue]:
        key = tuple(inputs[name].shape for name in sorted(inputs))
        self._buffers[key] = self._buffers.pop(key, {}) or {
            name: ort.OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype.type, *self._place)
            for name, x in inputs.items()
        }
        if len(self._buffers) > KEPT_SHAPES:
            del self._buffers[next(iter(self._buffers))]
        return self._buffers[key]


def open_cuda_session(model: Path | bytes, threads: int, index: int) -> ort.InferenceSession:
    # TF32 is off so that FP32 means FP32. An exhaustive search would stall each new shape.
    options: dict[str, Any] = {"device_id": index, "use_tf32": 0}
    options["cudnn_conv_algo_search"] = "HEURISTIC"
    session = open_session(model, threads, [(PROVIDER, options), *CPU])
    if PROVIDER not in session.get_providers():
        raise UnsupportedModel("ONNX Runtime could not load its CUDA or cuDNN libraries.")
    return session


class CudaBackend:
    def __init__(self, index: int, threads: int) -> None:
        ort.preload_dlls()  # finds the CUDA libraries that pip installed
        self._index = index
        self._threads = threads

    def load(self, source: Path) -> Loading:
        session = yield from in_steps(lambda: open_cuda_session(source, self._threads, self._index))
        types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
        if all(kind.startswith("tensor(") and kind != "tensor(string)" for kind in types):
            return BoundRunner(session, "cuda", self._index)
        return SessionRunner(session)  # strings and maps have no device buffers
