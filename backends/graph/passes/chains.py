"""Joins element-wise nodes, so that one kernel does the work of several."""

from dataclasses import replace
from typing import NamedTuple

from duolane.backends.graph.formulas import COMPOSED, as_step, expression, has_formula, rounding
from duolane.backends.graph.ir import CONVERT, Graph, Node
from duolane.backends.graph.passes.simplify import prune

_MAX_FORMULA_CHARACTERS = 1000
_MAX_STEPS = 16  # each may be an argument of the kernel, and drivers limit those


class _Function(NamedTuple):
    """A tensor as a formula of one other."""

    source: str
    formula: str = "{a}"
    origins: frozenset[int] = frozenset()


def fuse_formulas(graph: Graph) -> Graph:
    """Where branches from one tensor meet again, make them one function of that tensor.

    GELU, Swish and Mish have this form when they are exported in pieces, in whatever order.
    As one node they can join an epilogue.
    """
    functions: dict[str, _Function] = {}
    nodes = []
    for node in graph.nodes:
        given = [functions.get(name, _Function(name)) for name in node.inputs]
        varying = [f for f in given if graph.scalar(f.source) is None]
        if (
            has_formula(node, graph)
            and node.op != CONVERT
            and len({f.source for f in varying}) == 1
        ):
            source = varying[0].source
            formula = f"({expression(node, [f.formula for f in given], graph)})"
            origins = frozenset(node.origins).union(*(f.origins for f in given))
            same_shape = graph.shape(source) == graph.shape(node.output)
            if same_shape and len(formula) <= _MAX_FORMULA_CHARACTERS:
                functions[node.output] = _Function(source, formula, origins)
                if len(varying) > 1:
                    attributes = {"formula": formula}
                    node = Node(COMPOSED, (source,), node.outputs, attributes, (*sorted(origins),))
        nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))


def fuse_chains(graph: Graph) -> Graph:
    """Make element-wise nodes the epilogue of an element-wise node or a normalisation."""
    private = graph.private()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            host = nodes.get(name) if name in private else None
            step = as_step(node, position, graph)
            if host and step and _can_host(host, node, graph):
                del nodes[name]
                origins = host.origins + node.origins
                epilogue = (*host.epilogue, *rounding(name, graph), step)
                node = replace(host, outputs=node.outputs, origins=origins, epilogue=epilogue)
                break
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _can_host(host: Node, node: Node, graph: Graph) -> bool:
    all_floats = not any(map(graph.quantization, (*node.inputs, node.output)))
    return (
        ((host.op == "Normalize" and all_floats) or has_formula(host, graph))
        and len(host.epilogue) < _MAX_STEPS
        and graph.shape(host.output) == graph.shape(node.output)
    )
