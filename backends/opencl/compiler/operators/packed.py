"""The two operators that know where packed sequences begin and end. See graph/packing/rules.py."""

from dataclasses import replace

import numpy as np

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import FLOAT, Graph, Node
from duolane.backends.graph.packing.layout import COUNTS, SEQUENCES, TOKENS
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, Operator
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Extent
from duolane.models.spec import Tensor

_COMBINATIONS = {"ReduceMax": "a > b || a != a ? a : b", "ReduceMin": "a < b || a != a ? a : b"}
_SPAN = 128
_WIDEST_HEAD = 512  # a block's queries and results lie in private memory


def _segment(node: Node, lowering: Lowering) -> None:
    x, firsts, lasts = map(lowering.view, node.inputs)
    width, of = x.size // x.shape[0], node.attributes["of"]
    span = min(width, _SPAN if lowering.target.family == "cpu" else 1)
    spans = -(-width // span)
    lowering.launch(
        "segment.cl",
        {
            "x": lowering.row_major(x),
            "firsts": firsts,
            "lasts": lasts,
            "counts": lowering.view(COUNTS),
        },
        {"y": lowering.output(node.output)},
        Grid((firsts.size * spans,), extent=Extent(SEQUENCES, times=spans)),
        flops=x.size,
        of=of,
        combination=_COMBINATIONS.get(of, "a + b"),
        type=C_TYPES[x.dtype],
        WIDTH=width,
        SPAN=span,
    )


def _decline_segment(node: Node, graph: Graph) -> str | None:
    x = graph.types[node.inputs[0]]
    is_plain = x.dtype == FLOAT or (x.dtype.kind in "iu" and not x.quantization)
    return None if is_plain and 0 not in x.shape else "only float32 and integers are supported"


def _attention(node: Node, lowering: Lowering) -> None:
    q, k, v, positions, owners, lasts = map(lowering.view, node.inputs[:6])
    (tokens, heads, depth), width = q.shape, v.shape[-1]
    views = {
        name: view if view.strides[-1] == 1 else lowering.row_major(view)
        for name, view in {"q": q, "k": k, "v": v}.items()
    }
    target, vectors = lowering.target, 2
    block, tallest = vectors * target.lanes, 4 if target.registers <= 16 else 8
    if mask := node.input(6):
        views["mask"] = lowering.view(mask)
    if bias := node.input(7):
        views["bias"] = bias_by_key(lowering.graph.constants[bias], block, lowering)
    extent = Extent(TOKENS, per=block, times=heads)
    y, counts = lowering.output(node.output), lowering.view(COUNTS)
    lowering.launch(
        "packed_attention.cl",
        {**views, "positions": positions, "owners": owners, "lasts": lasts, "counts": counts},
        {"y": y},
        Grid((extent.items(tokens),), extent=extent),
        views={**views, "y": y},
        scale=literal(node.attributes["scale"]),
        guarded=node.attributes["guarded"],
        HEADS=heads,
        DEPTH=depth,
        WIDTH=width,
        VECTORS=vectors,
        KEYS=tallest,
        COLUMNS=max(n for n in range(1, tallest + 1) if width % n == 0),
    )


def bias_by_key(bias: Tensor, spare: int, lowering: Lowering) -> View:
    """[head, query, key] as [head, key, query]. One that goes by distance alone is one line."""
    heads, length, _ = bias.shape
    if np.array_equal(bias[:, 1:, 1:], bias[:, :-1, :-1]):
        table = np.concatenate((bias[:, 0, :0:-1], bias[:, :, 0]), axis=1)
        key_stride, offset = -1, length - 1
    else:
        table, key_stride, offset = bias.swapaxes(1, 2).reshape(heads, -1), length, 0
    stored = lowering.constant(np.pad(table, ((0, 0), (0, spare))))
    strides = (stored.strides[0] if heads > 1 else 0, key_stride, 1)
    return replace(stored, shape=bias.shape, strides=strides, offset=offset)


def decline_attention(node: Node, graph: Graph) -> str | None:
    tensors = [graph.types[name] for name in (*node.inputs[:3], *node.inputs[6:]) if name]
    if any(tensor.dtype != FLOAT or 0 in tensor.shape for tensor in tensors):
        return "only float32 is supported"
    too_wide = max(tensor.shape[-1] for tensor in tensors[:3]) > _WIDEST_HEAD
    return f"a head is over {_WIDEST_HEAD} wide" if too_wide else None


OPERATORS = {
    "Segment": Operator(_segment, _decline_segment),
    "PackedAttention": Operator(_attention, decline_attention),
}
