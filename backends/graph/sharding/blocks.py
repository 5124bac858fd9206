"""Finds the attentions and MLPs of a graph, and how each tensor inside them is to be cut.

A *block* ends in a product with weights. The search walks back from there, through nodes that treat
each head or inner value by itself, until it meets the products that the block begins with.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np

from duolane.backends.graph.formulas import COMPOSED, FORMULAS
from duolane.backends.graph.ir import FLOAT, Graph, Node
from duolane.models.spec import Tensor

HEAD_AXIS = {"PackedAttention": -2, "FusedAttention": -3}
_UNUSED = -1


@dataclass(frozen=True, slots=True, eq=False)
class Cut:
    """Which *unit*, a head or an inner value, each index along one axis of a tensor belongs to."""

    axis: int  # from the end, as operands broadcast
    units: Tensor


_Operands: TypeAlias = Sequence[Cut | None]  # for a node's first inputs. None stays whole


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    last: Node
    units: int
    has_heads: bool
    cuts: Mapping[str, Cut]  # of the tensors that are computed inside it
    operands: Mapping[str, _Operands]  # of its nodes, by their first outputs


class _Mixes(Exception):
    """A node needs values of several units."""


def find_blocks(graph: Graph) -> Iterator[Block]:
    """In running order. No two share a node."""
    producers, readers = graph.producers(), graph.readers()
    taken: set[str] = set()
    head_widths = {graph.shape(node.output)[-1] for node in graph.nodes if node.op in HEAD_AXIS}
    ends = (i for i, node in enumerate(graph.nodes) if _depth_axis(node, graph) is not None)
    for position, head_width in product(ends, (*head_widths, 0)):
        with suppress(_Mixes):
            block = _trace(graph, position, head_width)
            is_closed = all(
                name in producers
                and name not in graph.outputs
                and all(reader.output in block.operands for reader in readers[name])
                for name in block.cuts
            )
            if is_closed and taken.isdisjoint(block.operands) and _is_wanted(block, graph):
                taken.update(block.operands)
                yield block


def _is_wanted(block: Block, graph: Graph) -> bool:
    """An MLP gives as many values as it takes. A classifier's head is not worth an all-reduce."""
    inside = (node for node in graph.nodes if node.output in block.cuts)
    widths = {graph.shape(n.inputs[0])[-1] for n in inside if _depth_axis(n, graph) is not None}
    return block.has_heads or widths == {graph.shape(block.last.output)[-1]}


def _depth_axis(node: Node, graph: Graph) -> int | None:
    """The axis of the weights that is summed over, if the node is a plain product with weights."""
    if node.op not in ("MatMul", "Gemm") or node.attributes.get("transA"):
        return None
    weights, tensors = graph.constants.get(node.inputs[1]), (node.inputs[0], node.output)
    if weights is None or weights.ndim != 2 or node.inputs[0] in graph.constants:
        return None
    if any(name not in graph.types or graph.types[name].dtype != FLOAT for name in tensors):
        return None
    return -1 if node.attributes.get("transB") else -2


def _trace(graph: Graph, position: int, head_width: int) -> Block:
    """The attention, or without `head_width` the MLP, that ends at this product."""
    last = graph.nodes[position]
    units = np.arange(graph.shape(last.inputs[0])[-1], dtype=np.int32) // (head_width or 1)
    cuts, pending = {last.inputs[0]: Cut(-1, units)}, {last.inputs[0]}
    depth = Cut(_depth_axis(last, graph) or 0, units)
    operands: dict[str, _Operands] = {last.output: (Cut(-1, units), depth)}
    has_heads = False
    for node in reversed(graph.nodes[:position]):
        if pending.isdisjoint(node.outputs):
            continue
        pending -= {*node.outputs}
        is_known = all(name in cuts for name in node.outputs) and all(
            name in graph.types for name in node.reads
        )
        if not is_known or node.op not in _RULES or cuts[node.output].units.min() == _UNUSED:
            raise _Mixes
        has_heads |= node.op in HEAD_AXIS
        operands[node.output] = _RULES[node.op](node, [cuts[y] for y in node.outputs], graph)
        # An attention's masks are shared with other layers, so they are computed whole.
        followed = node.inputs[:3] if node.op in HEAD_AXIS else node.inputs
        for name, cut in zip(followed, operands[node.output], strict=False):
            if cut and name not in graph.constants:
                cuts[name] = _merged(cuts.get(name, cut), cut)
                pending.add(name)
    if has_heads != (head_width > 0):
        raise _Mixes
    return Block(last, int(units[-1]) + 1, has_heads, cuts, operands)


