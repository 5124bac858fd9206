"""Tests whether requests can share a batch, by running it. Declared shapes are often wrong."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from duolane.backends.base import Runner
from duolane.backends.sequences import LENGTHS, Packing, can_pad, run_sorted
from duolane.models.errors import BadInput, DuolaneError
from duolane.models.processing.compare import ROUNDING, difference, largest
from duolane.models.processing.synthetic import is_mask
from duolane.models.spec import VARIABLE, ModelSpec, Tensors
from duolane.server.build.jobs.sampling import Sampler
from duolane.server.execution.batching import Batching, merge, split

# Anything computed across rows, such as a quantization range, then shows in the small ones.
MAGNITUDES = (1, 100, 0.01, 10, 1)

# Two sizes, so that an output of fixed size cannot pass for a batch axis by accident.
GROUPS = ((0, 1, 2, 3, 4), (4, 2, 0))

# These spread even through a weight of zero, and so expose any dependence between rows.
NON_FINITE = (np.nan, np.inf, -np.inf)

NUDGE = 1e-3  # of each input value, to learn how far rounding alone moves the outputs
MARGIN, MOST_NOISE = 3, 0.25  # times that, up to this share of an output's largest value


def prove_batching(spec: ModelSpec, runner: Runner, sampler: Sampler) -> Batching:
    if reason := _ruled_out(spec):
        return Batching(False, reason)
    rows = [{name: x[:1] for name, x in sampler(i).items()} for i in range(len(MAGNITUDES))]
    try:
        problem = _prove_rows(spec, runner, rows)
    except DuolaneError as error:
        problem = f"a trial batch failed: {error}"
    if problem:
        return Batching(False, problem)
    return Batching(True, "solo and batched outputs agree")


def _ruled_out(spec: ModelSpec) -> str | None:
    if not spec.inputs:
        return "the model has no inputs"
    for tensor in spec.inputs:
        if tensor.shape == ():
            return f"input {tensor.name!r} is a scalar"
        if tensor.shape and tensor.shape[0] != VARIABLE:
            return f"the first axis of input {tensor.name!r} is fixed at {tensor.shape[0]}"
    if spec.quantizes_dynamically:  # its effect can be too small to see, and still be there
        return "dynamic quantization takes its range from all rows of a batch"
    return None


def _prove_rows(spec: ModelSpec, runner: Runner, plain: Sequence[Tensors]) -> str | None:
    # Outputs that are NaN agree whatever happens, so milder inputs are tried until there are none.
    for signed, spread in ((True, 1.0), (False, 1.0), (False, 0.25), (True, 0.0)):
        rows = [_scaled(row, m**spread, signed) for row, m in zip(plain, MAGNITUDES, strict=True)]
        solo = [runner.run(row) for row in rows]
        if all(np.isfinite(x).all() for run in solo for x in run.values() if x.dtype.kind == "f"):
            break
    else:
        return "trial inputs give outputs that are not finite; upload `samples`"
    if all(difference(rows[0], row) is None for row in rows):
        return "the trial inputs are all alike; upload several `samples`"
    for name, output in solo[0].items():
        if output.shape[:1] != (1,):
            return f"output {name!r} has no batch axis"
    for group in GROUPS:
        members = [rows[i] for i in group]
        outputs = runner.run(merge(members))
        for name, output in outputs.items():
            if output.shape[:1] != (len(group),):
                return f"output {name!r} has no batch axis"
        answers = split(outputs, members)
        for i, answer in zip(group, answers, strict=True):
            # A tiny row may span only a quantization step, so the first row's noise counts too.
            if problem := _beyond_rounding(spec, runner, (rows[0], rows[i]), solo[i], answer):
                return f"rows affect each other: in a batch, {problem}"
    return _prove_neighbours(runner, rows)


def _prove_neighbours(runner: Runner, rows: Sequence[Tensors]) -> str | None:
    """Check that a row's result does not depend on the other rows of its batch.

    Its position and the batch's size are fixed, so not even a quantized model needs a tolerance.
    """
    row = rows[0]
    alone = split(runner.run(merge([row] * 3)), [row] * 3)[1]
    for other in (*rows[1:], *(_filled(row, value) for value in NON_FINITE)):
        members = [other, row, other]
        try:
            outputs = runner.run(merge(members))
        except BadInput:  # an error is no wrong answer
            continue
        for name, output in outputs.items():
            if output.shape[:1] != (len(members),):
                return f"output {name!r} has no batch axis"
        if problem := difference(alone, split(outputs, members)[1]):
            return f"rows affect each other: beside another row, {problem}"
    return None


def _beyond_rounding(
    spec: ModelSpec, runner: Runner, rows: Sequence[Tensors], solo: Tensors, answer: Tensors
) -> str | None:
    """How `answer` differs from `solo`, by more than rounding does on any of these `rows`."""
    if not difference(solo, answer):
        return None
    noises = [_noise(spec, runner, row) for row in rows]
    return difference(solo, answer, {n: max(each.get(n, 0) for each in noises) for n in solo})


def _noise(spec: ModelSpec, runner: Runner, row: Tensors) -> dict[str, float]:
    """How far each output may move when a batch is summed in another order.

    In a quantized model that tips a rounding now and then, and the layers after it spread that.
    Moving the inputs a little shows how far.
    """
    nudged = [runner.run(_scaled(row, 1 + sign * NUDGE, True)) for sign in (1, -1)]
    least, slack = ROUNDING[4 if spec.precision == "fp32" else 2], {}
    for name, output in runner.run(row).items():
        others = [run[name] for run in nudged if run[name].shape == output.shape]
        if output.dtype.kind == "f":
            noise, size = max((largest(x - output) for x in others), default=0), largest(output)
        elif output.dtype.kind != "O" and output.size:  # as the share of its values that changed
            noise, size = max((float(np.mean(x != output)) for x in others), default=0), 1
        else:
            continue
        slack[name] = min(max(MARGIN * noise, least * size), MOST_NOISE * size)
    return slack


def _filled(row: Tensors, value: float) -> Tensors:
    return {name: np.full_like(x, value) if x.dtype.kind == "f" else x for name, x in row.items()}


def _scaled(row: Tensors, magnitude: float, signed: bool) -> Tensors:
    return {
        name: ((x if signed else np.abs(x)) * magnitude).astype(x.dtype)
        if x.dtype.kind == "f" and not is_mask(name)
        else x
        for name, x in row.items()
    }


def prove_padding(
    spec: ModelSpec, runner: Runner, sampler: Sampler, packing: Packing
) -> Packing | None:
    """`packing` with its mask, if the model has one that provably hides padding."""
    masks = [
        name for name in packing.inputs if name.lower().endswith(("attention_mask", "input_mask"))
    ]
    rows = [{name: x[:1] for name, x in sampler(i).items()} for i in range(3)]
    if len(masks) != 1 or rows[0][masks[0]].ndim != 2 or (full := rows[0][masks[0]].shape[1]) < 4:
        return None
    padded, lengths = (
        replace(packing, mask=masks[0], is_batchable=True),
        (full // 3, full - 1, full),
    )
    members = [padded.take(row, [0], length) for row, length in zip(rows, lengths, strict=True)]
    zeroed = padded.join(members)
    if not can_pad(zeroed, padded):
        return None
    unzeroed = {**merge(rows), masks[0]: zeroed[masks[0]], LENGTHS: zeroed[LENGTHS]}
    try:
        solo = [runner.run(member) for member in members]
        answers, others = (
            padded.split(run_sorted(runner.run, x, padded, spare_tokens=3 * full), members)
            for x in (zeroed, unzeroed)
        )
        if any(map(difference, answers, others)):
            return None
        if any(map(partial(_beyond_rounding, spec, runner, members), solo, answers)):
            return None
    except DuolaneError:
        return None
    return padded
