"""Recognises scaled dot-product attention that was exported as products and a Softmax."""

from functools import partial

from duolane.backends.graph.ir import Graph, Node, softmax_axes
from duolane.backends.graph.passes.matching import Trail, operand_orders, replace_matches

MAX_KEYS = 2048  # a fused kernel keeps the scores of a few queries in private memory


def fuse_attention(graph: Graph) -> Graph:
    return replace_matches(graph, partial(_match, private=graph.private()))


def _match(node: Node, trail: Trail, private: set[str]) -> Node | None:
    """softmax(q @ k * scale + mask) @ v, where the scale and the mask are optional."""
    graph = trail.graph
    softmax = trail.back(node.inputs[0], "Softmax") if node.op == "MatMul" else None
    if not softmax:
        return None
    shape = graph.shape(softmax.output)
    # Products of plain matrices are a dense layer's, and have faster kernels of their own.
    if len(shape) < 3 or softmax_axes(softmax, graph) != (len(shape) - 1,) or shape[-1] > MAX_KEYS:
        return None
    add = trail.back(softmax.inputs[0], "Add")
    for scores, *mask in operand_orders(add) if add else [softmax.inputs]:
        product, scale = _scaled_product(scores, trail)
        if not product or graph.shape(product.output) != shape:
            continue
        inputs = (*product.inputs, node.inputs[1])
        # Scores that are needed elsewhere would be computed twice.
        unshared = private.issuperset((product.output, scores, *softmax.inputs, softmax.output))
        if unshared and all(len(graph.shape(name)) >= 3 for name in inputs):
            return Node("FusedAttention", (*inputs, *mask), node.outputs, {"scale": scale})
    return None


def _scaled_product(name: str, trail: Trail) -> tuple[Node | None, float]:
    scaling = trail.back(name, "Mul", "Div")
    if not scaling:
        return trail.back(name, "MatMul"), 1.0
    name, factor = trail.with_scalar(scaling) or ("", 0.0)
    if not factor:
        return None, 1.0
    return trail.back(name, "MatMul"), factor if scaling.op == "Mul" else 1 / factor
