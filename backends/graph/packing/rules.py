"""How each operator runs on packed rows. Two operators are new, and only they see the sequences:

Segment          (x, firsts, lasts): combines each sequence's rows into one, or keeps running totals
PackedAttention  (q, k, v, positions, owners, lasts, key mask, bias), with rows of [heads, width]
"""

from collections.abc import Callable, Mapping
from functools import reduce
from math import prod

import numpy as np

from duolane.backends.graph.formulas import COMPOSED, FORMULAS
from duolane.backends.graph.ir import REINTERPRET, Graph, Node, reduced_axes, softmax_axes
from duolane.backends.graph.packing.layout import (
    FIRSTS,
    LASTS,
    OWNERS,
    POSITIONS,
    SEQUENCES,
    PackedLayout,
)
from duolane.backends.graph.packing.rewriter import NotPackable, Rewriter
from duolane.backends.graph.passes.simplify import prune
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensor

_TYPED = (
    "Cast Where Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf Not And Or Xor "
    "BitwiseNot BitwiseAnd BitwiseOr BitwiseXor"
)
_SEGMENTS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
_OTHER_REDUCTIONS = "ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
_MIXES_TOKENS = "it works across tokens"


def pack(
    long: Graph, short: Graph, lengths: tuple[int, int], capacity: tuple[int, int]
) -> tuple[Graph, PackedLayout]:
    """The graphs are one model's at two `lengths`, after the common passes, for a batch of one."""
    if [_outline(node) for node in long.nodes] != [_outline(node) for node in short.nodes]:
        raise UnsupportedModel("The model's nodes depend on the length.")
    culprit = "the model"
    try:
        rewriter = Rewriter(long, short, lengths, capacity)
        for node in long.nodes:
            culprit = node.op
            if node.op not in _RULES:
                raise NotPackable("it has no packed form")
            for name in (*node.reads, node.output):
                rewriter.token_axes(name)
            _RULES[node.op](node, rewriter)
        culprit = "the model"
        graph = prune(rewriter.finish())
    except NotPackable as reason:
        raise UnsupportedModel(f"Run-time sizes do not suit {culprit}: {reason}.") from reason
    return graph, PackedLayout(lengths[0], capacity, rewriter.forms)


def _outline(node: Node) -> tuple[object, ...]:
    return node.op, node.inputs, node.outputs, repr(node.attributes)


def _rank(name: str, rewriter: Rewriter) -> int:
    return len(rewriter.long.shape(name))


def _apart_from_tokens(name: str, axes: tuple[int, ...], rewriter: Rewriter) -> tuple[int, ...]:
    """The axes as the packed tensor numbers them. None may run over tokens."""
    axes = tuple(axis % _rank(name, rewriter) for axis in axes)
    if {*axes} & {*rewriter.token_axes(name)}:
        raise NotPackable(_MIXES_TOKENS)
    return tuple(axis + 1 for axis in axes)


def _fixed(name: str, rewriter: Rewriter) -> Tensor:
    if not rewriter.is_constant(name) or rewriter.token_axes(name):
        raise NotPackable("its arguments or weights are not constant")
    return rewriter.value(name)


def _elementwise(node: Node, rewriter: Rewriter) -> None:
    rank = _rank(node.output, rewriter)
    axis = rewriter.common_axis(node.inputs, rank)
    inputs = [rewriter.operand(name, rank, axis) for name in node.inputs]
    if axis is None and all(map(rewriter.is_constant, node.inputs)):
        inputs[0] = rewriter.rows(node.inputs[0], rank, axis)
    rewriter.emit(node, inputs, axis)


def _reshape(node: Node, rewriter: Rewriter) -> None:
    x = node.inputs[0]
    before, after = (
        {prod(rewriter.long.shape(name)[:axis]): axis for axis in rewriter.token_axes(name)}
        for name in (x, node.output)
    )
    if before.keys() != after.keys():
        raise NotPackable(_MIXES_TOKENS)
    moved = {before[outer]: after[outer] for outer in before}
    axis = rewriter.varying_axis(x)
    rewriter.emit(node, [rewriter.own_rows(x)], None if axis is None else moved[axis], "Reshape")