def _merged(known: Cut, cut: Cut) -> Cut:
    if known.axis != cut.axis:
        raise _Mixes
    units = np.maximum(known.units, cut.units)
    if any(((each.units != units) & (each.units != _UNUSED)).any() for each in (known, cut)):
        raise _Mixes
    return Cut(cut.axis, units)


def _unless_broadcast(name: str, cut: Cut, graph: Graph) -> Cut | None:
    shape = graph.shape(name) if name else ()
    return cut if len(shape) >= -cut.axis and shape[cut.axis] > 1 else None


def _from_end(axis: int, node: Node, graph: Graph) -> int:
    rank = len(graph.shape(node.inputs[0]))
    return axis % rank - rank


def _product(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    [cut], depth = cuts, _depth_axis(node, graph)
    if depth is None or cut.axis != -1:
        raise _Mixes
    bias = _unless_broadcast(node.input(2) or "", cut, graph)
    return None, Cut(-3 - depth, cut.units), bias


def _elementwise(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    inputs = node.inputs[:1] if node.op == "Expand" else node.inputs
    return [_unless_broadcast(name, cuts[0], graph) for name in inputs]


def _reshape(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    [cut], skipped = cuts, graph.types[node.output].rows is not None
    before, after = (graph.shape(name)[skipped:] for name in (node.inputs[0], node.output))
    spread = np.broadcast_to(cut.units.reshape(-1, *[1] * (-1 - cut.axis)), after).reshape(before)
    for axis in range(-len(before), 0):
        lines = np.moveaxis(spread, axis, -1).reshape(-1, before[axis])
        if before[axis] > 1 and (lines == lines[0]).all():
            return [Cut(axis, lines[0].copy())]
    raise _Mixes


def _transpose(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    order = node.attributes.get("perm", range(len(graph.shape(node.output)))[::-1])
    return [Cut(_from_end(order[cuts[0].axis], node, graph), cuts[0].units)]


def _split(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    axis = _from_end(node.attributes.get("axis", 0), node, graph)
    if all(cut.axis == axis for cut in cuts):  # one product for queries, keys and values
        return [Cut(axis, np.concatenate([cut.units for cut in cuts]))]
    return [[_merged(cuts[0], cut) for cut in cuts][-1]]


def slice_bounds(node: Node, graph: Graph) -> dict[int, tuple[int, int]]:
    """A Slice's start and step, by axis from the end."""
    starts, shape = graph.argument(node, "starts", 1), graph.shape(node.inputs[0])
    axes = graph.argument(node, "axes", 3) or range(len(starts))
    steps = graph.argument(node, "steps", 4) or (1,) * len(starts)
    return {
        _from_end(axis, node, graph): (max(0, start + shape[axis] * (start < 0)), step)
        for axis, start, step in zip(axes, starts, steps, strict=True)
    }


def _slice(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    if not all(name in graph.constants for name in node.reads[1:]):
        raise _Mixes
    [cut] = cuts
    start, step = slice_bounds(node, graph).get(cut.axis, (0, 1))
    if step != 1:
        raise _Mixes
    after = graph.shape(node.inputs[0])[cut.axis] - start - len(cut.units)
    return [Cut(cut.axis, np.pad(cut.units, (start, after), constant_values=_UNUSED))]


def _along_other_axes(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    axes = node.attributes["axes"] if node.op == "Normalize" else [node.attributes["axis"]]
    if cuts[0].axis in (_from_end(axis, node, graph) for axis in axes):
        raise _Mixes
    return [cuts[0]] * len(node.inputs)


def _gather(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    """Only of one of the queries, keys and values, which lie along an outer axis."""
    axis = _from_end(node.attributes.get("axis", 0), node, graph)
    if graph.scalar(node.inputs[1]) is None or cuts[0].axis <= axis:
        raise _Mixes
    return cuts


def _attention(node: Node, cuts: Sequence[Cut], graph: Graph) -> _Operands:
    [cut] = cuts
    if cut.axis != HEAD_AXIS[node.op]:
        raise _Mixes
    if node.op == "FusedAttention":
        return [_unless_broadcast(name, cut, graph) for name in node.inputs]
    mask = _unless_broadcast(node.inputs[6], Cut(-1, cut.units), graph)
    bias = _unless_broadcast(node.inputs[7], Cut(-3, cut.units), graph)
    return cut, cut, cut, None, None, None, mask, bias


_RULES: Mapping[str, Callable[[Node, Sequence[Cut], Graph], _Operands]] = {
    **dict.fromkeys((*FORMULAS, COMPOSED, "Expand"), _elementwise),
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    **dict.fromkeys(("Concat", "Normalize"), _along_other_axes),
    **dict.fromkeys(HEAD_AXIS, _attention),
    "Transpose": _transpose,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
}
