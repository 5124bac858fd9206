"""Builds each rank's plan of a model that takes tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import onnx

from duolane.backends.graph.ir import Graph
from duolane.backends.graph.packing.layout import PackedLayout
from duolane.backends.graph.passes import COMMON_PASSES, FUSIONS, optimize
from duolane.backends.graph.sharding.encoder import ALL_REDUCE, split_graph
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.compiler.pipeline import CompiledPlan
from duolane.backends.opencl.compiler.view import dense_strides
from duolane.backends.opencl.plan import AllReduce, Plan, TracedTensor
from duolane.backends.opencl.runtime.folder import write_folder
from duolane.backends.shards.parts import Manifest, part_folder
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Shapes


def build_encoder(
    engines: Sequence[OpenCLBackend],
    model: onnx.ModelProto,
    shapes: Shapes,
    sequences: Collection[str],
    longest: int,
    folder: Path,
) -> list[Plan]:
    """With `sequences`, the plans take any number of them, of any length up to `longest`."""
    layout: PackedLayout | None = None
    if sequences:
        _, graph, layout = engines[0].builder.packed_graph(model, shapes, sequences, longest)
    else:
        graph = optimize(engines[0].builder.imported(model, shapes), COMMON_PASSES)
    plans = []
    for rank, (engine, part) in enumerate(
        zip(engines, split_graph(graph, len(engines)), strict=True)
    ):
        compiled = _compile(part, engine)
        write_part(engine, compiled, part_folder(folder, rank))
        plans.append(compiled.plan)
    Manifest(layout).write(folder)
    return plans


def write_part(engine: OpenCLBackend, compiled: CompiledPlan, folder: Path) -> None:
    plan, limit = compiled.plan, engine.target.max_buffer_bytes
    if (size_bytes := max(plan.weight_bytes, plan.arena_bytes)) > limit:
        raise UnsupportedModel(
            f"A shard needs {size_bytes >> 20} MiB in one piece, and its device allows "
            f"{limit >> 20} MiB."
        )
    binary = engine.driver.compile(compiled.source)
    folder.mkdir()
    write_folder(folder, engine.fingerprint, plan, compiled.source, binary, compiled.weights)


def _compile(graph: Graph, engine: OpenCLBackend) -> CompiledPlan:
    graph = optimize(graph, FUSIONS)  # nothing fuses across an all-reduce
    # To the kernels, the sum is the same memory as the partial sum.
    nodes = tuple(replace(n, op="Identity") if n.op == ALL_REDUCE else n for n in graph.nodes)
    compiled = engine.builder.compile(replace(graph, nodes=nodes))
    layers = {layer.port.name: layer for layer in compiled.plan.layers}
    summed = (layers[node.inputs[0]] for node in graph.nodes if node.op == ALL_REDUCE)
    all_reduces = tuple(map(_all_reduce, sorted(summed, key=lambda layer: layer.after)))
    return replace(compiled, plan=replace(compiled.plan, all_reduces=all_reduces))


def _all_reduce(layer: TracedTensor) -> AllReduce:
    port = layer.port
    sizes = zip(port.shape, layer.strides, dense_strides(port.shape), strict=True)
    if any(size > 1 and stride != 4 * dense for size, stride, dense in sizes):
        raise UnsupportedModel(f"The partial sum {port.name!r} does not lie in one piece.")
    return AllReduce(layer.after, port.offset, prod(port.shape[port.rows is not None :]), port.rows)
