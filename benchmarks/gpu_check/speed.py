"""Tunes each network's plans, and times them beside the other engines, in one process."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

import msgspec
import onnxruntime as ort

from benchmarks import energy as counters
from benchmarks.figures import in_turn
from benchmarks.gpu_check.machine import catalog, kernel_device, session_device
from benchmarks.gpu_check.models import Answers, file_of, inputs_of
from benchmarks.gpu_check.networks import ENCODERS, PLACES
from benchmarks.gpu_check.steps import (
    AHEAD,
    BATCH,
    GOOGLENET_MS,
    RIGHT,
    TITLES,
    UNDER_MS,
    Lacking,
    Setup,
)
from benchmarks.timing import TOLERANCE, time_ms
from duolane.backends.base import load_now
from duolane.backends.ort.session import CPU, CUDA
from duolane.backends.sequences import Packing
from duolane.models.spec import VARIABLE, Tensors
from duolane.server.build.messages import Compile, Compiled, Sequences
from duolane.server.execution.batching import run_in_sizes

Engine = Callable[[Tensors], Tensors]

KERNELS, SESSION, BARE, PYTORCH = "Our kernels", "Our session", "Bare ONNX Runtime", "PyTorch"
PEERS_TOLERANCE = 1e-2  # they keep their defaults, which allow TF32
TUNING_BUILDS = 2  # about how many builds' time it takes to begin tuning and to use its results
ROUNDS = 5
ENERGY_S = 2  # NVML's counter moves about ten times a second


def build(setup: Setup, name: str, rows: int) -> None:
    """Untuned first, so that there is a plan to time however slow the driver's compiler is."""
    started_s = time.monotonic()
    _compile(setup, name, rows, tune_s=0)
    build_s = time.monotonic() - started_s
    tune_s = setup.seconds - (1 + TUNING_BUILDS) * build_s
    if not setup.gpu:  # each candidate has to be compiled, so a rehearsal tunes only one plan
        tune_s = 0.1 if (name, rows) == ("resnet50", 1) else 0
    if tune_s > 0:
        _compile(setup, name, rows, tune_s)
    elif setup.gpu:
        raise Lacking(f"Building took {build_s:.0f} s, so it is timed untuned. See --minutes.")


def _compile(setup: Setup, name: str, rows: int, tune_s: float) -> None:
    """As the server does for the latency lane, or for batches, with its checks of every layer."""
    device, file, row = kernel_device(setup), file_of(setup, name), inputs_of(setup, name, 1)

    from duolane.server.build.jobs.compile import compile_plan  # it needs pyopencl

    sequences = None
    if name == "encoder":
        outputs = {"output": (1, VARIABLE, ENCODERS[not setup.gpu][1])}
        sequences = Sequences(
            Packing(tuple(row), outputs, "attention_mask", True, True), PLACES, True
        )
    job = Compile(
        model=str(file),
        device=device,
        compiler=catalog(setup).compiler(device).fingerprint,
        shapes={key: tensor.shape for key, tensor in row.items()},
        sample=None,
        host_nodes=(),
        memory_budget_bytes=None,
        tune_s=tune_s,
        is_first=rows == 1,
        sequences=sequences,
        wants_rows=rows > 1,
    )
    staged, folder = Path(mkdtemp(dir=setup.scratch)), _folder(setup, name, rows)
    compiled = compile_plan(job, staged, catalog(setup))
    (staged / "compiled.json").write_bytes(msgspec.json.encode(compiled))
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def compare(setup: Setup, name: str) -> None:
    title, answers = TITLES[name], Answers(setup, name, BATCH)
    engines = _others(setup, name)
    for rows in (1, BATCH):
        label, inputs = f"{title}, batch {rows}", inputs_of(setup, name, rows)
        right = _checked(setup, label, _kernels(setup, name, rows) | engines, inputs, answers)
        rounds = []
        for round_ in range(ROUNDS if setup.gpu else 1):
            turns = in_turn(right, round_) if right else ()
            rounds.append({key: time_ms(partial(right[key], inputs), 0, 0.1) for key in turns})
        times = {key: median(each[key] for each in rounds) for key in right}
        setup.note(f"{label}, ms", "; ".join(f"{key} {ms:.3g}" for key, ms in times.items()))
        if rows > 1:
            continue
        if name == "googlenet":
            with setup.attempt(label, UNDER_MS):
                _need(times, KERNELS)
                ms = times[KERNELS]
                setup.race(label, f"Our kernels take {ms:.3g} ms", UNDER_MS, ms < GOOGLENET_MS)
        with setup.attempt(label, AHEAD):
            _need(times, KERNELS, PYTORCH)
            ratios = [each[PYTORCH] / each[KERNELS] for each in rounds]
            told = f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})"
            setup.race(label, told, AHEAD, median(ratios) > 1)


