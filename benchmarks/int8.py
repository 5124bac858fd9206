"""INT8 on the OpenCL engine against ONNX Runtime and OpenVINO: batch 1, the same cores, in turns.

Every INT8 engine runs the same QDQ file, and its answers are checked first.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import tempfile
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization

from benchmarks import energy
from benchmarks.engine import OPENVINO, Run, open_peer, openvino, sample_inputs
from benchmarks.figures import Figures, flags, in_turn
from benchmarks.workloads import model_file
from duolane.backends.base import BuildRequest, load_now
from duolane.backends.inspection.reference import reference_for
from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.probe import find_dot
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensors
from duolane.server.build.jobs.quantize import int8_model

OURS = "OpenCL INT8"
SAMPLES = 8


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Tensors]) -> None:
        self._left = iter(samples)

    def get_next(self) -> Tensors | None:
        return next(self._left, None)


def quantized(name: str, inputs: Tensors, quantizer: str) -> Path:
    """Calibrated on noise, like the inputs that are timed. No engine's speed depends on either."""
    source = model_file(name)
    path = source.with_suffix(f".{quantizer}.int8.onnx")
    if not path.exists():
        random, staged = np.random.default_rng(1), path.with_suffix(".partial")
        samples = [
            {name: random.standard_normal(x.shape, x.dtype) for name, x in inputs.items()}
            for _ in range(SAMPLES)
        ]
        if quantizer == "duolane":
            staged.write_bytes(int8_model(onnx.load(source), samples).SerializeToString())
        else:
            quantization.quant_pre_process(source, staged, skip_symbolic_shape=True)
            quantization.quantize_static(staged, staged, Samples(samples))
        staged.replace(path)
    return path


def check(engines: Mapping[str, Run], model: Path, inputs: Tensors, figures: Figures) -> None:
    """A peer that is off is still timed, since its users would run it so."""
    reference = reference_for(onnx.load(model), inputs, 1)
    for engine in (name for name in engines if name.endswith("INT8")):
        outputs = dict(zip(reference.outputs, engines[engine](), strict=True))
        if problem := difference(reference.outputs, outputs, reference.slack):
            if engine == OURS:
                raise SystemExit(f"{engine} is wrong on {model.name}: {problem}.")
            figures.note(f"{engine} is wrong on {model.name}: {problem}.")


def timed(run: Run, seconds: float, counters: Sequence[energy.Counter]) -> dict[str, float]:
    time.sleep(0.15)  # lets the threads of the engine before this one stop spinning
    run()
    starts, cpu_s, times_s = [each.joules() for each in counters], time.process_time(), []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times_s) < 5:
        run()
        times_s.append(time.perf_counter() - start)
    figures = {"ms": 1e3 * median(times_s), "images/s": len(times_s) / sum(times_s)}
    if joules := sum(each.since(start) for each, start in zip(counters, starts, strict=True)):
        return figures | {"images/J": len(times_s) / joules}
    return figures | {"CPU-s per 1,000 images": 1e3 * (time.process_time() - cpu_s) / len(times_s)}


def engines_for(
    name: str, backend: OpenCLBackend, arguments: Namespace, figures: Figures, stack: ExitStack
) -> dict[str, Run]:
    threads, floats = len(os.sched_getaffinity(0)), model_file(name)
    session = open_peer(floats, threads)
    inputs, outputs = sample_inputs(session, 0), [port.name for port in session.get_outputs()]
    integers = quantized(name, inputs, arguments.quantizer)

    def ours(model: Path) -> Run:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend.build(BuildRequest(model, {name: x.shape for name, x in inputs.items()}), folder)
        runner = stack.enter_context(closing(load_now(backend, folder)))
        return lambda: list(map(runner.run(inputs).__getitem__, outputs))

    engines: dict[str, Run] = {
        OURS: ours(integers),
        "OpenCL FP32": ours(floats),
        "ONNX Runtime FP32": partial(session.run, outputs, inputs),
        "ONNX Runtime INT8": partial(open_peer(integers, threads).run, outputs, inputs),
    }
    if OPENVINO.exists():
        engines["OpenVINO INT8"] = openvino(integers, inputs, outputs, threads)
    check(engines, integers, inputs, figures)
    return engines


def main() -> None:
    parser = flags("int8", __doc__, rounds=7, seconds=0.3)
    parser.add_argument("models", nargs="*", default=("resnet18", "resnet50", "googlenet"))
    parser.add_argument(
        "--quantizer",
        choices=("duolane", "onnxruntime"),
        default="duolane",
        help="which makes the QDQ file, with its defaults",
    )
    parser.add_argument("--device", type=int, default=0, help="its number among OpenCL's")
    arguments, threads = parser.parse_args(), len(os.sched_getaffinity(0))
    figures = Figures(arguments.json, "Model", "Engine")
    devices.configure(threads, cache := arguments.data_dir / "int8")
    device = devices.list_devices()[arguments.device]
    backend = OpenCLBackend(device, threads=threads, cache_dir=cache)
    dot = find_dot(backend.driver, backend.target)
    figures.note(
        f"{device.name}, {threads} threads, {dot} dot products; ONNX Runtime {ort.__version__}."
    )
    counters = [*energy.rapl(), *energy.nvml(device.hardware.removeprefix("pci:"))]
    figures.note(
        f"Energy is that of {', '.join(each.name for each in counters)}, whatever else they ran."
        if counters
        else "No energy counter (RAPL or NVML) can be read here, so CPU time stands in for energy."
    )
    if not OPENVINO.exists():
        figures.note("OpenVINO is left out: `make openvino` installs it.")
    for name in arguments.models:
        with ExitStack() as stack:
            engines = engines_for(name, backend, arguments, figures, stack)
            for round_ in range(arguments.rounds):
                order = in_turn(engines, round_)
                results = {key: timed(engines[key], arguments.seconds, counters) for key in order}
                for key in engines:
                    ratio = results[key]["ms"] / results[OURS]["ms"]
                    figures.add((name, key), {**results[key], f"times {OURS}'s": ratio})
    print(figures.markdown())


if __name__ == "__main__":
    main()
