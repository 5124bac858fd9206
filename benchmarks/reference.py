"""Bare ONNX Runtime: the unit of time, and the answers that every server must give."""

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from random import Random
from time import perf_counter

import numpy as np
import onnxruntime as ort

from benchmarks.workloads import model_file
from duolane.models.spec import VARIABLE, Tensor, Tensors, TensorSpec
from duolane.server.loadgen import wire
from duolane.server.loadgen.client import ask, require_ok
from duolane.server.loadgen.inputs import make_inputs

CORES = sorted(os.sched_getaffinity(0))

_SHAPES = {"minilm": ["1x8-64"]}
_DATATYPES = {"tensor(float)": "FP32", "tensor(int64)": "INT64"}
_TOLERANCE = 1e-4  # of the largest output


class Reference:
    """One of the workloads, each of which has a single FP32 output."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._session = pinned_session(model_file(model))
        specs = [
            TensorSpec(
                given.name,
                _DATATYPES[given.type],
                tuple(size if isinstance(size, int) else VARIABLE for size in given.shape),
            )
            for given in self._session.get_inputs()
        ]
        self.samples = make_inputs(specs, _SHAPES.get(model, ()))
        self.expected = [self._run(sample) for sample in self.samples]
        self.output_name: str = self._session.get_outputs()[0].name

    def unit_ms(self, seconds: float = 0.4) -> float:
        """T: the median time at batch 1 on all cores, as the machine is now."""
        times_s = []
        until_s = perf_counter() + seconds
        samples = cycle(Random(0).sample(self.samples, len(self.samples)))
        with on_first_core():
            while (start_s := perf_counter()) < until_s:
                self._run(next(samples))
                times_s.append(perf_counter() - start_s)
        return 1000 * statistics.median(times_s)

    def requests(
        self, address: wire.Address, parameters: wire.Parameters, name: str | None = None
    ) -> list[wire.EncodedRequest]:
        return [wire.infer(address, name or self.model, s, parameters) for s in self.samples]

    def check(
        self,
        address: wire.Address,
        requests: Sequence[wire.EncodedRequest],
        tolerance: float = _TOLERANCE,
    ) -> None:
        """Sends one binary request for each sample, in order, and compares the answers."""
        for request, expected in zip(requests, self.expected, strict=True):
            answer = require_ok(ask(address, request))
            start = int(answer.headers.get(b"inference-header-content-length", 0))
            assert_close(np.frombuffer(answer.body[start:], np.float32), expected, tolerance)

    def _run(self, sample: Tensors) -> Tensor:
        return self._session.run(None, sample)[0]


def pinned_session(model: Path, *, keep_spinning: bool = False) -> ort.InferenceSession:
    """Left alone, Linux may keep two threads on one core for a second, which would double T.

    Run it inside `on_first_core`. `keep_spinning` suits runs that follow each other closely, but
    the threads then stay busy for a moment after the last one.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(CORES)
    options.add_session_config_entry("session.force_spinning_stop", "0" if keep_spinning else "1")
    if others := ";".join(str(core + 1) for core in CORES[1:]):  # it counts cores from 1
        options.add_session_config_entry("session.intra_op_thread_affinities", others)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@contextmanager
def on_first_core() -> Iterator[None]:
    os.sched_setaffinity(0, CORES[:1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def assert_close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> None:
    allowed = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(np.ravel(actual), expected.ravel(), rtol=0, atol=allowed)
