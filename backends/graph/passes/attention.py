"""Recognises scaled dot-product attention that was exported as products and a Softmax.

FusedAttention (q, k, v, *masks) gives softmax(q @ k * scale + the masks) @ v. If it is `guarded`, a
query whose softmax is NaN, as when every key is hidden, gives zeros.
"""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType, softmax_axes
from duolane.backends.graph.passes.matching import Matcher, operand_orders, replace_matches
from duolane.backends.graph.passes.simplify import prune
from duolane.models.spec import Shape

MAX_KEYS = 65536  # a fused kernel keeps the scores of a query in private memory
_SWALLOWS_SCORES = -1e30  # adding this or less to a score is the same as replacing it


def fuse_attention(graph: Graph) -> Graph:
    graph = _add_masks(_mask_in_place(replace_matches(graph, _unflatten)))
    return replace_matches(graph, partial(_match, single_use=graph.single_use()))


def _unflatten(node: Node, matcher: Matcher) -> Node | None:
    """ONNX's converter to opset 13 puts every Softmax between a Flatten and a Reshape."""
    softmax = matcher.producer(node.inputs[0], "Softmax") if node.op == "Reshape" else None
    flatten = matcher.producer(softmax.inputs[0], "Flatten") if softmax else None
    if not (softmax and flatten) or softmax_axes(softmax, graph := matcher.graph) != (1,):
        return None
    shape, rows = graph.shape(flatten.inputs[0]), graph.shape(flatten.output)
    if shape != graph.shape(node.output) or shape[-1:] != rows[1:]:
        return None
    return Node("Softmax", flatten.inputs, node.outputs, {"axis": len(shape) - 1})


def _mask_in_place(graph: Graph) -> Graph:
    """Reshape(Reshape(scores) + mask) becomes scores + Reshape(mask).

    DETR, BART and CLIP keep rows and heads on one axis, and part them only to add a mask.
    """
    types, constants, producers = dict(graph.types), dict(graph.constants), graph.producers()
    graph, nodes = replace(graph, types=types, constants=constants), []
    for node in graph.nodes:
        matcher = Matcher(graph, producers, [node])
        if found := _parted_for_mask(node, matcher):
            scores, mask, shape = found
            name = graph.unused_name(f"{node.output}~mask")
            types[name] = replace(types[mask], shape=shape)
            if mask in constants:
                constants[name] = constants[mask].reshape(shape)
            else:
                nodes.append(Node("Reshape", (mask,), (name,)))
            origins = sorted({origin for part in matcher.matched for origin in part.origins})
            node = Node("Add", (scores, name), node.outputs, origins=tuple(origins))
        nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))


def _parted_for_mask(node: Node, matcher: Matcher) -> tuple[str, str, Shape] | None:
    """The scores, the mask, and the shape in which that can be added to them as they are."""
    graph = matcher.graph
    is_typed = node.op == "Reshape" and node.output in graph.types
    add = matcher.producer(node.inputs[0], "Add") if is_typed else None
    for parted, mask in operand_orders(add) if add else ():
        if not (parting := matcher.producer(parted, "Reshape")):
            continue
        scores, shape = parting.inputs[0], graph.shape(node.output)
        wide, own = graph.shape(parted), (1, 1, *graph.shape(mask))
        is_round_trip = graph.types[scores] == TensorType(FLOAT, shape) and len(shape) == 3
        if is_round_trip and wide[-2:] == shape[1:] and prod(own[:-2]) in (1, shape[0]):
            return scores, mask, (prod(own[:-2]), *own[-2:])
    return None


