"""Builds a plan: compiles and tunes a graph, and writes the folder that the runtime loads."""

from dataclasses import dataclass, replace
from pathlib import Path

from duolane.backends.base import BuildReport, BuildRequest
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.passes import optimize
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.graph.tiling.tiler import Fitted
from duolane.backends.opencl.compiler.families import obstacles
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, compile_graph, compile_within
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.probe import find_dot
from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.opencl.runtime.folder import REST, write_folder
from duolane.backends.opencl.tuner import Tuner
from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import read_whole_model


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
        graph = prune(import_model(model, request.shapes))
        if reasons := sorted(set(obstacles(graph, self.target).values())):
            raise UnsupportedModel(f"The OpenCL engine cannot run {'; '.join(reasons)}.")
        compiled = self.build_graph(graph, request, folder)
        plan = compiled.plan
        return BuildReport(len(model.graph.node), 0, (), len(plan.launches), plan.activation_bytes)

    def build_graph(self, graph: Graph, request: BuildRequest, folder: Path) -> CompiledPlan:
        """Build an imported graph, all of which must run on the device."""
        if not self.target.dot and any(node.op == "DequantizeLinear" for node in graph.nodes):
            target = replace(self.target, dot=find_dot(self.driver, self.target))
            return replace(self, target=target).build_graph(graph, request, folder)
        tuner = Tuner(self.driver, self.target, self.cache_dir)
        fitted = self._fit(graph, request, tuner)
        if request.tune_s:
            for part in fitted.graphs:
                tuner.tune(optimize(part), request.tune_s / len(fitted.graphs))
            fitted = self._fit(graph, request, tuner)
        self._write(fitted.main, folder)
        if fitted.rest:
            (folder / REST).mkdir()
            self._write(fitted.rest, folder / REST)
        return fitted.main

    def _fit(self, graph: Graph, request: BuildRequest, tuner: Tuner) -> Fitted[CompiledPlan]:
        def compile_(part: Graph) -> CompiledPlan:
            return compile_graph(optimize(part), self.target, tuner.choices())

        limit = self.target.max_buffer_bytes
        fitted = compile_within(graph, min(limit, request.memory_budget_bytes or limit), compile_)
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
