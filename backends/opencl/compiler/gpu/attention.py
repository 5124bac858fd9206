"""Attention in one kernel, for fixed shapes and for packed sequences. See its .cl template."""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import Node
from duolane.backends.graph.packing.layout import COUNTS, TOKENS
from duolane.backends.opencl.compiler.gpu.blocks import group_sizes, local_words
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.operators.attention import masks_of, result_like
from duolane.backends.opencl.compiler.operators.packed import bias_by_key, decline_attention
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Extent, Target


@dataclass(frozen=True, slots=True)
class QueryBlock:
    """`down` x `across` items, each of which scores `queries_each` queries against four keys."""

    down: int
    across: int
    queries_each: int

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def queries(self) -> int:
        return self.down * self.queries_each

    @property
    def local_words(self) -> int:
        side = 4 * self.across
        return (self.queries + side) * (side + 4) + self.queries * self.across


def query_blocks(queries: int, width: int, target: Target) -> list[QueryBlock]:
    """For so many queries over all heads. A taller block comes first if they fill the device."""
    for items, across in product(group_sizes(target), (16, 8, 4, 2, 1)):
        if across**2 <= items and (across <= 8 or width > 32):
            blocks = (QueryBlock(items // across, across, each) for each in (2, 1))
            if fitting := [block for block in blocks if block.local_words <= local_words(target)]:
                return (
                    fitting if queries >= 2 * target.threads * fitting[0].queries else fitting[::-1]
                )
    raise AssertionError("OpenCL gives every device 1 KiB of local memory")


def _lower_fixed(node: Node, lowering: Lowering) -> None:
    q, k, v = (lowering.view(name) for name in node.inputs[:3])
    *batch, queries, width = lowering.graph.shape(node.output)
    (depth, keys), rank = k.shape[-2:], len(batch)
    q = q.broadcast((*batch, queries, depth))
    views = {
        "q": q,
        "k": k.broadcast((*batch, depth, keys)).transpose((*range(rank), rank + 1, rank)),
        "v": v.broadcast((*batch, keys, width)),
        **masks_of(node, lowering, (*batch, queries, keys)),
        "y": (y := result_like(q, node, lowering)),
    }
    block = _choose(views, lowering)
    groups = prod(batch) * -(-queries // block.queries)
    grid = Grid((groups * block.items,), (block.items,), y.buffer.rows)
    flops = 2 * prod(batch) * queries * keys * (depth + width)
    _launch(node, lowering, views, {}, block, grid, flops=flops, QUERIES=queries, KEYS=keys)


def _lower_packed(node: Node, lowering: Lowering) -> None:
    q, k, v, positions, owners, lasts = map(lowering.view, node.inputs[:6])
    tokens, heads, _ = q.shape
    by_token = {"q": q, "k": k, "v": v, "y": lowering.output(node.output)}
    views = {name: view.transpose((1, 0, 2)) for name, view in by_token.items()}
    if mask := node.input(6):
        views["mask"] = lowering.view(mask).broadcast((tokens, tokens, heads)).transpose((2, 0, 1))
    if bias := node.input(7):
        views["bias"] = bias_by_key(lowering.graph.constants[bias], 0, lowering).transpose(
            (0, 2, 1)
        )
    block = _choose(views, lowering)
    extent = Extent(TOKENS, per=block.queries, times=heads * block.items)
    grid = Grid((extent.items(tokens),), (block.items,), extent)
    counts = lowering.view(COUNTS)
    places = {"positions": positions, "owners": owners, "lasts": lasts, "counts": counts}
    _launch(node, lowering, views, places, block, grid, HEADS=heads)


def _choose(views: dict[str, View], lowering: Lowering) -> QueryBlock:
    *batch, queries, width = (y := views["y"]).shape
    usual = lowering.usually(prod(batch) * queries, y)
    signature = f"Attention {usual}x{views['k'].shape[-2:]}->{width}"
    return lowering.choose(signature, query_blocks(usual, width, lowering.target))


def _launch(
    node: Node,
    lowering: Lowering,
    views: dict[str, View],
    places: dict[str, View],
    block: QueryBlock,
    grid: Grid,
    **parameters: Any,
) -> None:
    """`places` say where the sequences lie, if they are packed."""
    lowering.launch(
        "gpu/attention.cl",
        {name: view for name, view in views.items() if name != "y"} | places,
        {"y": views["y"]},
        grid,
        views=views,
        packed=bool(places),
        scale=literal(node.attributes["scale"]),
        guarded=node.attributes["guarded"],
        **parameters,
        DEPTH=views["q"].shape[-1],
        WIDTH=views["y"].shape[-1],
        DOWN=block.down,
        ACROSS=block.across,
        QUERIES_EACH=block.queries_each,
        SHARED=block.local_words,
    )


OPERATORS = {
    "FusedAttention": Operator(_lower_fixed, floats_only),
    "PackedAttention": Operator(_lower_packed, decline_attention),
}
