"""Checks the kernels against ONNX Runtime on the CPU, and what the CUDA lane assumes of CUDA."""

import time
from contextlib import closing
from statistics import median

import numpy as np
import onnx

from benchmarks.gpu_check.machine import THREADS, catalog, kernel_device, session_device
from benchmarks.gpu_check.models import Answers, file_of, inputs_of
from benchmarks.gpu_check.networks import WORDS, sample
from benchmarks.gpu_check.onnx_layers import as_onnx
from benchmarks.gpu_check.steps import BATCH, RIGHT, Setup
from duolane.backends.base import Backend, Runner, WarmingRunner, load_now
from duolane.models.errors import BadInput, OutOfMemory, TooLarge
from duolane.models.quantize.half import half_model
from duolane.models.quantize.network import Network
from duolane.models.spec import Tensors

MOST_SLOWDOWN = 1.5  # a rebuilt plan makes a run over ten times as slow
FP16_TOLERANCE = 2e-2
# Each has a family, a type of weights, and whether they are quantized.
DECODERS = ("llama", "bfloat16", False), ("gpt2", "float16", False), ("qwen2", "float32", True)


def kernels(setup: Setup) -> None:
    """The graphs of the engine's own tests: every family of operators, in awkward shapes."""
    device = kernel_device(setup)

    from duolane.backends.opencl.backend import OpenCLBackend
    from tests.backends.engine import Engine
    from tests.backends.opencl.card_checks import card_checks

    backend = OpenCLBackend(device, threads=THREADS, cache_dir=catalog(setup).cache_dir)
    checks = card_checks(Engine(backend, setup.scratch))
    if not setup.gpu:  # the tests run them all on the CPU
        checks = {name: checks[name] for name in ("whole_quotients", "odd lookup")}
    right = []
    for name, check in checks.items():
        with setup.attempt(f"Kernels, {name}", RIGHT):
            check()
            right.append(name)
    told = f"{len(right)} of {len(checks)} graphs agree with ONNX Runtime"
    setup.check("Kernels", told, RIGHT, len(right) == len(checks))


def decoders(setup: Setup) -> None:
    """Tiny language models. A build fails unless its logits are those of ONNX Runtime."""
    device = kernel_device(setup)

    from duolane.backends.generators import ProvedDecoderBackend
    from tests.backends import generating

    backend = ProvedDecoderBackend(device, threads=THREADS, cache_dir=catalog(setup).cache_dir)
    sequences = generating.random_sequences(130, 17, 1, 64)
    for family, dtype, is_int8 in DECODERS if setup.gpu else DECODERS[:1]:
        name = f"Language model, {family} in {'int8' if is_int8 else dtype}"
        with setup.attempt(name, RIGHT):
            file = generating.decoder_file(setup.scratch, family, dtype, int8=is_int8)
            with generating.generator_of(backend, device, file) as (generator, _):
                logits = generating.alone(generator, sequences)
                is_same = np.array_equal(generating.in_company(generator, sequences, 0), logits)
            told = f"Right alone, and {'the same' if is_same else 'different'} in company"
            setup.check(name, told, RIGHT, is_same)


def sessions(setup: Setup) -> None:
    backend = catalog(setup).open(session_device(setup))
    for name, check in (
        ("A token id out of range", _bad_index),
        ("Batch sizes in turn", _sizes_in_turn),
        ("FP16", _half),
        ("A run past the memory budget", _past_the_budget),
    ):
        with setup.attempt(name, RIGHT):
            check(setup, backend, name)


def _bad_index(setup: Setup, backend: Backend, name: str) -> None:
    (file := setup.scratch / "small-encoder.onnx").write_bytes(
        as_onnx("encoder", is_small=True).SerializeToString()
    )
    good = sample("encoder", 1, is_small=True)
    with closing(load_now(backend, file)) as runner:
        told = _refusal(runner, good | {"input_ids": good["input_ids"] + WORDS}, BadInput)
        runner.run(good)
    setup.check(name, told or "Answered", "Refused, and the next is served", told is not None)


def _sizes_in_turn(setup: Setup, backend: Backend, name: str) -> None:
    batches = [inputs_of(setup, "googlenet", rows) for rows in (4, 2, 1)]
    with closing(load_now(backend, file_of(setup, "googlenet"))) as runner:
        if isinstance(runner, WarmingRunner):
            for batch in batches:
                list(runner.warm_up(batch))
        steady_s = sum(_seconds(runner, [batch]) for batch in batches)
        ratio = _seconds(runner, batches) / steady_s
    told = f"{ratio:.2f} times as long as each size by itself"
    setup.race(
        name, told, f"Under {MOST_SLOWDOWN}: no cuDNN plan is rebuilt", ratio < MOST_SLOWDOWN
    )


def _half(setup: Setup, backend: Backend, name: str) -> None:
    whole, half = file_of(setup, "googlenet"), setup.scratch / "half.onnx"
    onnx.save(half_model(Network(onnx.load(whole)), in_float=set()), half)
    inputs, seconds = inputs_of(setup, "googlenet", BATCH), []
    for file in (whole, half):
        with closing(load_now(backend, file)) as runner:
            outputs = runner.run(inputs)
            seconds.append(_seconds(runner, [inputs]))
    error = Answers(setup, "googlenet", BATCH).error(outputs, BATCH)
    setup.check(
        f"{name}, error", f"{error:.0e}", f"Within {FP16_TOLERANCE}", error < FP16_TOLERANCE
    )
    gain = seconds[0] / seconds[1]
    setup.race(name, f"{gain:.2f} times as fast as FP32", "Faster, on Tensor Cores", gain > 1)


def _past_the_budget(setup: Setup, backend: Backend, name: str) -> None:
    """No machine has the 4 PiB. The CPU's refusal is an OutOfMemory, which a worker rewords."""
    text = """<ir_version: 8, opset_import: ["": 17]> g (int64[1] n) => (float y) {
        zeros = ConstantOfShape(n)
        y = ReduceSum<keepdims = 0>(zeros)
    }"""
    onnx.save(onnx.parser.parse_model(text), file := setup.scratch / "greedy.onnx")
    with closing(load_now(backend, file)) as runner:
        told = _refusal(runner, {"n": np.array([1 << 50])}, TooLarge if setup.gpu else OutOfMemory)
        runner.run({"n": np.array([4])})
    setup.check(name, told or "Answered", "Refused, and the next is served", told is not None)


def _refusal(runner: Runner, inputs: Tensors, kind: type[Exception]) -> str | None:
    try:
        runner.run(inputs)
    except kind as error:
        return f"Refused: ...{str(error)[-90:]}"
    return None


def _seconds(runner: Runner, batches: list[Tensors]) -> float:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        for batch in batches:
            runner.run(batch)
        times.append(time.perf_counter() - started)
    return median(times)
