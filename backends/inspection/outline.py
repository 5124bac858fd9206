"""Tells where each of a model's nodes runs, what it is fused with, and how long that takes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import orjson

from duolane.backends.base import BuildRequest, Compiler
from duolane.backends.graph.exporter import pinned_nodes
from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.partition import Part, Partition
from duolane.backends.graph.passes import optimize
from duolane.backends.hybrid import Hybrid, HybridBackend
from duolane.backends.inspection import built_model, stages
from duolane.backends.inspection.layers import Layer
from duolane.backends.ort.output_types import output_types
from duolane.backends.ort.session import CPU
from duolane.models.onnx_file import read_model, read_whole_model
from duolane.models.spec import Tensors

# This process is paused and crowded, so a layer's time is the lower quartile of several runs.
RUNS = 5
QUANTILE = 0.25
CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_EVENT = "node-{}_kernel_time"

# A layer, and the positions in the model of its nodes.
Group = tuple[list[int], Layer]


def outline(
    request: BuildRequest, inputs: Tensors, compiler: Compiler | None, folder: Path, threads: int
) -> tuple[list[Layer], int]:
    """The layers on `compiler`, or else on ONNX Runtime, and how many nodes were folded away."""
    file = request.model
    model = read_whole_model(file) if compiler else read_model(file)
    if isinstance(compiler, HybridBackend):
        built = built_model.build(compiler, request, model)
        with closing(built.runner):
            groups = list(_as_planned(built, stages.profile(built, inputs, RUNS, QUANTILE)))
    elif isinstance(compiler, Hybrid):
        pinned = pinned_nodes(model, request.host_nodes)
        graph = import_model(model, request.shapes, output_types)
        groups = list(_untimed(compiler.engine.divide(graph, pinned)))
    else:
        groups = _node_by_node(model, file, inputs, folder, threads)
    folded = len(model.graph.node) - sum(len(positions) for positions, _ in groups)
    return _connect(model.graph, groups, inputs), folded


def _as_planned(built: built_model.BuiltModel, times: stages.Times) -> Iterator[Group]:
    kernels: dict[str, list[stages.KernelRun]] = defaultdict(list)
    tiles: dict[str, int] = {}
    for stage in stages.outline(built, times):
        if isinstance(stage, stages.DeviceStage):
            for kernel in stage.kernels:
                kernels[kernel.layer].append(kernel)
                tiles[kernel.layer] = stage.tiles
    for part, runner in zip(built.partition.parts, built.runners, strict=True):
        if not part.on_device:
            for positions, layer in _singly(part, built.partition):
                layer.ms, layer.shares_ms_with = times[runner][0] / 1e6, len(part.graph.nodes) - 1
                yield positions, layer
            continue
        shapes = {positions[0]: each.shape for positions, each in _singly(part, built.partition)}
        for positions, tensors in _fusions(part.graph):
            runs = [(run, tiles[name]) for name in sorted(tensors) for run in kernels[name]]
            layer = Layer("device", [], shape=shapes[positions[-1]])
            layer.kernels = [run.kernel for run, _ in runs]
            layer.flops = sum(run.flops * count for run, count in runs)
            layer.ms = sum((run.time_ns or 0) * count for run, count in runs) / 1e6
            yield positions, layer


def _untimed(partition: Partition) -> Iterator[Group]:
    """The layers without times, for the overlay: only its serving worker may use the board."""
    for part in partition.parts:
        yield from _singly(part, partition)


def _singly(part: Part, partition: Partition) -> Iterator[Group]:
    for node in part.graph.nodes:
        layer = Layer("device" if part.on_device else "host", [])
        layer.reason = partition.reasons.get(node.origins[0])
        if node.output in part.graph.types:
            layer.shape = part.graph.shape(node.output)
        yield [node.origins[0]], layer


def _fusions(graph: Graph) -> list[tuple[list[int], set[str]]]:
    """The nodes that run as one, and the tensors that they compute.

    A node that the compiler split joins all the layers that got a piece of it.
    """
    found = {
        position: ({position}, set[str]()) for node in graph.nodes for position in node.origins
    }
    fused = optimize(graph).nodes
    # Several layers may take in the same conversion, which does not make them one.
    uses = Counter(position for node in fused for position in set(node.origins))
    shared = {n.origins[0] for n in graph.nodes if n.op in CONVERSIONS and uses[n.origins[0]] > 1}
    for node in fused:
        origins = set(node.origins) - shared or node.origins
        parts = [found[position] for position in origins if position in found]
        positions = {position for part in parts for position in part[0]}
        tensors = {*node.outputs, *(name for part in parts for name in part[1])}
        found |= dict.fromkeys(positions, (positions, tensors))
    return [(sorted(both[0]), both[1]) for key, both in found.items() if key == max(both[0])]


def _node_by_node(
    model: onnx.ModelProto, file: Path, inputs: Tensors, folder: Path, threads: int
) -> list[Group]:
    """Time each node on ONNX Runtime, with fusion off, since fused nodes cannot be told apart."""
    graph, groups = model.graph, []
    events = _profile(model, file, inputs, folder, threads) if inputs else {}
    varying = {value.name for value in graph.input} - {each.name for each in graph.initializer}
    for position, node in enumerate(graph.node):
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if has_body or varying.intersection(node.input):
            varying.update(filter(None, node.output))
            layer = Layer("host", [])
            if own := events.get(_EVENT.format(position)):
                layer.ms = float(np.quantile([event["dur"] for event in own], QUANTILE)) / 1000
                for typed in own[0]["args"].get("output_type_shape", ())[:1]:
                    layer.shape = tuple(*typed.values())
            groups.append(([position], layer))
    return groups


def _profile(
    model: onnx.ModelProto, file: Path, inputs: Tensors, folder: Path, threads: int
) -> dict[str, list[dict[str, Any]]]:
    numbered = onnx.ModelProto()
    numbered.CopyFrom(model)
    for position, node in enumerate(numbered.graph.node):
        node.name = f"node-{position}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(file.parent)
    )
    session = onnxruntime.InferenceSession(numbered.SerializeToString(), options, providers=CPU)
    for _ in range(RUNS):
        session.run(None, inputs)
    events = defaultdict(list)
    for event in orjson.loads(Path(session.end_profiling()).read_bytes()):
        events[event["name"]].append(event)
    return events


def _connect(graph: onnx.GraphProto, groups: list[Group], inputs: Tensors) -> list[Layer]:
    """Name the groups' nodes, and put them in order between the inputs and the outputs."""
    layers: list[Layer] = []
    makers: dict[str, int] = {}
    weights = {each.name for each in graph.initializer}
    for name in (value.name for value in graph.input if value.name not in weights):
        makers[name] = len(layers)
        shape = inputs[name].shape if name in inputs else None
        layers.append(Layer("input", [("Input", name)], shape=shape))
    for positions, layer in sorted(groups, key=lambda group: group[0][-1]):
        nodes = [graph.node[position] for position in positions]
        layer.nodes = [(node.op_type, node.name or " ".join(node.output[:1])) for node in nodes]
        layer.sources = sorted({makers[n] for node in nodes for n in node.input if n in makers})
        is_absorbed = all(node.op_type in CONVERSIONS for node in nodes) and not layer.ms
        if is_absorbed and [layers[i].place for i in layer.sources] == [layer.place]:
            layers[index := layer.sources[0]].nodes += layer.nodes
        else:
            index = len(layers)
            layers.append(layer)
        makers |= {name: index for node in nodes for name in node.output if name}
    for name in (value.name for value in graph.output):
        sources = [makers[name]] if name in makers else []
        shape = layers[sources[0]].shape if sources else None
        layers.append(Layer("output", [("Output", name)], sources, shape))
    return layers