def _transpose(node: Node, rewriter: Rewriter) -> None:
    x, rank = node.inputs[0], _rank(node.output, rewriter)
    order = [axis % rank for axis in node.attributes.get("perm", range(rank)[::-1])]
    axis = rewriter.varying_axis(x)
    moved = None if axis is None else order.index(axis)
    rewriter.emit(node, [rewriter.own_rows(x)], moved, perm=(0, *(i + 1 for i in order)))


def _expand(node: Node, rewriter: Rewriter) -> None:
    x, rank = node.inputs[0], _rank(node.output, rewriter)
    axis = rewriter.varying_axis(x, rank)
    rewriter.emit(node, [rewriter.rows(x, rank, axis)], axis)


def _concat(node: Node, rewriter: Rewriter) -> None:
    rank, along = _rank(node.output, rewriter), (node.attributes["axis"],)
    [shifted] = {_apart_from_tokens(name, along, rewriter)[0] for name in node.inputs}
    axis = rewriter.common_axis(node.inputs, rank)
    rewriter.emit(node, [rewriter.rows(x, rank, axis) for x in node.inputs], axis, axis=shifted)


def _along_one_axis(node: Node, rewriter: Rewriter) -> None:
    """Split, ArgMax and ArgMin."""
    x = node.inputs[0]
    [along] = _apart_from_tokens(x, (node.attributes.get("axis", 0),), rewriter)
    if (axis := rewriter.varying_axis(x)) is not None and axis >= along:
        axis -= _rank(x, rewriter) - _rank(node.output, rewriter)
    rewriter.emit(node, [rewriter.own_rows(x)], axis, axis=along)


def _normalize(node: Node, rewriter: Rewriter) -> None:
    x, is_softmax = node.inputs[0], node.op != "Normalize"
    given = softmax_axes(node, rewriter.long) if is_softmax else node.attributes["axes"]
    axes = _apart_from_tokens(x, given, rewriter)
    rewriter.emit(node, [rewriter.own_rows(x)], rewriter.varying_axis(x), axis=axes[0], axes=axes)


def _end_token(x: str, axis: int, indices: tuple[int, int], rewriter: Rewriter) -> str:
    """Each sequence's first or last row. `indices` are what the model takes at each length."""
    pairs = list(zip(indices, rewriter.lengths, strict=True))
    if (varies := rewriter.varying_axis(x)) not in (axis, None):
        raise NotPackable(_MIXES_TOKENS)
    if indices != (0, 0) and not all(index in (-1, length - 1) for index, length in pairs):
        raise NotPackable("it takes a token other than the first or the last")
    if varies is None:  # a value of the sequence, which all its tokens were given
        return rewriter.own_rows(x)
    ends = FIRSTS if indices == (0, 0) else LASTS
    return rewriter.add("Gather", [rewriter.own_rows(x), ends], rewriter.cell(x), SEQUENCES)


def _slice(node: Node, rewriter: Rewriter) -> None:
    x, graphs = node.inputs[0], (rewriter.long, rewriter.short)
    if not all(rewriter.is_constant(name) for name in node.inputs[1:] if name):
        raise NotPackable("its arguments are not constant")
    starts, short_starts = (graph.argument(node, "starts", 1) for graph in graphs)
    for name in filter(None, node.inputs[3:]):
        _fixed(name, rewriter)
    axes = rewriter.long.argument(node, "axes", 3) or range(len(starts))
    steps = rewriter.long.argument(node, "steps", 4) or (1,) * len(starts)
    packed, varies, cuts = rewriter.own_rows(x), rewriter.varying_axis(x), []
    for given, start, short_start, step in zip(axes, starts, short_starts, steps, strict=True):
        axis = given % _rank(x, rewriter)
        if axis not in rewriter.token_axes(x) and start == short_start:
            _apart_from_tokens(node.output, (axis,), rewriter)
            cuts.append((start, axis + 1, step))
        elif axis in rewriter.token_axes(x) and rewriter.long.shape(node.output)[axis] == 1:
            packed, varies = _end_token(x, axis, (start, short_start), rewriter), None
        elif (
            axis not in {*rewriter.token_axes(x)} & {*rewriter.token_axes(node.output)} or step != 1
        ):
            raise NotPackable(_MIXES_TOKENS)
    arguments = dict(zip(("starts", "axes", "steps"), zip(*cuts, strict=True), strict=False))
    rewriter.emit(node, [packed], varies, "Slice", **arguments)


