"""A model that is built and loaded as the server would do it, kept with its partition."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from duolane.backends.base import BuildReport, BuildRequest, Runner, load_now
from duolane.backends.graph.exporter import pinned_nodes
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import BYTE, Graph
from duolane.backends.graph.partition import Partition
from duolane.backends.graph.passes import optimize
from duolane.backends.hybrid import HybridBackend, HybridRunner
from duolane.backends.opencl.compiler.families import partition
from duolane.backends.ort.output_types import output_types
from duolane.models.errors import BadInput, UnsupportedModel


@dataclass(frozen=True, slots=True)
class BuiltModel:
    backend: HybridBackend
    request: BuildRequest
    model: onnx.ModelProto
    partition: Partition
    report: BuildReport
    runner: Runner

    @property
    def runners(self) -> list[Runner]:
        """One for each part of the partition."""
        return [*self.runner.runners] if isinstance(self.runner, HybridRunner) else [self.runner]

    def layers(self, graph: Graph) -> Mapping[str, tuple[str, ...]]:
        """The tensors that fusion leaves, in running order, and the model's operators in each."""
        nodes = self.model.graph.node
        return {
            name: tuple(nodes[origin].op_type for origin in sorted(set(node.origins))) or (node.op,)
            for node in optimize(graph).nodes
            for name in node.outputs
        }

    def number_types(self, graph: Graph) -> Mapping[str, str]:
        """For each tensor that fusion leaves, its layer's input and output types, as text."""
        fused = optimize(graph)

        def named(tensor: str) -> str:
            dtype = fused.types[tensor].dtype
            return "int8" if dtype == BYTE and fused.quantization(tensor) else dtype.name

        return {
            name: " to ".join(dict.fromkeys(map(named, (node.inputs[0], name))))
            for node in fused.nodes
            for name in node.outputs
            if name in fused.types
        }


def build(backend: HybridBackend, request: BuildRequest, model: onnx.ModelProto) -> BuiltModel:
    """Build and load a model. The caller closes the runner.

    Raises UnsupportedModel if nothing would run on the device.
    """
    try:
        pinned = pinned_nodes(model, request.host_nodes)
    except UnsupportedModel as error:  # the caller's mistake, which says nothing of the model
        raise BadInput(str(error)) from error
    graph = import_model(model, request.shapes, output_types)
    divided = partition(graph, backend.engine.target, pinned)
    with tempfile.TemporaryDirectory() as folder:
        report = backend.build(request, Path(folder))
        return BuiltModel(backend, request, model, divided, report, load_now(backend, Path(folder)))
