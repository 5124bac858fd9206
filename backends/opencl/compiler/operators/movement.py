"""Operators that only rearrange elements. Most just make a new view."""

from duolane.backends.opencl.compiler.graph import Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator


def _reshape(node: Node, lowering: Lowering) -> None:
    shape = lowering.graph.shape(node.output)
    lowering.define(node.output, lowering.reshaped(lowering.view(node.inputs[0]), shape))


def _transpose(node: Node, lowering: Lowering) -> None:
    x = lowering.view(node.inputs[0])
    axes = node.attributes.get("perm", range(len(x.shape))[::-1])
    lowering.define(node.output, x.transpose(axes))


def _concat(node: Node, lowering: Lowering) -> None:
    parts = [lowering.view(name) for name in node.inputs]
    y = lowering.output(node.output, parts[0].order)
    axis, start = node.attributes["axis"], 0
    for part in parts:
        lowering.copy(part, y.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]


OPERATORS = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), Operator(_reshape)),
    "Transpose": Operator(_transpose),
    "Concat": Operator(_concat),
}
