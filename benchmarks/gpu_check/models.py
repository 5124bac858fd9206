"""The networks as files, and the answers that ONNX Runtime gives for them on the CPU."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpu_check.machine import THREADS
from benchmarks.gpu_check.networks import sample
from benchmarks.gpu_check.onnx_layers import as_onnx
from benchmarks.gpu_check.steps import Setup
from benchmarks.workloads import model_file
from duolane.backends.ort.session import open_session
from duolane.models.spec import Tensors


def workload(name: str) -> str:
    """Its name among the benchmarks' models."""
    return f"seeded-{name}"


def file_of(setup: Setup, name: str) -> Path:
    return model_file(workload(name), partial(as_onnx, name, is_small=not setup.gpu))


def inputs_of(setup: Setup, name: str, rows: int) -> Tensors:
    return sample(name, rows, is_small=not setup.gpu)


class Answers:
    def __init__(self, setup: Setup, name: str, rows: int) -> None:
        session = open_session(file_of(setup, name), THREADS)
        (self._expected,) = session.run(None, inputs_of(setup, name, rows))

    def error(self, outputs: Tensors, rows: int) -> float:
        """In the first rows, as a share of the largest output. NaN if there is one."""
        expected, actual = self._expected[:rows], outputs["output"]
        if actual.shape != expected.shape:
            raise ValueError(f"The output has the shape {actual.shape}, not {expected.shape}.")
        return float(np.abs(actual - expected).max() / np.abs(expected).max())
