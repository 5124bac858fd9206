"""Rewrites the operators in which ONNX Runtime's CPU kernels mishandle a NaN or an outlier.

ReduceMax, ReduceMin and GlobalMaxPool keep a NaN, skip it, or lose other values with it, by its
position and by how memory is aligned. Rewritten, they give NaN, as NumPy and the OpenCL engine do.

LRN keeps a running sum along the channels, so one large value spoils every channel after it.
Rewritten, it sums each window by itself.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike
from onnx import TensorProto, helper, inliner, numpy_helper
from onnx.checker import ValidationError

TensorType: TypeAlias = onnx.TypeProto.Tensor

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_SHAPE_LIKE = 64  # elements
# What adds up the sizes of the same elements. That is NaN only if one of them is.
_SIZES = {"ReduceMax": "ReduceL1", "ReduceMin": "ReduceL1", "GlobalMaxPool": "GlobalAveragePool"}


def rewritten(data: bytes) -> bytes | None:
    """The serialised model with these operators replaced, or None if it has none of them."""
    if (model := parsed(data)) is None:
        return None
    types = {name: kind.elem_type for name, kind in inferred_types(model).items()}
    changed = False
    for graph in [*graphs(model.graph)]:
        # What was dequantized holds no NaN, and left alone it may never leave the integers.
        clean = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
        for position in reversed(range(len(graph.node))):
            node = graph.node[position]
            if node.domain not in ("", "ai.onnx") or not (node.input and node.output):
                continue
            element = types.get(node.input[0]) or types.get(node.output[0])
            if node.op_type == "LRN" and element in _FLOATS:
                nodes = _by_windows(node, helper.tensor_dtype_to_np_dtype(element))
            elif node.op_type in _SIZES and element in _FLOATS and node.input[0] not in clean:
                nodes = _keeping_nan(node)
            else:
                continue
            del graph.node[position]
            for new in reversed(nodes):
                graph.node.insert(position, new)
            changed = True
    return model.SerializeToString() if changed else None


def parsed(data: bytes) -> onnx.ModelProto | None:
    """The model with its functions inlined. If it is None, ONNX Runtime will say what is wrong."""
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        return None
    if model.functions:
        with suppress(ValidationError, RuntimeError):  # ONNX Runtime will judge the model
            model = inliner.inline_local_functions(model)
    return model


class Replacement:
    """The nodes that compute one tensor."""

    def __init__(self, result: str) -> None:
        self._result = result
        self._nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._result}~{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def like(self, node: onnx.NodeProto, op: str, x: str) -> str:
        name = self.add(op, x, *node.input[1:])
        self._nodes[-1].attribute.extend(node.attribute)
        return name

    def constant(self, value: object, dtype: DTypeLike) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def finish(self) -> list[onnx.NodeProto]:
        self._nodes[-1].output[0] = self._result
        return self._nodes


def _keeping_nan(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    steps, x = Replacement(node.output[0]), node.input[0]
    extreme = steps.like(node, node.op_type, x)
    size = steps.like(node, _SIZES[node.op_type], steps.add("Abs", x))
    zero_or_nan = steps.add("Relu", steps.add("Neg", size))
    steps.add("Sub", extreme, zero_or_nan)
    return steps.finish()


def _by_windows(node: onnx.NodeProto, dtype: np.dtype[Any]) -> list[onnx.NodeProto]:
    steps, x = Replacement(node.output[0]), node.input[0]
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    size, alpha = given["size"], given.get("alpha", 1e-4)
    beta, bias = given.get("beta", 0.75), given.get("bias", 1.0)
    wide = steps.add("Cast", x, to=TensorProto.FLOAT)
    # As [batch, 1, channel, pixel], so that a pool's window can run along the channels.
    squares = steps.add(
        "Reshape", steps.add("Mul", wide, wide), steps.constant([0, 0, 1, -1], np.int64)
    )
    means = steps.add(
        "AveragePool",
        steps.add("Transpose", squares, perm=[0, 2, 1, 3]),
        kernel_shape=[size, 1],
        pads=[(size - 1) // 2, 0, size // 2, 0],
        count_include_pad=1,
    )
    scaled = steps.add("Mul", means, steps.constant(alpha, np.float32))
    base = steps.add("Add", scaled, steps.constant(bias, np.float32))
    factor = steps.add(
        "Exp", steps.add("Mul", steps.add("Log", base), steps.constant(-beta, np.float32))
    )
    result = steps.add("Mul", wide, steps.add("Reshape", factor, steps.add("Shape", x)))
    steps.add("Cast", result, to=helper.np_dtype_to_tensor_dtype(dtype))
    return steps.finish()


def inferred_types(model: onnx.ModelProto) -> dict[str, TensorType]:
    """Each tensor's type and shape. Inferred on a copy without weights, to save memory."""
    graph = model.graph
    small, large = [], []
    for tensor in graph.initializer:
        if np.prod(tensor.dims) <= _SHAPE_LIKE and tensor.data_location == TensorProto.DEFAULT:
            small.append(tensor)
        else:
            large.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    light = helper.make_model(
        helper.make_graph(graph.node, "", [*graph.input, *large], graph.output, small),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    light.graph.value_info.extend(graph.value_info)
    with suppress(onnx.shape_inference.InferenceError):  # ONNX Runtime will judge the model
        light = onnx.shape_inference.infer_shapes(light)
    stored = {
        tensor.name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
        for each in graphs(light.graph)
        for tensor in each.initializer
    }
    return stored | {
        value.name: value.type.tensor_type
        for each in graphs(light.graph)
        for value in (*each.input, *each.value_info, *each.output)
    }


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """It and those within it, the innermost first."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)
    yield graph
