"""The OpenCL engine against ONNX Runtime and OpenVINO: FP32, batch 1, the same cores, interleaved.

python -m benchmarks.engine resnet18 minilm:16 --tune 30
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.peak import peak_meter
from benchmarks.timing import TOLERANCE, time_ms
from benchmarks.workloads import model_file
from duolane.backends.base import BuildRequest, load_now
from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.models.spec import Tensor, Tensors

Run = Callable[[], list[Tensor]]

MODELS = ("resnet18", "resnet50", "googlenet", "squeezenet", "ultraface", "minilm:16", "minilm:128")
OPENVINO = Path(__file__).parent / ".peers/openvino"


def sample_inputs(session: ort.InferenceSession, tokens: int) -> Tensors:
    random, inputs = np.random.default_rng(0), {}
    for port in session.get_inputs():
        if port.name == "input_ids":
            inputs[port.name] = random.integers(1000, 20000, (1, tokens))
        elif tokens:
            inputs[port.name] = np.full((1, tokens), port.name == "attention_mask", np.int64)
        else:
            shape = (1, *(size if isinstance(size, int) else 224 for size in port.shape[1:]))
            inputs[port.name] = random.standard_normal(shape, np.float32)
    return inputs


def open_peer(model: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(model, options)


def openvino_request(model: Path, shapes: Mapping[str, Sequence[int]], threads: int) -> Any:
    """A size of -1 stays variable."""
    sys.path.append(str(OPENVINO))
    import openvino as ov

    core = ov.Core()
    network = core.read_model(model)
    network.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 where the processor has it
    }
    return core.compile_model(network, "CPU", settings).create_infer_request()


def openvino(model: Path, inputs: Tensors, outputs: list[str], threads: int) -> Run:
    request = openvino_request(model, {name: x.shape for name, x in inputs.items()}, threads)

    def run() -> list[Tensor]:
        results = request.infer(inputs, share_inputs=True)
        return [results[name] for name in outputs]

    return run


def check(engines: Mapping[str, Run]) -> float:
    """Stop if any engine is wrong. Returns the OpenCL engine's error."""
    expected, errors = engines["onnxruntime"](), {}
    for name, run in engines.items():
        pairs = zip(run(), expected, strict=True)
        errors[name] = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
        if not errors[name] < TOLERANCE:
            raise SystemExit(f"{name} is off by {errors[name]:.1e} of the largest output.")
    return errors["opencl"]


def measure(case: str, backend: OpenCLBackend, folder: Path, arguments: argparse.Namespace) -> str:
    name, _, tokens = case.partition(":")
    model, threads = model_file(name), backend.target.threads
    session = open_peer(model, threads)
    inputs = sample_inputs(session, int(tokens or 0))
    outputs = [port.name for port in session.get_outputs()]
    shapes = {name: value.shape for name, value in inputs.items()}
    start = time.perf_counter()
    report = backend.build(BuildRequest(model, shapes, tune_s=arguments.tune), folder)
    build_s = time.perf_counter() - start
    with closing(load_now(backend, folder)) as runner:
        engines = {
            "opencl": lambda: list(map(runner.run(inputs).__getitem__, outputs)),
            "onnxruntime": lambda: session.run(outputs, inputs),
        }
        if OPENVINO.exists():
            engines["openvino"] = openvino(model, inputs, outputs, threads)
        error, peak_gflops = check(engines), peak_meter(backend)
        rounds, peaks = [], []
        for _ in range(arguments.rounds):
            rounds.append({key: time_ms(run, arguments.gap / 1e3) for key, run in engines.items()})
            time.sleep(0.05)
            peaks.append(peak_gflops())
        flops = sum(launch.flops for launch in runner.plan.launches)

    times = {key: median(result[key] for result in rounds) for key in engines}
    peer = min(list(times)[1:], key=times.__getitem__)
    ratios = [result[peer] / result["opencl"] for result in rounds]
    return (
        f"{case}: {', '.join(f'{key} {ms:.2f} ms' for key, ms in times.items())}; "
        f"{median(ratios):.2f}x {peer} ({min(ratios):.2f}-{max(ratios):.2f}); "
        f"{flops / times['opencl'] / 1e6 / max(peaks):.0%} of {max(peaks):.0f} GFLOP/s; "
        f"error {error:.0e}; built in {build_s:.1f} s; {report.activation_bytes / 2**20:.1f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="NAME, or NAME:TOKENS")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tune", type=float, default=0, help="seconds of tuning for each model")
    parser.add_argument("--gap", type=float, default=0, help="idle milliseconds before each run")
    parser.add_argument("--cache", type=Path, help="keep programs and tuning here between calls")
    arguments = parser.parse_args()
    if not OPENVINO.exists():
        print("OpenVINO is left out: `make openvino` installs it.")
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        devices.configure(threads, cache)
        device = next(device for device in devices.list_devices() if device.kind == "cpu")
        backend = OpenCLBackend(device, threads=threads, cache_dir=cache)
        for case in arguments.models:
            try:
                line = measure(case, backend, Path(tempfile.mkdtemp(dir=scratch)), arguments)
            except FileNotFoundError as missing:
                line = f"{case}: skipped. {missing}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
