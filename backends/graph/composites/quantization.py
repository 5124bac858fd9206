"""QuantizeLinear and DequantizeLinear as float arithmetic, where no pass could fuse them."""

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.constants import along_axis
from duolane.backends.graph.formulas import COMPOSED, literal
from duolane.backends.graph.ir import FLOAT, Node


def _quantize(node: Node, expansion: Expansion) -> str:
    dtype = expansion.types[node.output].dtype
    if dtype.kind not in "iu":
        raise Declined(f"{dtype} is not supported")
    x = expansion.add("Round", expansion.add("Div", node.inputs[0], _parameter(node, 1, expansion)))
    if node.input(2):
        x = expansion.add("Add", x, _parameter(node, 2, expansion))
    limits = np.iinfo(dtype)
    lowest = literal(limits.min)  # unlike Max, the formula takes a NaN there too
    x = expansion.add(COMPOSED, x, formula=f"({{a}} > {lowest} ? {{a}} : (vec){lowest})")
    return expansion.cast(expansion.add("Min", x, expansion.constant(limits.max)), dtype)


def _dequantize(node: Node, expansion: Expansion) -> str:
    x = expansion.cast(node.inputs[0], FLOAT)
    if node.input(2):
        x = expansion.add("Sub", x, _parameter(node, 2, expansion))
    return expansion.add("Mul", x, _parameter(node, 1, expansion))


def _parameter(node: Node, position: int, expansion: Expansion) -> str:
    if node.attributes.get("block_size"):
        raise Declined("scales by blocks are not supported")
    if expansion.types[node.inputs[1]].dtype != FLOAT:
        raise Declined("only float32 is supported")
    name, data = node.inputs[position], expansion.shape(node.inputs[0])
    shape = along_axis(node, expansion.shape(name), len(data))
    if any(size not in (1, whole) for size, whole in zip(shape, data, strict=True)):
        raise Declined("its scales do not match its input")
    return expansion.reshape(expansion.cast(name, FLOAT) if position == 2 else name, shape)


COMPOSITES: dict[str, Composite] = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}