def energy(setup: Setup) -> None:
    """Of the whole card, idle power included, on GoogLeNet in batches."""
    address = (setup.hardware or "").removeprefix("pci:")
    meters = list(counters.nvml(address) if setup.gpu else counters.rapl())
    inputs, told = inputs_of(setup, "googlenet", BATCH), []
    for key, run in (_kernels(setup, "googlenet", BATCH) | _others(setup, "googlenet")).items():
        with setup.attempt(f"Images per joule, {key}"):
            run(inputs)
            before, started_s, images = [each.joules() for each in meters], time.monotonic(), 0
            while (seconds := time.monotonic() - started_s) < (ENERGY_S if setup.gpu else 0.1):
                images += len(run(inputs)["output"])
            joules = sum(map(counters.Counter.since, meters, before))
            figure = f"{images / joules:.3g} at {joules / seconds:.0f} W" if joules else "unknown"
            told.append(f"{key} {figure} ({images / seconds:,.0f} images/s)")
    source = ", ".join(each.name for each in meters) or "no counter can be read"
    setup.note(f"GoogLeNet, batch {BATCH}, images per joule ({source})", "; ".join(told))


def _checked(
    setup: Setup, label: str, engines: dict[str, Engine], inputs: Tensors, answers: Answers
) -> dict[str, Engine]:
    """The engines that answer as ONNX Runtime does on the CPU."""
    errors, rows = {}, len(next(iter(inputs.values())))
    for key, run in engines.items():
        with setup.attempt(f"{label}, {key}", RIGHT):
            run(inputs)  # the second run meets whatever the first has left behind
            errors[key] = answers.error(run(inputs), rows)
    most = {BARE: PEERS_TOLERANCE, PYTORCH: PEERS_TOLERANCE}
    right = {key: engines[key] for key in errors if errors[key] < most.get(key, TOLERANCE)}
    if errors:
        told = "; ".join(f"{key} {error:.0e}" for key, error in errors.items())
        target = f"Ours within {TOLERANCE:.0e} of the largest output"
        setup.check(f"{label}, error", told, target, len(right) == len(errors))
    return right


def _kernels(setup: Setup, name: str, rows: int) -> dict[str, Engine]:
    """Nothing if the plan was not built, which its own step has reported."""
    folder = _folder(setup, name, rows)
    if folder.exists():
        with setup.attempt(f"{TITLES[name]}, loading the plan", RIGHT):
            compiled = msgspec.json.decode((folder / "compiled.json").read_bytes(), type=Compiled)
            if compiled.report.nodes_on_host or (rows > 1 and not compiled.reach.any_rows):
                why = (
                    " ".join(compiled.report.host_reasons)
                    or compiled.reach.reason
                    or "A row at a time"
                )
                setup.check(f"{TITLES[name]}, batch {rows}", why, "One plan takes it", False)
            runner = load_now(catalog(setup).compiler(kernel_device(setup)), folder / "plan")
            sizes = (rows if compiled.reach.any_rows else 1,)
            return {KERNELS: partial(run_in_sizes, runner, sizes=sizes)}
    return {}


def _others(setup: Setup, name: str) -> dict[str, Engine]:
    """Those that are installed. The first step has listed what is not."""
    engines: dict[str, Engine] = {}
    for key, start in ((PYTORCH, _pytorch), (SESSION, _session), (BARE, _bare)):
        with setup.attempt(f"{TITLES[name]}, {key}", RIGHT), suppress(Lacking):
            engines[key] = start(setup, name)
    return engines


def _pytorch(setup: Setup, name: str) -> Engine:
    if not find_spec("torch"):
        raise Lacking
    from benchmarks.gpu_check.torch_layers import in_pytorch

    return in_pytorch(name, is_small=not setup.gpu)


def _session(setup: Setup, name: str) -> Engine:
    return load_now(catalog(setup).open(session_device(setup)), file_of(setup, name)).run


def _bare(setup: Setup, name: str) -> Engine:
    providers = (CUDA, *CPU) if session_device(setup).kind == "gpu" else CPU
    session = ort.InferenceSession(file_of(setup, name), providers=providers)
    return lambda inputs: {"output": session.run(None, inputs)[0]}


def _need(times: dict[str, float], *keys: str) -> None:
    if missing := [key for key in keys if key not in times]:
        raise Lacking(f"Not timed: {', '.join(missing)}.")


def _folder(setup: Setup, name: str, rows: int) -> Path:
    return setup.scratch / f"{name}-{rows}"
