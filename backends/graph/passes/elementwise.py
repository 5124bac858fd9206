"""Fuses element-wise nodes with each other and into the node before, to save kernels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from duolane.backends.graph.formulas import COMPOSED, as_step, expression, has_formula, rounding
from duolane.backends.graph.ir import CONVERT, Graph, Node
from duolane.backends.graph.passes.quantized import QUANTIZED_LAYERS
from duolane.backends.graph.passes.simplify import prune
from duolane.models.spec import Shape

_MAX_FORMULA_CHARACTERS = 1000
_MAX_STEPS = 16  # each may be an argument of the kernel, and drivers limit those
# The operators that take an epilogue, and the axis of their result along which a row runs.
ROW_AXIS: Mapping[str, int] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "QConv"), 1),
    **dict.fromkeys(("Gemm", "MatMul", "QGemm"), -1),
}


def fuse_epilogues(graph: Graph) -> Graph:
    """Make element-wise nodes the epilogue of the convolution or product that they follow."""
    single_use = graph.single_use()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            host = nodes.get(name) if name in single_use else None
            if host and (fused := _fuse(host, node, position, graph)):
                # The pair runs where the later one did: only there is its operand sure to exist.
                del nodes[name]
                node = fused
                break
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _fuse(host: Node, node: Node, position: int, graph: Graph) -> Node | None:
    step = as_step(node, position, graph) if host.op in ROW_AXIS else None
    if not step or not (shape := graph.shape(node.output)) or shape != graph.shape(host.output):
        return None
    if host.op == "MatMul" and len(graph.shape(host.inputs[1])) == 1:
        return None  # the last axis of its result is not the one that its kernel calls columns
    if graph.quantization(node.output) and host.op not in QUANTIZED_LAYERS:
        return None
    if step.operand and not _fits(graph.shape(step.operand), shape, ROW_AXIS[host.op]):
        return None
    return replace(
        host,
        outputs=node.outputs,
        origins=host.origins + node.origins,
        epilogue=(*host.epilogue, *rounding(host.output, graph), step, *node.epilogue),
    )


def _fits(operand: Shape, result: Shape, axis: int) -> bool:
    """Whether an epilogue can read this operand without first expanding it."""
    padded = (1,) * (len(result) - len(operand)) + operand
    per_column = tuple(n if i == axis % len(result) else 1 for i, n in enumerate(result))
    per_row = (*result[:-1], 1) if axis == -1 else result
    return padded in (result, per_column, per_row)


class _Function(NamedTuple):
    """A tensor that is an element-wise formula of one other tensor."""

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
    single_use = graph.single_use()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            host = nodes.get(name) if name in single_use else None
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