def _gather(node: Node, rewriter: Rewriter) -> None:
    x, indices = node.inputs
    along, varies = node.attributes.get("axis", 0) % _rank(x, rewriter), rewriter.varying_axis(x)
    if not rewriter.is_constant(indices):
        if along:
            raise NotPackable("it looks up along an inner axis")
        inputs = [rewriter.constant(_fixed(x, rewriter)), indices]
        rewriter.emit(node, inputs, rewriter.varying_axis(indices), "Gather")
    elif along not in rewriter.token_axes(x):
        if varies is not None and varies > along:
            varies += _rank(indices, rewriter) - 1
        inputs = [rewriter.own_rows(x), rewriter.constant(_fixed(indices, rewriter))]
        rewriter.emit(node, inputs, varies, axis=along + 1)
    elif rewriter.long.constants[indices].size == 1:
        long, short = (int(g.constants[indices].item()) for g in (rewriter.long, rewriter.short))
        rewriter.emit(node, [_end_token(x, along, (long, short), rewriter)], None, "Reshape")
    else:
        _spread(node, rewriter.value(indices), along, rewriter)


def _gather_points(node: Node, rewriter: Rewriter) -> None:
    x, indices = node.inputs
    along, rank = rewriter.varying_axis(x), _rank(x, rewriter)
    if along is None or node.attributes.get("batch_dims") or not rewriter.is_constant(indices):
        raise NotPackable(_MIXES_TOKENS)
    points = rewriter.value(indices)
    if points.shape[-1] != rank or np.delete(points, along, axis=-1).any():
        raise NotPackable(_MIXES_TOKENS)
    _spread(node, points[..., along], 0, rewriter)


def _spread(node: Node, indices: Tensor, first_axis: int, rewriter: Rewriter) -> None:
    """A look-up of each token's own single value, which is how some exports expand a mask."""
    x, length = node.inputs[0], rewriter.lengths[0]
    is_identity = np.array_equal(indices.reshape(-1), np.arange(length)) and length in indices.shape
    axis = first_axis + indices.shape.index(length) if is_identity else None
    if axis not in rewriter.token_axes(node.output) or prod(rewriter.cell(x)) > 1:
        raise NotPackable(_MIXES_TOKENS)
    rows = rewriter.rows(x, _rank(x, rewriter), axis)
    rewriter.emit(
        node, [rewriter.reshape(rows, (1,) * _rank(node.output, rewriter))], axis, "Expand"
    )


def _reduce(node: Node, rewriter: Rewriter) -> None:
    x = node.inputs[0]
    if name := node.input(1):
        _fixed(name, rewriter)
    axes, varies = reduced_axes(node, rewriter.long), rewriter.varying_axis(x)
    crosses = varies in axes and node.op in _SEGMENTS
    own = tuple(axis for axis in axes if not (crosses and axis == varies))
    shifted, packed = _apart_from_tokens(x, own, rewriter), rewriter.own_rows(x)
    cell = tuple(1 if axis in own else size for axis, size in enumerate(rewriter.cell(x)))
    if cell != rewriter.cell(x) or node.op not in _SEGMENTS:
        packed = rewriter.add(node.op, [packed], cell, axes=shifted, noop_with_empty_axes=1)
    if crosses:
        packed = rewriter.add("Segment", [packed, FIRSTS, LASTS], cell, SEQUENCES, of=node.op)
        varies = None
    elif varies is not None and _rank(node.output, rewriter) < len(cell):
        varies -= sum(axis < varies for axis in axes)
    rewriter.emit(node, [packed], varies, "Reshape")