def _add_masks(graph: Graph) -> Graph:
    """Where(hidden, lowest, scores) before a Softmax becomes scores + Where(hidden, lowest, 0)."""
    softmaxed = {node.inputs[0] for node in graph.nodes if node.op == "Softmax"}
    types, constants, nodes = dict(graph.types), dict(graph.constants), []
    graph, matcher = (
        replace(graph, types=types, constants=constants),
        Matcher(graph, graph.producers()),
    )
    for node in graph.nodes:
        is_masking = node.op == "Where" and node.output in softmaxed and node.output in types
        for kept, filled in ((2, 1), (1, 2)) if is_masking else ():
            scores, filler = node.inputs[kept], graph.scalar(node.inputs[filled])
            is_plain = types[scores] == types[node.output] and types[scores].dtype == FLOAT
            if (
                is_plain
                and (filler or 0) <= _SWALLOWS_SCORES
                and _scaled_product(scores, matcher)[0]
            ):
                zero, mask = (graph.unused_name(f"{node.output}~{end}") for end in ("zero", "mask"))
                constants[zero], types[zero] = np.zeros((), FLOAT), TensorType(FLOAT, ())
                types[mask] = TensorType(FLOAT, graph.shape(node.inputs[0]))
                choices = (*node.inputs[:kept], zero, *node.inputs[kept + 1 :])
                nodes.append(Node("Where", choices, (mask,)))
                node = replace(node, op="Add", inputs=(scores, mask))
                break
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _match(node: Node, matcher: Matcher, single_use: set[str]) -> Node | None:
    if node.op != "MatMul" or node.inputs[0] not in single_use:
        return None
    graph, unguarded = matcher.graph, _unguarded(node.inputs[0], matcher)
    softmax = matcher.producer(unguarded or node.inputs[0], "Softmax")
    if not softmax or softmax.inputs[0] not in graph.types:
        return None
    shape = graph.shape(softmax.output)
    # Products of plain matrices are a dense layer's, and have faster kernels of their own.
    if len(shape) < 3 or softmax_axes(softmax, graph) != (len(shape) - 1,) or shape[-1] > MAX_KEYS:
        return None
    if not (found := _scores(softmax.inputs[0], matcher, single_use)):
        return None
    product, scale, masks = found
    (q, q_scale), (k, k_scale) = (_unscaled(name, matcher) for name in product.inputs)
    inputs = (q, k, node.inputs[1])
    if graph.shape(product.output) != shape or any(len(graph.shape(x)) < 3 for x in inputs):
        return None
    attributes = {"scale": scale * q_scale * k_scale, "guarded": unguarded is not None}
    return Node("FusedAttention", (*inputs, *masks), node.outputs, attributes)


def _unguarded(name: str, matcher: Matcher) -> str | None:
    """The x of Where(IsNaN(x), 0, x), which PyTorch puts after the Softmax."""
    choice = matcher.producer(name, "Where")
    test = matcher.producer(choice.inputs[0], "IsNaN") if choice else None
    if not (choice and test) or test.inputs != choice.inputs[2:]:
        return None
    return test.inputs[0] if matcher.graph.scalar(choice.inputs[1]) == 0 else None


def _scores(
    name: str, matcher: Matcher, single_use: set[str]
) -> tuple[Node, float, tuple[str, ...]] | None:
    """The product, its scale and the masks. Scores that are needed elsewhere are not fused."""
    if name not in single_use:
        return None
    if not (add := matcher.producer(name, "Add")):
        product, scale = _scaled_product(name, matcher)
        return (product, scale, ()) if product and product.output in single_use else None
    for scores, mask in operand_orders(add):
        if found := _scores(scores, matcher, single_use):
            return *found[:2], (*found[2], *_terms(mask, matcher))
    return None


def _terms(mask: str, matcher: Matcher) -> tuple[str, ...]:
    """A constant bias and a mask are kept apart, since their sum has a value for each pair."""
    add, graph = matcher.producers.get(mask), matcher.graph
    if add and add.op == "Add" and any(name in graph.constants for name in add.inputs):
        matcher.matched.append(add)
        return add.inputs
    return (mask,)


def _scaled_product(name: str, matcher: Matcher) -> tuple[Node | None, float]:
    name, scale = _unscaled(name, matcher)
    return matcher.producer(name, "MatMul"), scale


def _unscaled(name: str, matcher: Matcher) -> tuple[str, float]:
    """The tensor that `name` is a constant multiple of, and that factor."""
    scaling = matcher.producers.get(name)
    if not scaling or scaling.op not in ("Mul", "Div") or name not in matcher.graph.types:
        return name, 1.0
    source, factor = matcher.with_scalar(scaling) or (name, 0.0)
    if not factor or not np.isfinite(factor):
        return name, 1.0
    matcher.matched.append(scaling)
    return source, factor if scaling.op == "Mul" else 1 / factor
