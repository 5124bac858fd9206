"""ONNX's own node tests, on the OpenCL engine alone: nothing here can fall back to the host."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.graph.composites import COMPOSITES
from duolane.backends.graph.importer import import_model
from duolane.backends.opencl.compiler.families import FAMILIES, obstacles
from duolane.backends.opencl.plan import Target
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensor, Tensors
from tests.backends.engine import Engine

CLAIMED = sorted(op for op in {*FAMILIES["cpu"], *COMPOSITES} if onnx.defs.has(op))

# The tests pass these inputs at run time. A plan has fixed shapes and packed weights, so here
# they are constants.
ARGUMENTS: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"), (1,)),
    **{op: (1,) for op in CLAIMED if op.startswith("Reduce")},
    **dict.fromkeys(("Conv", "ConvTranspose"), (1, 2)),
    "Dropout": (2,),
    "MatMulInteger": (1, 3),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Upsample": (1,),
}

_ANY_CPU = Target("cpu", lanes=8, registers=16, threads=2, max_buffer_bytes=1 << 30)
_CASES_PER_PROGRAM = 50


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    model: onnx.ModelProto  # its tensors' names begin with the case's, so that cases can be merged
    feeds: Tensors
    expected: Tensors
    rtol: float
    atol: float

    @property
    def opset(self) -> int:
        return self.model.opset_import[0].version

    @cached_property
    def declined(self) -> str | None:
        """The compiler's reason, if it does not take this case."""
        try:
            graph = import_model(self.model, {name: v.shape for name, v in self.feeds.items()})
        except UnsupportedModel:
            return "an input is not a tensor"
        assert graph.nodes, f"{self.name} was folded away, and would test no kernel"
        reasons = obstacles(graph, _ANY_CPU).values()
        return next((reason.partition(": ")[2] for reason in reasons), None)


@cache
def all_cases() -> list[Case]:
    """Every test that consists of one node of a claimed operator."""
    with warnings.catch_warnings(action="ignore"):  # some overflow on purpose
        tests = collect_testcases()
    return [
        _case(test)
        for test in tests
        if len(nodes := test.model.graph.node) == 1
        and nodes[0].op_type in CLAIMED
        and "_expanded" not in test.name
    ]


def failures(cases: Iterable[Case], engine: Engine) -> dict[str, str]:
    """What went wrong in each case that failed, by its name."""
    found = {}
    for batch in _batches(cases):
        results = _run(batch, engine)
        for case in batch:
            try:
                for name, wanted in case.expected.items():
                    np.testing.assert_allclose(
                        results[name], wanted, case.rtol, case.atol, strict=True
                    )
            except AssertionError as error:
                found[case.name] = str(error)
    return found


def _case(test: TestCase) -> Case:
    model = compose.add_prefix(test.model, f"{test.name}/")
    graph, ((inputs, outputs),) = model.graph, test.data_sets
    (node,) = graph.node
    feeds = {port.name: _array(value) for port, value in zip(graph.input, inputs, strict=True)}
    fixed = [name for i, name in enumerate(node.input) if i in ARGUMENTS.get(node.op_type, ())]
    for port in [port for port in graph.input if port.name in fixed]:
        graph.initializer.append(numpy_helper.from_array(feeds.pop(port.name), port.name))
        graph.input.remove(port)
    expected = {port.name: _array(value) for port, value in zip(graph.output, outputs, strict=True)}
    return Case(test.name, node.op_type, model, feeds, expected, test.rtol, test.atol)


def _array(value: object) -> Tensor:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.array(value, object if isinstance(value, list) else None)


def _batches(cases: Iterable[Case]) -> Iterator[list[Case]]:
    for _, group in groupby(sorted(cases, key=lambda case: case.opset), lambda case: case.opset):
        alike = list(group)
        for start in range(0, len(alike), _CASES_PER_PROGRAM):
            yield alike[start : start + _CASES_PER_PROGRAM]


def _run(batch: Sequence[Case], engine: Engine) -> Tensors:
    graph = onnx.GraphProto()
    for case in batch:
        graph.MergeFrom(case.model.graph)
    feeds = {name: value for case in batch for name, value in case.feeds.items()}
    folder = Path(mkdtemp(dir=engine.scratch))
    model = helper.make_model(graph, opset_imports=batch[0].model.opset_import)
    onnx.save(model, path := folder.with_suffix(".onnx"))
    engine.backend.build(BuildRequest(path, {name: v.shape for name, v in feeds.items()}), folder)
    with closing(load_now(engine.backend, folder)) as runner:
        return runner.run(feeds)
