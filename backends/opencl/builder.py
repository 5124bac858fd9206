"""Takes a model through the compiler and the driver, into a folder that the runtime loads."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from duolane.backends.base import BuildReport, BuildRequest
from duolane.backends.opencl.compiler.graph import Graph
from duolane.backends.opencl.compiler.importer import import_model
from duolane.backends.opencl.compiler.passes import optimize
from duolane.backends.opencl.compiler.pipeline import Compiled, compile_graph
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.opencl.runtime.folder import write_folder
from duolane.backends.opencl.tuner import Tuner
from duolane.models.errors import UnsupportedModel


@dataclass(frozen=True, slots=True)
class Builder:
    driver: Driver
    target: Target
    fingerprint: str
    cache_dir: Path

    def build(self, request: BuildRequest, folder: Path) -> BuildReport:
        if request.host_nodes:
            raise UnsupportedModel("The OpenCL engine cannot leave nodes to the host.")
        model = onnx.load(request.model, load_external_data=False)
        compiled = self.build_graph(import_model(model, request.shapes), request, folder)
        plan = compiled.plan
        return BuildReport(len(model.graph.node), 0, (), len(plan.launches), plan.arena_bytes)

    def build_graph(self, graph: Graph, request: BuildRequest, folder: Path) -> Compiled:
        """Build an imported graph, all of which must run on the device."""
        graph, tuner = optimize(graph), Tuner(self.driver, self.target, self.cache_dir)
        tuner.tune(graph, request.tune_s)
        compiled = compile_graph(graph, self.target, tuner.choices())
        self._check_memory(compiled, request.memory_budget_bytes)
        binary = self.driver.compile(compiled.source)
        write_folder(
            folder, self.fingerprint, compiled.plan, compiled.source, binary, compiled.weights
        )
        return compiled

    def _check_memory(self, compiled: Compiled, budget_bytes: int | None) -> None:
        limit = self.target.max_buffer_bytes
        for what, needed, allowed in (
            ("activations", compiled.plan.arena_bytes, min(limit, budget_bytes or limit)),
            ("weights", compiled.plan.weight_bytes, limit),
        ):
            if needed > allowed:
                raise UnsupportedModel(
                    f"The model's {what} need {needed / 2**20:.1f} MiB on the OpenCL device, "
                    f"over the limit of {allowed / 2**20:.1f} MiB."
                )
