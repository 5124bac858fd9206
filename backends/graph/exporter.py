"""Turns a part of a graph back into an ONNX model, for ONNX Runtime to run on the host."""

from collections.abc import Collection

import onnx
from onnx import helper, numpy_helper

from duolane.backends.graph.ir import Graph
from duolane.models.errors import UnsupportedModel

_IR_VERSION = 4  # the first in which an initializer need not be an input too


def export_part(part: Graph, model: onnx.ModelProto) -> onnx.ModelProto:
    """`part` as a model: the nodes as they were uploaded, and the constants as they were folded."""

    def port(name: str) -> onnx.ValueInfoProto:
        if name not in part.inputs:
            return helper.make_empty_tensor_value_info(name)  # ONNX Runtime infers it
        tensor = part.types[name]
        element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        return helper.make_tensor_value_info(name, element, tensor.shape)

    graph = helper.make_graph(
        [model.graph.node[node.origins[0]] for node in part.nodes],
        "part",
        [*map(port, part.inputs)],
        [*map(port, part.outputs)],
        [numpy_helper.from_array(value, name) for name, value in part.constants.items()],
    )
    return helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(model.ir_version, _IR_VERSION),
    )


def pinned_nodes(model: onnx.ModelProto, names: Collection[str]) -> set[int]:
    """The positions of the nodes that have these names, or that compute tensors of these names."""
    known = [{node.name, *node.output} - {""} for node in model.graph.node]
    if unknown := sorted(set(names).difference(*known)):
        raise UnsupportedModel(
            f"host_nodes names {', '.join(map(repr, unknown))}, but the model has no such node."
        )
    return {position for position, own in enumerate(known) if own.intersection(names)}
