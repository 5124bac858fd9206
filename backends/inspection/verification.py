"""Finds the first layer at which the engine departs from ONNX Runtime.

A layer is a tensor of the model that survives fusion. Asking for those as outputs changes no
fusion, so the kernels that are checked are those that serve.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import onnx

from duolane.backends.base import load_now
from duolane.backends.inspection.subjects import Subject
from duolane.backends.opencl.compiler.graph import Graph
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensor, Tensors

_BYTES_AT_ONCE = 256 << 20  # of layers, since each must stay in memory until it is compared


@dataclass(frozen=True, slots=True)
class Check:
    tensor: str
    operators: tuple[str, ...]  # none for an output of the plan as it is served
    error: float  # as a share of the tensor's largest value
    difference: str | None  # None if rounding explains the error


def verify(subject: Subject, inputs: Tensors) -> list[Check]:
    """In running order. If anything differs, the last check is the first that does."""
    checks = []
    for check in _checks(subject, inputs):
        checks.append(check)
        if check.difference:
            break
    return checks


def _checks(subject: Subject, inputs: Tensors) -> Iterator[Check]:
    for graph in (part.graph for part in subject.partition.parts if part.on_device):
        layers = subject.layers(graph)
        known = {name for node in graph.nodes for name in node.outputs if name in graph.types}
        for names in _in_batches([name for name in layers if name in known], graph):
            # Each part starts from the reference's tensors, so that it answers only for itself.
            expected = _reference(subject, inputs, (*graph.inputs, *names))
            actual = _on_device(subject, replace(graph, outputs=names), expected)
            yield from (_check(name, layers[name], expected[name], actual[name]) for name in names)
    # Only the served plan reuses memory, runs in tiles and hands tensors between its parts.
    actual = subject.runner.run(inputs)
    expected = _reference(subject, inputs, actual)
    yield from (_check(name, (), expected[name], actual[name]) for name in actual)


def _in_batches(names: Sequence[str], graph: Graph) -> Iterator[tuple[str, ...]]:
    batch: list[str] = []
    size_bytes = 0
    for name in names:
        batch.append(name)
        size_bytes += prod(graph.shape(name)) * graph.types[name].dtype.itemsize
        if size_bytes >= _BYTES_AT_ONCE or name == names[-1]:
            yield tuple(batch)
            batch, size_bytes = [], 0


def _reference(subject: Subject, inputs: Tensors, names: Iterable[str]) -> Tensors:
    model = onnx.ModelProto()
    model.CopyFrom(subject.model)
    present = {*inputs, *(value.name for value in model.graph.output)}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in present)
    with closing(SessionRunner(open_session(model.SerializeToString(), threads=1))) as runner:
        return {**inputs, **runner.run(inputs)}


def _on_device(subject: Subject, graph: Graph, inputs: Tensors) -> Tensors:
    engine = subject.backend.engine
    request = replace(subject.request, memory_budget_bytes=None, tune_s=0)
    with tempfile.TemporaryDirectory() as folder:
        engine.builder.build_graph(graph, request, Path(folder))
        with closing(load_now(engine, Path(folder))) as runner:
            return runner.run(inputs)


def _check(name: str, operators: tuple[str, ...], expected: Tensor, actual: Tensor) -> Check:
    error = 0.0
    if expected.dtype.kind == "f" and actual.shape == expected.shape:
        finite = np.isfinite(expected)
        largest = float(np.abs(expected[finite]).max(initial=0))
        error = float(np.abs(actual[finite] - expected[finite]).max(initial=0)) / (largest or 1)
    return Check(name, operators, error, difference({name: expected}, {name: actual}))
