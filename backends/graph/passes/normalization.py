"""Recognises layer and RMS normalisation that were exported as arithmetic."""

from duolane.backends.graph.ir import Graph, Node, reduced_axes
from duolane.backends.graph.passes.matching import Matcher, operand_orders, replace_matches


def fuse_normalization(graph: Graph) -> Graph:
    return replace_matches(graph, _match)


def _match(node: Node, matcher: Matcher) -> Node | None:
    """d / sqrt(mean(d^2) + epsilon), where d may be x - mean(x)."""
    if not (quotient := _quotient(node, matcher)):
        return None
    deviation, divisor = quotient
    root = matcher.producer(divisor, "Sqrt")
    add = matcher.producer(root.inputs[0], "Add") if root else None
    if not add or not (variance := matcher.with_scalar(add)):
        return None
    mean_square = _mean(variance[0], matcher)
    if not mean_square or _base_of_square(mean_square[0], matcher) != deviation:
        return None
    axes, x = mean_square[1], deviation
    subtract = matcher.producers.get(deviation)
    if (
        subtract
        and subtract.op == "Sub"
        and _mean(subtract.inputs[1], matcher) == (subtract.inputs[0], axes)
    ):
        matcher.matched.append(subtract)
        x = subtract.inputs[0]
    attributes = {"axes": axes, "epsilon": variance[1], "centered": x != deviation}
    return Node("Normalize", (x,), node.outputs, attributes)


def _quotient(node: Node, matcher: Matcher) -> tuple[str, ...] | None:
    if node.op == "Div":
        return node.inputs
    for dividend, factor in operand_orders(node) if node.op == "Mul" else ():
        inverse = matcher.producer(factor, "Reciprocal", "Div")
        if inverse and (inverse.op == "Reciprocal" or matcher.graph.scalar(inverse.inputs[0]) == 1):
            same_rank = matcher.graph.shape(inverse.inputs[-1]) == matcher.graph.shape(factor)
            return (dividend, inverse.inputs[-1]) if same_rank else None
    return None


def _mean(name: str, matcher: Matcher) -> tuple[str, tuple[int, ...]] | None:
    """The tensor of which `name` is the mean, and over which axes."""
    node = matcher.producer(name, "ReduceMean")
    if not node or not node.attributes.get("keepdims", 1):
        return None
    return node.inputs[0], reduced_axes(node, matcher.graph)


def _base_of_square(name: str, matcher: Matcher) -> str | None:
    node = matcher.producer(name, "Pow", "Mul")
    if node and node.op == "Mul":
        return node.inputs[0] if node.inputs[0] == node.inputs[1] else None
    return node.inputs[0] if node and matcher.with_scalar(node) == (node.inputs[0], 2) else None
