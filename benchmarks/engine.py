"""The OpenCL engine against ONNX Runtime: FP32, batch 1, the same cores, interleaved.

python -m benchmarks.engine resnet18 resnet50
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime as ort

from benchmarks.workloads import model_file
from duolane.backends.base import BuildRequest, load_now
from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.models.spec import Tensor

Run = Callable[[], Tensor]

TOLERANCE = 1e-4  # of the largest output


def time_ms(run: Run, runs: int) -> float:
    time.sleep(0.15)  # lets the threads of the engine before this one stop spinning
    run()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)


def race(engines: Mapping[str, Run], rounds: int, runs: int) -> list[dict[str, float]]:
    return [{name: time_ms(run, runs) for name, run in engines.items()} for _ in range(rounds)]


def measure(name: str, backend: OpenCLBackend, folder: Path, rounds: int) -> str:
    options = ort.SessionOptions()
    options.intra_op_num_threads = backend.target.threads
    session = ort.InferenceSession(model_file(name), options)
    (port,), output = session.get_inputs(), session.get_outputs()[0].name
    shape = (1, *(size if isinstance(size, int) else 224 for size in port.shape[1:]))
    inputs = {port.name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    backend.build(BuildRequest(model_file(name), {port.name: shape}), folder)
    runner = load_now(backend, folder)
    engines = {
        "opencl": lambda: runner.run(inputs)[output],
        "onnxruntime": lambda: session.run([output], inputs)[0],
    }
    expected = engines["onnxruntime"]()
    error = np.abs(engines["opencl"]() - expected).max() / np.abs(expected).max()
    if not error < TOLERANCE:
        raise SystemExit(f"{name}: the engine is off by {error:.1e} of the largest output.")
    results = race(engines, rounds, runs=12)
    ratios = [result["onnxruntime"] / result["opencl"] for result in results]
    times = ", ".join(f"{key} {median(r[key] for r in results):.2f} ms" for key in engines)
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    return f"{name}: {times}; {median(ratios):.2f}x ({spread}); error {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        devices.configure(threads, Path(scratch))
        backend = OpenCLBackend(devices.list_devices()[0], threads=threads, cache_dir=Path(scratch))
        for name in arguments.models:
            print(measure(name, backend, Path(tempfile.mkdtemp(dir=scratch)), arguments.rounds))


if __name__ == "__main__":
    main()
