"""Recognises two things that an encoder does to every token, and that have quicker forms whole."""

from dataclasses import replace
from math import isclose, sqrt

from duolane.backends.graph.ir import FLOAT, Graph, Node, Quantization, reduced_axes
from duolane.backends.graph.passes.matching import Matcher, operand_orders, replace_matches
from duolane.backends.graph.passes.simplify import prune

_ROUNDING = 1e-6
SIGNED_BYTES = Quantization(1, 128)


def fuse_gelu(graph: Graph) -> Graph:
    """x * 0.5 * (1 + erf(x / sqrt(2))), with its three factors in any order."""
    return replace_matches(graph, _match_gelu)


def _match_gelu(node: Node, matcher: Matcher) -> Node | None:
    graph = matcher.graph
    for inner, last in operand_orders(node) if node.op == "Mul" else ():
        product = matcher.producers.get(inner)
        factors = [*product.inputs, last] if product and product.op == "Mul" else []
        others = [name for name in factors if graph.scalar(name) != 0.5]
        for x, cumulative in (others, others[::-1]) if product and len(others) == 2 else ():
            is_plain = graph.types[x] == graph.types[node.output] and graph.types[x].dtype == FLOAT
            if product and is_plain and _erf_argument(cumulative, matcher) == x:
                matcher.matched.append(product)
                return Node("Gelu", (x,), node.outputs)
    return None


def _erf_argument(name: str, matcher: Matcher) -> str | None:
    """The x of 1 + erf(x / sqrt(2))."""
    add = matcher.producer(name, "Add")
    source, one = (add and matcher.with_scalar(add)) or ("", 0)
    erf = matcher.producer(source, "Erf") if one == 1 else None
    scaling = matcher.producer(erf.inputs[0], "Mul", "Div") if erf else None
    if not scaling or not (found := matcher.with_scalar(scaling)):
        return None
    wanted = sqrt(2) if scaling.op == "Div" else sqrt(0.5)
    return found[0] if isclose(found[1], wanted, rel_tol=_ROUNDING) else None


def fuse_row_quantization(graph: Graph) -> Graph:
    """QuantizeRows (x, smoothing) gives bytes, and for each row the step that they count in.

    It stands for: y = x * smoothing, step = max(`share` * max(|y|), `least`), bytes = y / step.
    """
    producers, readers = graph.producers(), graph.readers()
    fused: dict[str, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if node.op == "Div" and graph.quantization(node.output) == SIGNED_BYTES:
            found = _match_rows(node, Matcher(graph, producers, [node]))
            if found and readers[found.outputs[1]][0] is node:
                fused |= {found.output: (found,), found.outputs[1]: ()}
    nodes = tuple(new for node in graph.nodes for new in fused.get(node.output, (node,)))
    return prune(replace(graph, nodes=nodes))


def _match_rows(divide: Node, matcher: Matcher) -> Node | None:
    graph, (smoothed, step) = matcher.graph, divide.inputs
    floor = matcher.producer(step, "Max")
    scaled, least = (floor and matcher.with_scalar(floor)) or ("", 0)
    scaling = matcher.producer(scaled, "Mul")
    peak, share = (scaling and matcher.with_scalar(scaling)) or ("", 0)
    kept = matcher.producer(peak, "Reshape")
    reduction = matcher.producer(kept.inputs[0] if kept else peak, "ReduceMax")
    sizes = matcher.producer(reduction.inputs[0], "Abs") if reduction else None
    smoothing = matcher.producer(smoothed, "Mul")
    if not (reduction and sizes and smoothing) or sizes.inputs != (smoothed,) or least < 1e-30:
        return None
    shape, (x, factors) = graph.shape(smoothed), smoothing.inputs
    if reduced_axes(reduction, graph) != (len(shape) - 1,) or graph.shape(step) != (*shape[:-1], 1):
        return None
    is_plain = graph.types[x] == graph.types[smoothed] and graph.types[x].dtype == FLOAT
    if not is_plain or 0 in shape or graph.shape(factors) != shape[-1:]:
        return None
    origins = tuple(sorted({origin for part in matcher.matched for origin in part.origins}))
    attributes = {"share": share, "least": least}
    return Node("QuantizeRows", (x, factors), (divide.output, step), attributes, origins)
