"""Converts a graph to FP16, keeping the types of its inputs and outputs."""

import numpy as np
import onnx
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16

from duolane.models.quantize.network import Network, reads, with_nodes
from duolane.models.spec import Tensors

# Half of what FP16 holds, since live inputs will go further than the samples did.
LARGEST_SAFE = float(np.finfo(np.float16).max) / 2


def too_large(tensors: Tensors) -> set[str]:
    return {
        name
        for name, values in tensors.items()
        if values.dtype == np.float32
        and np.abs(values).max(initial=0, where=np.isfinite(values)) > LARGEST_SAFE
    }


def overflowing_nodes(network: Network, large: set[str]) -> set[str]:
    """The nodes that use a `large` tensor, or a constant too large for FP16."""
    large = large.union(*(too_large({name: network.values(name)}) for name in network.constants))
    nodes = network.model.graph.node
    return {node.name for node in nodes if large.intersection((*node.input, *node.output))}


def half_model(network: Network, in_float: set[str]) -> onnx.ModelProto:
    plain = with_nodes(network.model, network.model.graph.node)
    model: onnx.ModelProto = convert_float_to_float16(
        plain, keep_io_types=True, node_block_list=list(in_float)
    )
    ONNXModel(model).topological_sort()  # the converter puts its casts last
    _skip_round_trips(model.graph)
    return model


def _skip_round_trips(graph: onnx.GraphProto) -> None:
    """Remove the converter's casts down and up between two float nodes, which would overflow."""
    sources: dict[str, str] = {}
    same: dict[str, str] = {}
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        if node.op_type == "Cast":
            target = next(each.i for each in node.attribute if each.name == "to")
            if target == onnx.TensorProto.FLOAT16 and node.input[0] in floats:
                sources[node.output[0]] = node.input[0]
            elif target == onnx.TensorProto.FLOAT and node.input[0] in sources:
                node.input[0] = same[node.output[0]] = sources[node.input[0]]
    needed = {value.name for value in graph.output}
    for node in reversed(list(graph.node)):
        if needed.intersection(node.output):
            needed.update(reads(node))
        else:
            graph.node.remove(node)
