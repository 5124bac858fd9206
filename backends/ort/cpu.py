"""ONNX Runtime on the host's cores."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import onnxruntime as ort

from duolane.backends.base import Loading
from duolane.backends.ort.session import as_tensor, explain, in_steps, open_session
from duolane.models.errors import BadInput, DuolaneError, OutOfMemory
from duolane.models.spec import Tensors

RUN_FAILED = "The model failed on this input"

_TICK_S = 0.05
_NO_MEMORY = re.compile("Failed to allocate memory|bad_alloc")


class SessionRunner:
    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, inputs: Tensors, options: ort.RunOptions | None = None) -> Tensors:
        try:
            values = self.session.run(self._outputs, inputs, options)
        except Exception as error:
            raise self._blame(error) from error
        return dict(zip(self._outputs, map(as_tensor, values), strict=True))

    def _blame(self, error: Exception) -> DuolaneError:
        kind = OutOfMemory if _NO_MEMORY.search(str(error)) else BadInput
        return kind(f"{RUN_FAILED}: {explain(error)}")

    def close(self) -> None:
        del self.session


class CpuBackend:
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def load(self, source: Path) -> Loading:
        return SessionRunner((yield from in_steps(lambda: open_session(source, self._threads))))


class TimeoutRunner:
    """A runner with a time limit, for trying synthetic inputs on a model that may never end.

    After one run has timed out, all later ones fail at once.
    """

    def __init__(self, session: ort.InferenceSession, timeout_s: float) -> None:
        self._runner = SessionRunner(session)
        self._timeout_s = timeout_s
        self._options = ort.RunOptions()

    def run(self, inputs: Tensors) -> Tensors:
        if not self._options.terminate:
            with ThreadPoolExecutor(1) as thread:
                outputs = thread.submit(self._runner.run, inputs, self._options)
                # In ticks, so that the time for which this process is paused does not count.
                for _ in range(1 + int(self._timeout_s / _TICK_S)):
                    if wait([outputs], _TICK_S).done:
                        return outputs.result()
                self._options.terminate = True
        raise BadInput(f"A run had not ended after {self._timeout_s:g} s (--run-timeout-s).")

    def close(self) -> None:
        self._runner.close()
