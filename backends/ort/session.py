"""Opens ONNX Runtime sessions, and turns their errors into readable ones."""

import re
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort
import orjson

from duolane.backends.ort.repairs import repaired
from duolane.backends.ort.saturation import may_saturate
from duolane.models.errors import BadModel
from duolane.models.spec import Tensor

Result = TypeVar("Result")

CPU = ("CPUExecutionProvider",)
CUDA = "CUDAExecutionProvider"
_EXTERNAL_DATA = "session.model_external_initializers_file_folder_path"
_FATAL_ONLY = 4
_STEP_S = 0.001


def open_session(
    model: Path | bytes,
    threads: int,
    providers: Sequence[Any] = CPU,
    *,
    fuse: bool = True,
    folder: Path | None = None,
) -> ort.InferenceSession:
    """`folder` holds the external data of a model that is given as bytes."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # errors reach us as exceptions
    # Threads may spin between the nodes of a run, but not after it: the cores are shared.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It would quantize the weights of a float layer that lies between two quantized ones.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "WeightBiasQuantization"
    )
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif providers is CPU and may_saturate(model):
        options.add_session_config_entry("session.x64quantprecision", "1")  # exact, and slower
    source = model if isinstance(model, bytes) else str(model)
    if providers is CPU and (better := repaired(model)):
        source, folder = better, model.parent if isinstance(model, Path) else folder
    if folder and isinstance(source, bytes):
        options.add_session_config_entry(_EXTERNAL_DATA, str(folder))
    try:
        session = ort.InferenceSession(source, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise BadModel(f"ONNX Runtime cannot load the model: {explain(error)}") from error
    session._model_bytes = None  # a second copy of the weights, kept only to change providers
    return session


def in_steps(work: Callable[[], Result]) -> Generator[None, None, Result]:
    """Open or warm a session on a thread of its own, which leaves the GIL free for runs."""
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        while not wait([result], _STEP_S).done:
            yield
    return result.result()


def as_tensor(value: Any) -> Tensor:
    """An output as a tensor. A sequence or a map becomes JSON texts, one for each element."""
    if isinstance(value, np.ndarray):
        return value
    elements = value if isinstance(value, list) else [value]
    texts = [
        orjson.dumps(element, default=np.ndarray.tolist, option=orjson.OPT_NON_STR_KEYS).decode()
        for element in elements
    ]
    return np.array(texts, dtype=object)


_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from \S+ failed:"
    r"|; GPU=-?\d+ ; hostname=.*"  # with CUDA's errors come the host's name and a line of C++
    # A source location, with the C++ signature and the failed condition that follow it.
    r"|\S+\.(?:cc|h|cu|cpp):\d+ (?:.*? was false\.|[^(\n]*\(.*?\)(?: const)?(?: \[with .*?\])?)?"
)


def explain(error: BaseException) -> str:
    """ONNX Runtime's message, without its paths and C++ signatures."""
    return " ".join(_NOISE.sub(" ", str(error)).split())