def _running_sum(node: Node, rewriter: Rewriter) -> None:
    x = node.inputs[0]
    axis = int(_fixed(node.inputs[1], rewriter).item()) % _rank(x, rewriter)
    if axis != rewriter.varying_axis(x) or any(node.attributes.values()):
        raise NotPackable("only a plain sum along the tokens is supported")
    rewriter.emit(node, [rewriter.own_rows(x), FIRSTS, LASTS], axis, "Segment", of="CumSum")


def _product(node: Node, rewriter: Rewriter) -> None:
    x, weights = node.inputs[0], [_fixed(name, rewriter) for name in node.reads[1:]]
    _apart_from_tokens(x, (-1,), rewriter)
    if weights[0].ndim != 2 or node.attributes.get("transA"):
        raise NotPackable("only a product with a plain matrix of weights is supported")
    rows, axis = rewriter.own_rows(x), rewriter.varying_axis(x)
    if node.op != "Gemm":
        rewriter.emit(node, [rows, *map(rewriter.constant, weights)], axis)
        return
    matrix = weights[0].T if node.attributes.get("transB") else weights[0]
    alpha, beta = (np.float32(node.attributes.get(name, 1)) for name in ("alpha", "beta"))
    inputs = [rows, rewriter.constant(matrix if alpha == 1 else matrix * alpha)]
    if len(weights) == 1 or not beta:
        rewriter.emit(node, inputs, axis, "MatMul")
    else:
        product = rewriter.add("MatMul", inputs, rewriter.cell(node.output))
        rewriter.emit(node, [product, rewriter.constant(weights[1] * beta)], axis, "Add")


def _attention(node: Node, rewriter: Rewriter) -> None:
    rank = _rank(node.output, rewriter)
    batch, width = rewriter.cell(node.output)[:-2], rewriter.cell(node.output)[-1]
    heads, queries, keys = prod(batch), rank - 2, rank - 1
    operands = []
    for name, axis in zip(node.inputs, (queries, keys, queries), strict=False):
        is_usual = rewriter.token_axes(name) == (axis,) and rewriter.cell(name)[:-2] == batch
        if not is_usual:
            raise NotPackable("its queries, keys and values are not those of one sequence")
        cell = (heads, prod(rewriter.cell(name)[-2:]))
        operands.append(rewriter.reshape(rewriter.rows(name, rank, axis), cell))

    masks, biases = [], []
    for name in node.inputs[3:]:
        if rewriter.is_constant(name):
            biases.append(rewriter.value(name))
        elif rewriter.varying_axis(name, rank) in (keys, None):
            expanded = rewriter.add("Expand", [rewriter.rows(name, rank, keys)], (*batch, 1, 1))
            masks.append(rewriter.reshape(expanded, (heads,)))
        else:
            raise NotPackable("its mask varies with the query")
    mask = reduce(lambda a, b: rewriter.add("Add", [a, b], (heads,)), masks) if masks else ""
    bias = ""
    if any(each.any() for each in biases):
        total, pairs = reduce(np.add, biases), (rewriter.lengths[0],) * 2
        own = batch if prod(total.shape[:-2]) > 1 else (1,) * len(batch)
        bias = rewriter.constant(np.broadcast_to(total, (*own, *pairs)).reshape(-1, *pairs))
    inputs = [*operands, POSITIONS, OWNERS, LASTS, mask, bias]
    result = rewriter.add("PackedAttention", inputs, (heads, width), **node.attributes)
    rewriter.emit(node, [result], queries, "Reshape")


_RULES: Mapping[str, Callable[[Node, Rewriter], None]] = {
    **dict.fromkeys((*FORMULAS, *_TYPED.split(), COMPOSED, REINTERPRET), _elementwise),
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Split", "ArgMax", "ArgMin"), _along_one_axis),
    **dict.fromkeys(("Normalize", "Softmax", "LogSoftmax"), _normalize),
    **dict.fromkeys((*_SEGMENTS, *_OTHER_REDUCTIONS.split()), _reduce),
    **dict.fromkeys(("MatMul", "Gemm", "QGemm"), _product),
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concat,
    "Slice": _slice,
    "Gather": _gather,
    "GatherND": _gather_points,
    "CumSum": _running_sum,
    "FusedAttention": _attention,
}
