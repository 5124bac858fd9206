"""Builds a plan: compiles and tunes a graph, and writes the folder that the runtime loads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import onnx

from duolane.backends.base import BuildReport, BuildRequest
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import HALF, Graph
from duolane.backends.graph.packing.batches import batch
from duolane.backends.graph.packing.layout import SEQUENCES, PackedLayout
from duolane.backends.graph.packing.rules import pack
from duolane.backends.graph.passes import COMMON_PASSES, FUSIONS, optimize
from duolane.backends.graph.passes.quantized import may_multiply_bytes
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.graph.tiling.tiler import Fitted
from duolane.backends.opencl.compiler.cpu.tiling import ROOM_ROWS
from duolane.backends.opencl.compiler.families import NO_HALVES, obstacles
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, compile_graph, compile_within
from duolane.backends.opencl.compiler.sharing import SharedWeights
from duolane.backends.opencl.group_limits import within_group_limits
from duolane.backends.opencl.plan import Plan, Port, Target
from duolane.backends.opencl.probe import find_dot
from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.opencl.runtime.folder import REST, share_weights, write_folder
from duolane.backends.opencl.runtime.weights import SHARED
from duolane.backends.opencl.tuner import Tuner
from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import read_whole_model
from duolane.models.spec import Shapes

_SHORT_LENGTH = 3  # the second length to import at: far from the first, so that little lies beyond
_TOKENS, _SEQUENCES = 512, 128  # in one run of a packed plan. More would only spill the caches
# A GPU's plan for batches of text holds more. Its blocks are chosen for a usual batch.
_GPU_TOKENS, _USUAL_LENGTH, _USUAL_SEQUENCES = 4096, 64, 32

# A GPU's plan for other batches has about this much input in a run. A batch of 32 photos is then
# two runs, of which the second is copied while the first computes.
_RUN_BYTES = 16 << 20
_FEWEST_ROWS, _MOST_ROWS = 4, 32  # in a run
_BATCH_ARENA_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class PlanBuilder:
    driver: Driver
    target: Target
    fingerprint: str
    cache_dir: Path

    def build(self, request: BuildRequest, folder: Path) -> BuildReport:
        if request.host_nodes:
            raise UnsupportedModel("The OpenCL engine cannot leave nodes to the host.")
        model = read_whole_model(request.model)
        compiled = self.build_graph(self.imported(model, request.shapes), request, folder)
        plan = compiled.plan
        return BuildReport(len(model.graph.node), 0, (), len(plan.launches), plan.activation_bytes)

    def build_graph(self, graph: Graph, request: BuildRequest, folder: Path) -> CompiledPlan:
        """Build an imported graph, all of which must run on the device."""
        if (builder := self._with_dot(graph)) is not self:
            return builder.build_graph(graph, request, folder)
        tuner = Tuner(self.driver, self.target, self.cache_dir)
        shared = _shared(request, folder)
        fitted = self._fit(graph, request, tuner, shared)
        if request.tune_s:
            for part in fitted.graphs:
                tuner.tune(optimize(part), request.tune_s / len(fitted.graphs))
            fitted = self._fit(graph, request, tuner, shared)
        if fitted.rest:
            (folder / REST).mkdir()
            if shared:
                (folder / REST / SHARED).hardlink_to(folder / SHARED)
            self._write(fitted.rest, folder / REST)
        self._write(fitted.main, folder)
        return fitted.main

    def build_packed(
        self,
        model: onnx.ModelProto,
        request: BuildRequest,
        sequences: Collection[str],
        longest: int,
        folder: Path,
        for_batches: bool = False,
    ) -> BuildReport:
        """Build one plan for any number of rows, from a request whose shapes are those of one.

        Axis 1 of the inputs in `sequences` may have any length up to `longest`. Without any, the
        rows must be vectors: a larger one gains nothing from company on a CPU. A GPU's plan suits
        either one sequence or, `for_batches`, many.
        """
        shapes = request.shapes
        target, graph, layout = self.packed_graph(model, shapes, sequences, longest, for_batches)
        compiled = self._compile_counted(optimize(graph, FUSIONS), target, request, folder)
        plan, budget = replace(compiled.plan, packed=layout), self._budget(request, for_batches)
        if plan.arena_bytes > budget or plan.weight_bytes > self.target.max_buffer_bytes:
            raise UnsupportedModel("A plan with run-time sizes needs more memory than it may have.")
        self._write(replace(compiled, plan=plan), folder)
        return BuildReport(len(model.graph.node), 0, (), len(plan.launches), plan.arena_bytes)

    def packed_graph(
        self,
        model: onnx.ModelProto,
        shapes: Shapes,
        sequences: Collection[str],
        longest: int,
        for_batches: bool = False,
    ) -> tuple[Target, Graph, PackedLayout]:
        """The graph that `build_packed` compiles, before its fusions, and the target for it."""
        lengths = (longest, _SHORT_LENGTH) if sequences else (0, 0)
        graphs = []
        for length in dict.fromkeys(lengths):
            sized = {n: (1, length, *s[2:]) if n in sequences else s for n, s in shapes.items()}
            graphs.append(prune(import_model(model, sized)))
        target = self._with_dot(graphs[0]).target
        if not self.target.takes_halves and any(t.dtype == HALF for t in graphs[0].types.values()):
            raise UnsupportedModel(f"The OpenCL engine cannot run it: {NO_HALVES}.")
        graphs = [optimize(graph, COMMON_PASSES) for graph in graphs]
        if not sequences and not _has_only_vectors(graphs[0]):
            raise UnsupportedModel("The model's rows are not vectors.")
        tokens = max(longest, _GPU_TOKENS if for_batches else _TOKENS)
        capacity = (tokens + ROOM_ROWS, _SEQUENCES + ROOM_ROWS)
        graph, layout = pack(graphs[0], graphs[-1], lengths, capacity)
        rows = _USUAL_SEQUENCES if for_batches else 1
        usual = (rows * min(max(1, longest), _USUAL_LENGTH), rows)
        layout = replace(layout, capacity=(tokens, _SEQUENCES))
        return target, replace(graph, usual_rows=usual), layout

    def compile(self, graph: Graph) -> CompiledPlan:
        """Compile an optimised graph whole, without tuning."""
        compile_ = partial(self._compile, graph, self.target, None, None)
        return within_group_limits(self.driver, compile_)

    def build_batched(
        self, model: onnx.ModelProto, request: BuildRequest, folder: Path
    ) -> BuildReport:
        """Build a GPU's plan for any number of rows, from a request whose shapes are those of one.

        The model's rows must be independent.
        """
        one = self.imported(model, request.shapes)
        target, budget = self._with_dot(one).target, self._budget(request, for_batches=True)
        row_bytes = sum(prod(one.shape(n)) * one.types[n].dtype.itemsize for n in one.inputs)
        row_arena_bytes = compile_graph(optimize(one), target).arena_bytes
        most = min(max(_RUN_BYTES // max(1, row_bytes), _FEWEST_ROWS), budget // row_arena_bytes)
        if most < _FEWEST_ROWS:
            raise UnsupportedModel("A plan for batches needs more memory than it may have.")
        capacity = min(1 << most.bit_length() - 1, _MOST_ROWS)
        whole, half = (
            optimize(self.imported(model, _with_rows(request.shapes, rows)))
            for rows in (capacity, capacity // 2)
        )
        graph, layout = batch(whole, half, capacity)
        compiled = self._compile_counted(graph, target, request, folder)
        plan = _counted(compiled.plan, layout)
        self._write(replace(compiled, plan=plan), folder)
        return BuildReport(len(model.graph.node), 0, (), len(plan.launches), plan.arena_bytes)

    def imported(self, model: onnx.ModelProto, shapes: Shapes) -> Graph:
        """Raises UnsupportedModel unless all its nodes can run on the device."""
        graph = prune(import_model(model, shapes))
        if reasons := sorted(set(obstacles(graph, self.target).values())):
            raise UnsupportedModel(f"The OpenCL engine cannot run {'; '.join(reasons)}.")
        return graph

    def _budget(self, request: BuildRequest, for_batches: bool = False) -> int:
        """The most bytes that the arena may have."""
        limit = self.target.max_buffer_bytes
        limit = min(limit, _BATCH_ARENA_BYTES) if for_batches else limit
        return min(limit, request.memory_budget_bytes or limit)

    def _compile_counted(
        self, graph: Graph, target: Target, request: BuildRequest, folder: Path
    ) -> CompiledPlan:
        """Compile a graph with run-time sizes. Only a GPU's kernels are tuned, for usual ones."""
        choices = None
        if target.family == "gpu":
            (tuner := Tuner(self.driver, target, self.cache_dir)).tune(graph, request.tune_s)
            choices = tuner.choices()
        compile_ = partial(self._compile, graph, target, choices, _shared(request, folder))
        return within_group_limits(self.driver, compile_)

    def _compile(
        self,
        graph: Graph,
        target: Target,
        choices: Mapping[str, str] | None,
        shared: SharedWeights | None,
        limits: Mapping[str, int],
    ) -> CompiledPlan:
        return compile_graph(graph, target, choices, shared, limits, self.driver.can_merge)

    def _with_dot(self, graph: Graph) -> "PlanBuilder":
        if self.target.dot or not may_multiply_bytes(graph):
            return self
        return replace(self, target=replace(self.target, dot=find_dot(self.driver, self.target)))

    def _fit(
        self, graph: Graph, request: BuildRequest, tuner: Tuner, shared: SharedWeights | None
    ) -> Fitted[CompiledPlan]:
        def fit(limits: Mapping[str, int]) -> Fitted[CompiledPlan]:
            def compile_(part: Graph) -> CompiledPlan:
                return self._compile(optimize(part), self.target, tuner.choices(), shared, limits)

            return compile_within(graph, self._budget(request), compile_)

        limit = self.target.max_buffer_bytes
        fitted = within_group_limits(self.driver, fit)
        weight_bytes = max(part.plan.weight_bytes for part in (fitted.main, fitted.rest) if part)
        if weight_bytes > limit:
            raise UnsupportedModel(
                f"The model's weights need {weight_bytes / 2**20:.1f} MiB on the OpenCL device, "
                f"over the limit of {limit / 2**20:.1f} MiB."
            )
        return fitted

    def _write(self, compiled: CompiledPlan, folder: Path) -> None:
        binary = self.driver.compile(compiled.source)
        write_folder(
            folder, self.fingerprint, compiled.plan, compiled.source, binary, compiled.weights
        )


