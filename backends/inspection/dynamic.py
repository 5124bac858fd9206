"""Rewrites the reference of a dynamically quantized model, so that it can judge a plan."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

QUANTIZE, PRODUCT = "DynamicQuantizeLinear", "DynamicQuantizeMatMul"
_FIRST_OPSET = 11  # of DynamicQuantizeLinear
# Each integer product has its weights second, and their zero point at this position.
_WEIGHT_ZEROS = {"MatMulInteger": 3, PRODUCT: 3, "MatMulIntegerToFloat": 5, "QAttention": 7}


def use_unsigned_weights(graph: onnx.GraphProto) -> None:
    """Add 128 to the signed weights that multiply unsigned bytes, and to their zero points.

    The products are the same, but on x86 without VNNI only these are summed without saturating.
    """
    signed = {t.name: t for t in graph.initializer if t.data_type == TensorProto.INT8}
    unsigned = {name for node in graph.node if node.op_type == QUANTIZE for name in node.output}
    zeros = (node for node in graph.node if node.op_type == "QuantizeLinear")
    unsigned |= {node.output[0] for node in zeros if unsigned.intersection(node.input[2:])}
    unsigned |= {v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.UINT8}
    shifted: dict[str, TensorProto] = {}
    for node in graph.node:
        position = _WEIGHT_ZEROS.get(node.op_type)
        if not position or not (node.op_type == PRODUCT or node.input[0] in unsigned):
            continue
        inputs = _padded(node, position + 1)
        if inputs[1] not in signed or (inputs[position] and inputs[position] not in signed):
            continue
        for index in (1, position):
            name = inputs[index]
            values = numpy_helper.to_array(signed[name]) if name else np.zeros((), np.int8)
            inputs[index] = f"{name}~unsigned"
            moved = np.asarray(values.view(np.uint8) ^ 128, np.uint8)
            shifted[inputs[index]] = numpy_helper.from_array(moved, inputs[index])
        node.input[:] = inputs
    graph.initializer.extend(shifted.values())


def with_plain_rounding(graph: onnx.GraphProto, opset: int) -> Iterator[onnx.NodeProto]:
    """The nodes, with each dynamic rounding done by a QuantizeLinear, which can be disturbed.

    Scaling the input of a DynamicQuantizeLinear would change its scale and none of its bytes.
    """
    for node in graph.node:
        if node.op_type == QUANTIZE:
            yield from _in_two_steps(node.input[0], *node.output)
        elif node.op_type == PRODUCT and opset >= _FIRST_OPSET:
            x, weights, scales, zeros, bias = _padded(node, 5)
            y, scale, zero = (f"{node.output[0]}~{part}" for part in ("bytes", "scale", "zero"))
            yield from _in_two_steps(x, y, scale, zero)
            inputs = [y, weights, scale, scales, zero, zeros, bias]
            yield helper.make_node("MatMulIntegerToFloat", inputs, node.output, domain=node.domain)
        else:
            yield node


def nudge_rounding(graph: onnx.GraphProto, node: onnx.NodeProto, names: tuple[str, ...]) -> str:
    """Add an input that offsets what a DynamicQuantizeLinear rounds, in steps. Returns its name.

    `names` are those under which other nodes read its results. The bytes are computed from the
    scale and zero point of those names, since a zero point that is a tie moves every byte.
    """
    (x,), (y, _, zero) = node.input, node.output
    nudge, offset, nudged = (f"{y}~{part}" for part in ("nudge", "offset", "nudged"))
    unused = [f"{y}~unused{number}" for number in range(4)]
    node.output[0], node.output[2] = unused[:2]
    graph.input.append(helper.make_tensor_value_info(nudge, TensorProto.FLOAT, ()))
    graph.node.extend(
        (
            helper.make_node("Mul", [nudge, names[1]], [offset]),
            helper.make_node("Add", [x, offset], [nudged]),
            helper.make_node(QUANTIZE, [nudged], [*unused[2:], zero]),
            helper.make_node("QuantizeLinear", [nudged, *names[1:]], [y]),
        )
    )
    return nudge


def _in_two_steps(x: str, y: str, scale: str, zero: str) -> Iterator[onnx.NodeProto]:
    yield helper.make_node(QUANTIZE, [x], [f"{y}~unused", scale, zero])
    yield helper.make_node("QuantizeLinear", [x, scale, zero], [y])


def _padded(node: onnx.NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * (count - len(node.input))]
