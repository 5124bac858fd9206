"""Operators that only rearrange elements. They make views where they can, and else copy."""

from duolane.backends.graph.ir import Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator


def _reshape(node: Node, lowering: Lowering) -> None:
    shape = lowering.graph.shape(node.output)
    lowering.define(node.output, lowering.reshaped(lowering.view(node.inputs[0]), shape))


def _transpose(node: Node, lowering: Lowering) -> None:
    x = lowering.view(node.inputs[0])
    axes = node.attributes.get("perm", range(len(x.shape))[::-1])
    lowering.define(node.output, x.transpose(axes))


def _expand(node: Node, lowering: Lowering) -> None:
    shape = lowering.graph.shape(node.output)
    lowering.define(node.output, lowering.view(node.inputs[0]).broadcast(shape))


def _slice(node: Node, lowering: Lowering) -> None:
    graph, x = lowering.graph, lowering.view(node.inputs[0])
    starts = graph.argument(node, "starts", 1)
    axes = graph.argument(node, "axes", 3) or range(len(starts))
    steps = graph.argument(node, "steps", 4) or (1,) * len(starts)
    for axis, start, step in zip(axes, starts, steps, strict=True):
        size, count = x.shape[axis], graph.shape(node.output)[axis]
        first = max(0, min(start + size if start < 0 else start, size - 1))
        x = x.slice(axis, first, count, step if count > 1 else 1)
    lowering.define(node.output, x)


def _split(node: Node, lowering: Lowering) -> None:
    x, axis, start = lowering.view(node.inputs[0]), node.attributes.get("axis", 0), 0
    for name in node.outputs:
        count = lowering.graph.shape(name)[axis]
        lowering.define(name, x.slice(axis, start, count))
        start += count


def _concat(node: Node, lowering: Lowering) -> None:
    """Inputs that their producers wrote straight into the result are not copied."""
    parts = [lowering.view(name) for name in node.inputs]
    y = lowering.place(node.output, max(parts, key=lambda part: part.size).order)
    axis, start = node.attributes["axis"], 0
    for part in parts:
        lowering.copy(part, y.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]
    lowering.define(node.output, y)


def constant_arguments(node: Node, graph: Graph) -> str | None:
    """Declines a node unless all its inputs but the first are constants."""
    if all(name in graph.constants for name in node.inputs[1:] if name):
        return None
    return "its arguments are not known ahead of time"


OPERATORS = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), Operator(_reshape)),
    "Transpose": Operator(_transpose),
    "Expand": Operator(_expand),
    "Concat": Operator(_concat),
    "Slice": Operator(_slice, constant_arguments),
    "Split": Operator(_split, constant_arguments),
}
