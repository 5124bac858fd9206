"""Concat. Parts that were written in their place to begin with are not copied."""

from duolane.backends.graph.ir import Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator


def _lower(node: Node, lowering: Lowering) -> None:
    parts = [lowering.view(name) for name in node.inputs]
    y = lowering.place(node.output, max(parts, key=lambda part: part.size).order)
    axis, start = node.attributes["axis"], 0
    for part in parts:
        lowering.copy(part, y.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]
    lowering.define(node.output, y)


OPERATORS = {"Concat": Operator(_lower)}
