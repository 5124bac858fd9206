"""This process's use of one GPU: opens and runs sessions there, and says whose fault an error is.

After some errors, such as an illegal address, every CUDA call fails until the process ends. cuDNN
and cuBLAS report that under their own codes, and a caller's text can appear in a message. So the
wording does not decide it: after any error, a small trial model shows whether CUDA still works.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import numpy_helper, parser

from duolane.backends.ort.cpu import RUN_FAILED, SessionRunner
from duolane.backends.ort.cuda.index_checks import failed_check
from duolane.backends.ort.session import CPU, CUDA, explain, open_session
from duolane.models.errors import (
    BadInput,
    BadModel,
    DeviceFull,
    DeviceLost,
    DuolaneError,
    TooLarge,
    UnsupportedModel,
    WorkerFailed,
)

_FULL = re.compile(
    "Failed to allocate memory for requested buffer|CUDA failure 2:|cudaErrorMemoryAllocation"
    "|CUBLAS failure 3:|_ALLOC_FAILED|_ALLOCATION_FAILED"
)
_ASKED = re.compile(r"requested buffer of size (\d+)")
_OVER_LIMIT = re.compile(r"Available memory of \d+ is smaller than requested bytes")
# cuBLAS's codes are: not initialised, a mapping error, a failed execution, an internal error.
_LIBRARY_FAULT = re.compile(
    "CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED|SUBLIBRARY)"
    "|CUBLAS failure (1|11|13|14):|cuDNN is unavailable"
)

# It needs cuDNN, which is loaded only by the first Conv, cuBLAS, and a kernel built for this card.
_TRIAL = """<ir_version: 8, opset_import: ["": 17]>
trial (float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) {
    sums = Conv(x, window)
    squares = MatMul(sums, sums)
    y = Neg(squares)
}"""
_TRIAL_INPUTS = {"x": np.ones((1, 1, 4, 4), np.float32)}
_TRIAL_ANSWER = -2 * 9 * 9


class _Runner(SessionRunner):
    def __init__(
        self, session: ort.InferenceSession, own_fault: Callable[[Exception], DuolaneError | None]
    ) -> None:
        super().__init__(session)
        self._own_fault = own_fault

    def _blame(self, error: Exception) -> DuolaneError:
        why = failed_check(str(error)) or explain(error)
        return self._own_fault(error) or BadInput(f"{RUN_FAILED}: {why}")


class Context:
    def __init__(self, index: int, threads: int, limit_bytes: int | None = None) -> None:
        """`limit_bytes` is for the runs of one session. Raises DeviceFull or DeviceLost."""
        ort.preload_dlls()  # finds the CUDA libraries that pip installed
        self._threads, self._limit_bytes = threads, limit_bytes
        self._options: dict[str, Any] = {
            "device_id": index,
            "cudnn_conv_algo_search": "HEURISTIC",  # an exhaustive one would stall each new shape
            # By default an arena doubles, and after a failure it takes all that is left.
            "arena_extend_strategy": "kSameAsRequested",
        } | ({"gpu_mem_limit": limit_bytes} if limit_bytes else {})
        trial = parser.parse_model(_TRIAL)
        window = numpy_helper.from_array(np.ones((1, 1, 3, 3), np.float32), "window")
        trial.graph.initializer.append(window)
        try:
            self._trial = self._open(trial.SerializeToString(), False, None)
            self._run_trial()
        except Exception as error:
            kind = DeviceFull if _FULL.search(str(error)) else DeviceLost
            raise kind(f"CUDA does not start: {explain(error.__cause__ or error)}") from error

    def open(self, model: Path | bytes, has_fp16: bool, folder: Path) -> SessionRunner:
        """`folder` holds the model's external data."""
        try:
            return _Runner(self._open(model, has_fp16, folder), self._own_fault)
        except BadModel as error:
            if fault := self._own_fault(error):
                raise fault from error
            raise

    def _open(
        self, model: Path | bytes, has_fp16: bool, folder: Path | None
    ) -> ort.InferenceSession:
        # Without TF32, FP32 means FP32. But that option rules Tensor Cores out for every Conv, of
        # whatever type, so a model with FP16 ones allows it. TF32 is as precise as FP16.
        options = self._options | {"use_tf32": int(has_fp16)}
        session = open_session(model, self._threads, [(CUDA, options), *CPU], folder=folder)
        if CUDA not in session.get_providers():
            raise UnsupportedModel("ONNX Runtime could not load CUDA's libraries.")
        return session

    def _run_trial(self) -> None:
        if not np.allclose(self._trial.run(None, _TRIAL_INPUTS)[0], _TRIAL_ANSWER, rtol=1e-3):
            raise DeviceLost("A trial convolution gave a wrong answer.")

    def _own_fault(self, error: Exception) -> DuolaneError | None:
        """The error to raise, unless the GPU is sound and the model or its input is to blame."""
        try:
            self._run_trial()
        except Exception as again:
            if not _FULL.search(str(again)):
                return DeviceLost(explain(error))
        # A node that is left to the CPU has no limit, and no eviction would make that much room.
        asked = _ASKED.search(str(error))
        is_vast = asked and self._limit_bytes and int(asked[1]) > self._limit_bytes
        if is_vast or _OVER_LIMIT.search(str(error)):
            mib = (self._limit_bytes or 0) >> 20
            return TooLarge(f"It needs more GPU memory than {mib} MiB (--gpu-memory-budget-mib).")
        if _FULL.search(str(error)):
            return DeviceFull("The GPU's memory is full.")
        if _LIBRARY_FAULT.search(str(error)):
            return WorkerFailed(f"The GPU failed: {explain(error)}")
        return None
