"""Folds per-channel scales and shifts, batch norm among them, into the layer before."""

from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType
from duolane.models.spec import Tensor


def fold_affine(graph: Graph) -> Graph:
    constants, types = dict(graph.constants), dict(graph.types)
    graph = replace(graph, constants=constants, types=types)
    single_use = graph.single_use()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        source = next((name for name in node.reads if name not in constants), "")
        layer = nodes.get(source) if source in single_use else None
        axis = _channel_axis(layer, graph) if layer else None
        affine = _affine(node, source, graph) if axis is not None else None
        if layer and affine:
            scale, shift = affine
            weights = constants[layer.inputs[1]]
            bias = constants[name] if (name := layer.input(2)) else 0
            along = [-1 if i == axis else 1 for i in range(weights.ndim)]
            names = []
            for value in (weights * scale.reshape(along), bias * scale + shift):
                names.append(graph.unused_name(node.output))
                constants[names[-1]], types[names[-1]] = value, TensorType(FLOAT, value.shape)
            if layer.inputs[1] in single_use:
                del constants[layer.inputs[1]]  # large models would otherwise be held many times
            single_use.add(names[0])
            del nodes[source]
            node = replace(
                layer,
                inputs=(layer.inputs[0], *names),
                outputs=node.outputs,
                origins=layer.origins + node.origins,
            )
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _channel_axis(layer: Node, graph: Graph) -> int | None:
    """The axis of the layer's weights that numbers its output channels, if they can be scaled."""
    if layer.epilogue or not all(name in graph.constants for name in layer.reads[1:]):
        return None
    if layer.op == "Conv":
        return 0
    if layer.op == "ConvTranspose" and layer.attributes.get("group", 1) == 1:
        return 1
    if layer.op == "Gemm" and layer.attributes.get("beta", 1.0) == 1.0:
        return 0 if layer.attributes.get("transB") else 1
    return None


def _affine(node: Node, source: str, graph: Graph) -> tuple[Tensor, Tensor] | None:
    """The scale and shift for each channel of `source`, if that is all that `node` does."""
    tensor = graph.types.get(source)
    others = [graph.constants.get(name) for name in node.reads if name != source]
    values = [value for value in others if value is not None and value.dtype == FLOAT]
    if not tensor or tensor != graph.types.get(node.output) or len(values) != len(others):
        return None
    channels = tensor.shape[1]
    if node.op in ("Mul", "Add") and np.isfinite(values[0]).all():
        padded = (1,) * (len(tensor.shape) - values[0].ndim) + values[0].shape
        if values[0].size == padded[1]:
            value = np.broadcast_to(values[0].reshape(-1), channels)
            if node.op == "Mul":
                return value, np.zeros_like(value)
            return np.ones_like(value), value
    return None
