"""Finds the first layer at which the engine departs from ONNX Runtime.

A layer is a tensor of the model that survives fusion. Asking for those as outputs changes no
fusion, so the kernels that are checked are those that serve.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from duolane.backends.base import load_now
from duolane.backends.graph.contrib import MICROSOFT
from duolane.backends.graph.ir import Graph
from duolane.backends.inspection import dynamic
from duolane.backends.inspection.built_model import BuiltModel
from duolane.backends.inspection.reference import (
    Reference,
    has_low_precision,
    least_slack,
    reference_for,
    run_as_written,
)
from duolane.models.processing.compare import Slack, difference, largest
from duolane.models.spec import Tensor, Tensors

_BYTES_AT_ONCE = 256 << 20  # of layers, since each must stay in memory until it is compared
_MOST_STEPS, _RARELY = 8, 1e-3


@dataclass(frozen=True, slots=True)
class Check:
    tensor: str
    operators: tuple[str, ...]  # none for an output of the plan as it is served
    error: float  # as a share of the tensor's largest value
    difference: str | None  # None if rounding explains the error


def verify(built: BuiltModel, inputs: Tensors) -> list[Check]:
    """Check the layers in running order, and stop at the first that differs."""
    checks = []
    for check in _checks(built, inputs):
        checks.append(check)
        if check.difference:
            break
    return checks


def _checks(built: BuiltModel, inputs: Tensors) -> Iterator[Check]:
    model = built.model
    coarse = has_low_precision(model)
    for graph in (part.graph for part in built.partition.parts if part.on_device):
        layers = built.layers(graph)
        known = {name for node in graph.nodes for name in node.outputs if name in graph.types}
        every = [name for name in layers if name in known]
        cuts = [name for name in _roundings(graph) if name in layers and name in known]
        for names in _in_batches(every, graph):
            # Each part starts from the reference's tensors, so that it answers only for itself.
            wanted = {*graph.inputs, *names, *cuts}
            expected = {**inputs, **run_as_written(model, inputs, 1, wanted)}
            actual = _on_device(built, *_cut(replace(graph, outputs=names), cuts, expected))
            slack = least_slack(model, expected) if coarse else {}
            for name in names:
                check = _check(name, layers[name], expected, actual, slack)
                is_rounded = name in cuts and expected[name].dtype.kind != "f"
                yield _in_steps(check, expected[name], actual[name]) if is_rounded else check
    # Only the served plan reuses memory, runs in tiles and hands tensors between its parts.
    actual = built.runner.run(inputs)
    whole = (
        reference_for(model, inputs, 1)
        if coarse
        else Reference(run_as_written(model, inputs, 1), {})
    )
    yield from (_check(name, (), whole.outputs, actual, whole.slack) for name in actual)


def _roundings(graph: Graph) -> Iterator[str]:
    """The results of rounding to bytes, or what is rounded where those are hidden in a product."""
    for node in graph.nodes:
        if node.op in ("QuantizeLinear", dynamic.QUANTIZE):
            yield from node.outputs
        elif node.op == MICROSOFT + dynamic.PRODUCT:
            yield node.inputs[0]


def _cut(graph: Graph, cuts: Sequence[str], expected: Tensors) -> tuple[Graph, Tensors]:
    """Feed the readers of `cuts` from the reference, so that rounding errors do not accumulate."""
    substitutes = {name: graph.unused_name(f"{name}~expected") for name in cuts}
    nodes = tuple(
        replace(node, inputs=tuple(substitutes.get(name, name) for name in node.inputs))
        for node in graph.nodes
    )
    types = {**graph.types, **{new: graph.types[old] for old, new in substitutes.items()}}
    cut = replace(graph, inputs=(*graph.inputs, *substitutes.values()), nodes=nodes, types=types)
    return cut, {**expected, **{new: expected[old] for old, new in substitutes.items()}}


def _in_batches(names: Sequence[str], graph: Graph) -> Iterator[tuple[str, ...]]:
    batch: list[str] = []
    size_bytes = 0
    for name in names:
        batch.append(name)
        size_bytes += prod(graph.shape(name)) * graph.types[name].dtype.itemsize
        if size_bytes >= _BYTES_AT_ONCE or name == names[-1]:
            yield tuple(batch)
            batch, size_bytes = [], 0


def _on_device(built: BuiltModel, graph: Graph, inputs: Tensors) -> Tensors:
    engine = built.backend.engine
    request = replace(built.request, memory_budget_bytes=None, tune_s=0)
    with tempfile.TemporaryDirectory() as folder:
        engine.builder.build_graph(graph, request, Path(folder))
        with closing(load_now(engine, Path(folder))) as runner:
            return runner.run(inputs)


def _check(
    name: str,
    operators: tuple[str, ...],
    expected: Tensors,
    actual: Tensors,
    slack: Slack,
) -> Check:
    want, got, error = expected[name], actual[name], 0.0
    if (want.dtype.kind == "f" or name in slack) and got.shape == want.shape:
        finite = np.isfinite(want)
        gaps = np.abs(got[finite].astype(float) - want[finite])
        error = float(gaps.max(initial=0)) / (largest(want) or 1)
    return Check(name, operators, error, difference({name: want}, {name: got}, slack))


def _in_steps(check: Check, expected: Tensor, actual: Tensor) -> Check:
    """Accept a quantized layer that is off by one step, or rarely by a few, as rounding causes."""
    gaps = np.abs(actual.astype(int) - expected)
    if gaps.max() <= _MOST_STEPS and (gaps > 1).sum() <= 1 + _RARELY * gaps.size:
        return replace(check, difference=None)
    return check
