"""Recognises scaled dot-product attention that was exported as products and a Softmax."""

from functools import partial

from duolane.backends.graph.ir import Graph, Node, softmax_axes
from duolane.backends.graph.passes.matching import Matcher, operand_orders, replace_matches

MAX_KEYS = 2048  # a fused kernel keeps the scores of a few queries in private memory


def fuse_attention(graph: Graph) -> Graph:
    return replace_matches(graph, partial(_match, single_use=graph.single_use()))


def _match(node: Node, matcher: Matcher, single_use: set[str]) -> Node | None:
    """softmax(q @ k * scale + mask) @ v, where the scale and the mask are optional."""
    graph = matcher.graph
    softmax = matcher.producer(node.inputs[0], "Softmax") if node.op == "MatMul" else None
    if not softmax:
        return None
    shape = graph.shape(softmax.output)
    # Products of plain matrices are a dense layer's, and have faster kernels of their own.
    if len(shape) < 3 or softmax_axes(softmax, graph) != (len(shape) - 1,) or shape[-1] > MAX_KEYS:
        return None
    add = matcher.producer(softmax.inputs[0], "Add")
    for scores, *mask in operand_orders(add) if add else [softmax.inputs]:
        product, scale = _scaled_product(scores, matcher)
        if not product or graph.shape(product.output) != shape:
            continue
        inputs = (*product.inputs, node.inputs[1])
        # Scores that are needed elsewhere would be computed twice.
        unshared = single_use.issuperset((product.output, scores, *softmax.inputs, softmax.output))
        if unshared and all(len(graph.shape(name)) >= 3 for name in inputs):
            return Node("FusedAttention", (*inputs, *mask), node.outputs, {"scale": scale})
    return None


def _scaled_product(name: str, matcher: Matcher) -> tuple[Node | None, float]:
    scaling = matcher.producer(name, "Mul", "Div")
    if not scaling:
        return matcher.producer(name, "MatMul"), 1.0
    name, factor = matcher.with_scalar(scaling) or ("", 0.0)
    if not factor:
        return None, 1.0
    return matcher.producer(name, "MatMul"), factor if scaling.op == "Mul" else 1 / factor