def _shared(request: BuildRequest, folder: Path) -> SharedWeights | None:
    found = share_weights(request.earlier, folder) if request.earlier else None
    return SharedWeights(found[0], np.frombuffer(found[1], np.uint8)) if found else None


def _with_rows(shapes: Shapes, rows: int) -> Shapes:
    return {name: (rows, *shape[1:]) for name, shape in shapes.items()}


def _counted(plan: Plan, layout: PackedLayout) -> Plan:
    """The plan with only the rows in use copied and checked, even if its kernels compute all."""

    def counted(port: Port) -> Port:
        return replace(port, rows=SEQUENCES) if port.name in layout.forms else port

    # The other rows hold what earlier runs left, whose bad indices must not fail this one.
    if any(each.port.name not in layout.forms for each in plan.indices):
        raise UnsupportedModel("The model looks up indices that do not have the batch's rows.")
    return replace(
        plan,
        inputs=tuple(map(counted, plan.inputs)),
        outputs=tuple(map(counted, plan.outputs)),
        indices=tuple(replace(each, port=counted(each.port)) for each in plan.indices),
        layers=tuple(replace(each, port=counted(each.port)) for each in plan.layers),
        packed=layout,
    )


def _has_only_vectors(graph: Graph) -> bool:
    products = [node for node in graph.nodes if node.op in ("MatMul", "Gemm", "QGemm")]
    return bool(products) and all(prod(graph.shape(node.output)[:-1]) == 1 for node in products)
