"""A rank's part of a graph that has had the common passes, packed or not. One operator is new:

AllReduce  (x): the sum of all ranks' x. Nothing else reads x, so it may work in place
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType
from duolane.backends.graph.passes.quantized import QUANTIZED_LAYERS
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.graph.sharding.blocks import (
    HEAD_AXIS,
    Block,
    Cut,
    find_blocks,
    slice_bounds,
)
from duolane.backends.graph.sharding.shares import check_heads, share_out
from duolane.models.errors import BadConfig
from duolane.models.spec import Tensor

ALL_REDUCE = "AllReduce"

_VECTOR = 16  # a wide MLP is shared out in whole vectors
_LARGE_TABLE = 0.02  # of all weights: a table that is worth an all-reduce of its own


def split_graph(graph: Graph, ranks: int) -> Iterator[Graph]:
    """Each rank's graph. All take the same inputs, and give the same outputs. Raises BadConfig."""
    attentions = [node for node in graph.nodes if node.op in HEAD_AXIS]
    for node in attentions:
        check_heads(graph.shape(node.output)[HEAD_AXIS[node.op]], ranks)
    if attentions and any(node.op in QUANTIZED_LAYERS for node in graph.nodes):
        raise BadConfig(f"shards is {ranks}, but only an encoder in FP32 can be split.")
    blocks = [block for block in find_blocks(graph) if block.units >= ranks]
    if not any(block.has_heads for block in blocks):
        why = "it has no attention"
        if attentions:
            why = "its attention does not lie between plain products with FP32 weights"
        raise BadConfig(
            f"shards is {ranks}, but the model has nothing to split: {why}. Only a Transformer's "
            "layers are split. Replicas add throughput for any model."
        )
    for rank in range(ranks):
        part = _Part(graph, rank, ranks)
        for kind in (True, False):
            for turn, block in enumerate(each for each in blocks if each.has_heads == kind):
                part.keep_share(block, turn)
        for node in _large_lookups(graph):
            part.keep_words(node)
        yield part.finish()


def _large_lookups(graph: Graph) -> Iterator[Node]:
    """The embeddings. A table that others read too must stay whole anyway."""
    large = _LARGE_TABLE * sum(each.nbytes for each in graph.constants.values())
    single_use = graph.single_use()
    for node in graph.nodes:
        table = graph.constants.get(node.inputs[0]) if node.op == "Gather" else None
        if table is not None and table.ndim == 2 and table.dtype == FLOAT and table.nbytes > large:
            is_plain = not node.attributes.get("axis") and node.inputs[1] not in graph.constants
            if is_plain and node.inputs[0] in single_use:
                yield node


class _Part:
    def __init__(self, whole: Graph, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = whole, rank, ranks
        self._types, self._constants = dict(whole.types), dict(whole.constants)
        self._graph = replace(whole, types=self._types, constants=self._constants)
        # What takes the place of each node, by its first output.
        self._nodes = {node.output: [node] for node in whole.nodes}

    def finish(self) -> Graph:
        nodes = tuple(node for each in self._nodes.values() for node in each)
        return prune(replace(self._graph, nodes=nodes))

    def keep_share(self, block: Block, turn: int) -> None:
        is_wide = not block.has_heads and block.units >= 4 * _VECTOR * self._ranks
        share = share_out(block.units, self._ranks, _VECTOR if is_wide else 1, turn)[self._rank]

        def kept(cut: Cut) -> Tensor:
            return np.flatnonzero((cut.units >= share.start) & (cut.units < share.stop))

        for name, cut in block.cuts.items():
            self._types[name] = _resized(self._types[name], cut.axis, len(kept(cut)))
        for output, operands in block.operands.items():
            [node], made = self._nodes[output], list[Node]()
            inputs = list(node.inputs)
            for position, (name, operand) in enumerate(zip(node.inputs, operands, strict=False)):
                if operand and name not in block.cuts:
                    inputs[position] = self._take(name, operand.axis, kept(operand), made)
            if node.op == "Slice" and (whole := block.cuts.get(node.inputs[0])):
                node, inputs = self._moved_slice(node, whole.axis, kept(whole)), inputs[:1]
            self._nodes[output] = [*made, replace(node, inputs=tuple(inputs))]
        [last] = self._nodes[block.last.output]
        if self._rank:  # a Gemm's bias must be added only once
            last = replace(last, inputs=last.inputs[:2])
        self._nodes[last.output] = self._summed(last)

    def keep_words(self, lookup: Node) -> None:
        """Keep some of a table's rows. The other words look up a row of zeros."""
        table, ids = self._constants[lookup.inputs[0]], lookup.inputs[1]
        share = share_out(len(table), self._ranks)[self._rank]
        places = np.full(len(table), len(share), np.int32)
        places[share] = np.arange(len(share))
        own = self._name(ids, replace(self._types[ids], dtype=places.dtype))
        rows = self._constant(lookup.inputs[0], np.pad(table[share], ((0, 1), (0, 0))))
        self._nodes[lookup.output] = [
            Node("Gather", (self._constant(ids, places), ids), (own,)),
            *self._summed(replace(lookup, inputs=(rows, own))),
        ]

    def _summed(self, node: Node) -> list[Node]:
        partial = self._name(node.output, self._types[node.output])
        return [replace(node, outputs=(partial,)), Node(ALL_REDUCE, (partial,), node.outputs)]

    def _take(self, name: str, axis: int, indices: Tensor, made: list[Node]) -> str:
        """A part of a constant, or of a mask that all ranks compute."""
        if name in self._constants:
            return self._constant(name, self._constants[name].take(indices, axis))
        part = self._name(name, _resized(self._types[name], axis, len(indices)))
        rank = len(self._types[name].shape)
        if indices[-1] - indices[0] < len(indices):
            bounds = {"starts": (int(indices[0]),), "axes": (axis + rank,)}
            made.append(Node("Slice", (name,), (part,), bounds))
        else:
            picks = self._constant(name, indices)
            made.append(Node("Gather", (name, picks), (part,), {"axis": axis + rank}))
        return part

    def _moved_slice(self, node: Node, axis: int, kept: Tensor) -> Node:
        bounds, rank = slice_bounds(node, self._whole), len(self._whole.shape(node.output))
        if axis in bounds:
            bounds[axis] = int(np.searchsorted(kept, bounds[axis][0])), 1
        attributes = {
            "axes": tuple(each + rank for each in bounds),
            "starts": tuple(start for start, _ in bounds.values()),
            "steps": tuple(step for _, step in bounds.values()),
        }
        return replace(node, attributes=attributes)

    def _constant(self, stem: str, value: Tensor) -> str:
        name = self._name(stem, TensorType(value.dtype, value.shape))
        self._constants[name] = value
        return name

    def _name(self, stem: str, tensor: TensorType) -> str:
        name = self._graph.unused_name(f"{stem}~shard")
        self._types[name] = tensor
        return name


def _resized(tensor: TensorType, axis: int, size: int) -> TensorType:
    shape = list(tensor.shape)
    shape[axis] = size
    return replace(tensor, shape=tuple(shape))
