"""Moves element-wise nodes into the epilogue of the heavy node whose result they take."""

from collections.abc import Mapping
from dataclasses import replace

from duolane.backends.graph.formulas import as_step, rounding
from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.passes.quantized import QUANTIZED_LAYERS
from duolane.models.spec import Shape

# The operators that take an epilogue, and the axis of their result along which a row runs.
ROW_AXIS: Mapping[str, int] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "QConv"), 1),
    **dict.fromkeys(("Gemm", "MatMul", "QGemm"), -1),
}


def fuse_epilogues(graph: Graph) -> Graph:
    private = graph.private()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            host = nodes.get(name) if name in private else None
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
    return padded in (result, per_column)
