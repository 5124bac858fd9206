"""The attention operators, as the products and the Softmax that `fuse_attention` recognises.

Queries and values are [batch, head, token, depth], and keys [batch, head, depth, token]. The
tokens keep an axis of their own throughout, and a mask of keys stays [batch, 1, 1, token].
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from onnx import TensorProto

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.composites.integers import (
    column_scales,
    integer_weights,
    scaled_product,
)
from duolane.backends.graph.contrib import MICROSOFT, projection_sizes
from duolane.backends.graph.ir import FLOAT, LARGEST, Node

_BY_HEAD, _KEYS_BY_HEAD = (0, 2, 1, 3), (0, 2, 3, 1)  # from [batch, token, head, depth]
_KEYS_LAST = (0, 1, 3, 2)
_TAKE_LENGTHS = [MICROSOFT + op for op in ("Attention", "MultiHeadAttention", "QAttention")]


def _attention(node: Node, expansion: Expansion) -> str:
    _decline_cache(node, 4, 6)
    x, weights = node.inputs[:2]
    projections = []
    for start, stop in _columns(node, expansion):
        matrix = expansion.part(weights, 1, start, stop)
        y = expansion.add("MatMul", x, matrix, shape=expansion.resized(x, 2, stop - start))
        projections.append(_biased(y, node.input(2), start, expansion))
    return _multi_head(projections, node.input(3), node.input(5), expansion)


def _quantized_attention(node: Node, expansion: Expansion) -> str:
    _decline_cache(node, 8)
    x, matrix, bias, scale, matrix_scale = node.inputs[:5]
    weights = integer_weights(matrix, node.input(7), expansion)
    scales = column_scales(matrix_scale, weights.shape[1], expansion)
    projections = []
    for start, stop in _columns(node, expansion):
        own = weights[:, start:stop], scales[start:stop]
        y = scaled_product(x, scale, node.input(6), *own, expansion)
        projections.append(_biased(y, bias, start, expansion))
    return _multi_head(projections, node.input(5), None, expansion)


def _multi_head_attention(node: Node, expansion: Expansion) -> str:
    _decline_cache(node, 6, 7, 8, 9)
    projections, start = [], 0
    for name in node.inputs[:3]:
        shape = expansion.shape(name)
        # Keys and values that come by head have had their bias added.
        projections.append(
            _biased(name, node.input(3), start, expansion) if len(shape) == 3 else name
        )
        start += shape[-1]
    return _multi_head(projections, node.input(4), node.input(5), expansion)


def _decline_cache(node: Node, *positions: int) -> None:
    if any(map(node.input, positions)):
        raise Declined("a cache of past keys and values is not supported")
    if node.attributes.get("do_rotary"):
        raise Declined("rotary embeddings are not supported")


def _columns(node: Node, expansion: Expansion) -> Iterator[tuple[int, int]]:
    sizes = projection_sizes(node, expansion.types)
    if expansion.shape(node.inputs[1]) != (expansion.shape(node.inputs[0])[2], sum(sizes)):
        raise Declined("its shapes do not match")
    return pairwise(accumulate(sizes, initial=0))


def _biased(x: str, bias: str | None, start: int, expansion: Expansion) -> str:
    stop = start + expansion.shape(x)[-1]
    return expansion.plus(x, bias and expansion.part(bias, 0, start, stop))


def _multi_head(
    projections: Sequence[str], mask: str | None, bias: str | None, expansion: Expansion
) -> str:
    """What ONNX Runtime's operators do once they have their queries, keys and values."""
    attributes = expansion.node.attributes
    q, k, v = _by_head(projections, (attributes["num_heads"],) * 3, expansion)
    batch, _, queries, depth = expansion.shape(q)
    keys = expansion.shape(k)[3]
    terms = [bias] if bias else []
    if attributes.get("unidirectional"):
        if queries != keys:
            raise Declined("a causal mask needs as many queries as keys")
        terms.append(_causal(queries, keys, expansion))
    if mask:
        hidden = expansion.constant(attributes.get("mask_filter_value", -10_000))
        visible = _visible(mask, batch, queries, keys, expansion)
        terms.append(expansion.where(visible, expansion.constant(0), hidden))
    scores = _scores(q, k, attributes.get("scale") or depth**-0.5, expansion)
    return _join_heads(_weighted(scores, terms, v, expansion), expansion)


def _visible(mask: str, batch: int, queries: int, keys: int, expansion: Expansion) -> str:
    """Which keys count, from any of the forms that ONNX Runtime's masks take."""
    shape, dtype = expansion.shape(mask), expansion.types[mask].dtype
    if shape in ((batch, keys), (batch, queries, keys)):
        flags = expansion.reshape(mask, (batch, 1, queries if len(shape) == 3 else 1, keys))
        return expansion.compare("Greater", flags, expansion.constant(0, dtype))
    if shape not in ((batch,), (2 * batch,)):
        raise Declined("the shape of its mask is not supported")
    # Where each text ends, and then perhaps where each starts.
    positions = expansion.constant(np.arange(keys).reshape(1, 1, 1, keys), dtype)
    ends, *starts = (
        expansion.reshape(expansion.part(mask, 0, first, first + batch), (batch, 1, 1, 1))
        for first in range(0, shape[0], batch)
    )
    visible = expansion.compare("Less", positions, ends)
    if not starts:
        return visible
    return expansion.add("And", visible, expansion.compare("GreaterOrEqual", positions, starts[0]))


