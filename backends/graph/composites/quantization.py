"""QuantizeLinear and DequantizeLinear as plain arithmetic, for those that no pass took."""

import numpy as np

from duolane.backends.graph.composites.sketch import Composite, Declined, Sketch
from duolane.backends.graph.constants import along_axis
from duolane.backends.graph.formulas import COMPOSED, literal
from duolane.backends.graph.ir import FLOAT, Node


def _quantize(node: Node, sketch: Sketch) -> str:
    dtype = sketch.types[node.output].dtype
    if dtype.kind not in "iu":
        raise Declined(f"{dtype} is not supported")
    x = sketch.add("Round", sketch.add("Div", node.inputs[0], _parameter(node, 1, sketch)))
    if node.input(2):
        x = sketch.add("Add", x, _parameter(node, 2, sketch))
    limits = np.iinfo(dtype)
    lowest = literal(limits.min)  # unlike Max, the formula takes a NaN there too
    x = sketch.add(COMPOSED, x, formula=f"({{a}} > {lowest} ? {{a}} : (vec){lowest})")
    return sketch.cast(sketch.add("Min", x, sketch.constant(limits.max)), dtype)


def _dequantize(node: Node, sketch: Sketch) -> str:
    x = sketch.cast(node.inputs[0], FLOAT)
    if node.input(2):
        x = sketch.add("Sub", x, _parameter(node, 2, sketch))
    return sketch.add("Mul", x, _parameter(node, 1, sketch))


def _parameter(node: Node, position: int, sketch: Sketch) -> str:
    if node.attributes.get("block_size"):
        raise Declined("scales by blocks are not supported")
    if sketch.types[node.inputs[1]].dtype != FLOAT:
        raise Declined("only float32 is supported")
    name, data = node.inputs[position], sketch.shape(node.inputs[0])
    shape = along_axis(node, sketch.shape(name), len(data))
    if any(size not in (1, whole) for size, whole in zip(shape, data, strict=True)):
        raise Declined("its scales do not match its input")
    return sketch.reshape(sketch.cast(name, FLOAT) if position == 2 else name, shape)


COMPOSITES: dict[str, Composite] = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}
