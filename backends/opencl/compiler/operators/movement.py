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


OPERATORS = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), Operator(_reshape)),
    "Transpose": Operator(_transpose),
}