def _sum(node: Node, expansion: Expansion) -> str:
    """The optimiser finds where each text ends by summing its mask, which floats do as well.

    Other sums of integers may be too large for that, and stay as they are.
    """
    graph, shape = expansion.graph, expansion.shape(node.output)
    x, *arguments = node.inputs
    dtype = expansion.types[x].dtype
    is_mask = dtype == np.int32 and node.output not in graph.outputs
    if is_mask and all(each.op in _TAKE_LENGTHS for each in graph.readers()[node.output]):
        x = expansion.cast(x, FLOAT)
    total = expansion.add(node.op, x, *arguments, shape=shape, **node.attributes)
    return total if x == node.inputs[0] else expansion.cast(total, dtype)


def _standard_attention(node: Node, expansion: Expansion) -> str:
    _decline_cache(node, 4, 5, 6)
    attributes = node.attributes
    if max(attributes.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0:
        raise Declined("sliding windows are not supported")
    if attributes.get("softmax_precision") in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        raise Declined("its Softmax would be more precise than it asks for")
    heads = [attributes.get(f"{kind}_num_heads", 0) for kind in ("q", "kv", "kv")]
    q, k, v = _by_head(node.inputs[:3], heads, expansion)
    _, count, queries, depth = expansion.shape(q)
    _, shared, _, keys = expansion.shape(k)
    if 1 < shared < count:  # each head of keys and values serves a group of query heads
        k, v = (expansion.take(x, 1, np.arange(count) // (count // shared)) for x in (k, v))
    scores = _scores(q, k, attributes.get("scale", depth**-0.5), expansion)
    if (cap := attributes.get("softcap", 0)) > 0:
        limit = expansion.constant(cap)
        bounded = expansion.add("Tanh", expansion.add("Div", scores, limit))
        scores = expansion.add("Mul", bounded, limit)
    terms = [_causal(queries, keys, expansion)] if attributes.get("is_causal") else []
    if mask := node.input(3):
        terms.append(_additive(mask, keys, expansion))
    y = _weighted(scores, terms, v, expansion)
    if mask:
        y = expansion.add("Mul", y, _sees_a_key(terms, expansion))
    return y if len(expansion.shape(node.output)) == 4 else _join_heads(y, expansion)


def _additive(mask: str, keys: int, expansion: Expansion) -> str:
    """The mask as finite floats, so that a query which sees no key gives no NaN."""
    dtype, lowest = expansion.types[mask].dtype, expansion.constant(-LARGEST)
    if expansion.shape(mask)[-1:] != (keys,):
        raise Declined("the shape of its mask is not supported")
    if dtype == np.bool_:
        return expansion.where(mask, expansion.constant(0), lowest)
    return expansion.add("Max", mask, lowest)


def _sees_a_key(terms: Sequence[str], expansion: Expansion) -> str:
    """1 for each query, or 0 if all its keys are masked: ONNX defines its result as zeros."""
    total = expansion.plus(terms[0], terms[1] if len(terms) > 1 else None)
    *others, _ = expansion.shape(total)
    best = expansion.add("ReduceMax", total, shape=(*others, 1), axes=(len(others),))
    return expansion.cast(expansion.compare("Greater", best, expansion.constant(-LARGEST)), FLOAT)


def _by_head(tensors: Sequence[str], heads: Sequence[int], expansion: Expansion) -> list[str]:
    """Queries, keys and values, each from [batch, token, width] or [batch, head, token, depth]."""
    results = []
    for x, count, is_key in zip(tensors, heads, (False, True, False), strict=True):
        shape = expansion.shape(x)
        if 0 in shape:
            raise Declined("a tensor is empty")
        if len(shape) == 4:
            results.append(expansion.transpose(x, _KEYS_LAST) if is_key else x)
        elif len(shape) == 3 and count > 0 and shape[2] % count == 0:
            split = expansion.reshape(x, (*shape[:2], count, shape[2] // count))
            results.append(expansion.transpose(split, _KEYS_BY_HEAD if is_key else _BY_HEAD))
        else:
            raise Declined("its shapes do not match")
    return results


def _join_heads(x: str, expansion: Expansion) -> str:
    batch, heads, queries, depth = expansion.shape(x)
    return expansion.reshape(expansion.transpose(x, _BY_HEAD), (batch, queries, heads * depth))


def _causal(queries: int, keys: int, expansion: Expansion) -> str:
    return expansion.constant(np.triu(np.full((1, 1, queries, keys), -np.inf, FLOAT), 1))


def _scores(q: str, k: str, scale: float, expansion: Expansion) -> str:
    products = expansion.add("MatMul", q, k, shape=expansion.resized(q, 3, expansion.shape(k)[3]))
    return expansion.add("Mul", products, expansion.constant(scale))


def _weighted(scores: str, terms: Sequence[str], v: str, expansion: Expansion) -> str:
    """softmax(scores + terms) @ v."""
    for term in terms:
        scores = expansion.add("Add", scores, term)
    shares = expansion.add("Softmax", scores, axis=3)
    shape = expansion.resized(shares, 3, expansion.shape(v)[3])
    return expansion.add("MatMul", shares, v, shape=shape)


COMPOSITES: dict[str, Composite] = {
    "Attention": _standard_attention,
    "ReduceSum": _sum,
    MICROSOFT + "Attention": _attention,
    MICROSOFT + "MultiHeadAttention": _multi_head_attention,
    MICROSOFT + "QAttention": _quantized_attention,
}
