"""softmax(q @ k * scale + mask) @ v as one kernel, whose scores never leave the work-item."""

from math import prod

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import Node
from duolane.backends.graph.passes.attention import MAX_KEYS
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Shape


def _lower(node: Node, lowering: Lowering) -> None:
    q, k, v = (lowering.view(name) for name in node.inputs[:3])
    *batch, queries, width = lowering.graph.shape(node.output)
    depth, keys = k.shape[-2:]
    q = q.broadcast((*batch, queries, depth))
    y = result_like(q, node, lowering)
    reads = {
        "q": q,
        "k": _with_rows(k, lowering).broadcast((*batch, depth, keys)),
        "v": _with_rows(v, lowering).broadcast((*batch, keys, width)),
    }
    masks = masks_of(node, lowering, (*batch, queries, keys))
    reads |= masks
    rows = max(1, min(queries, lowering.target.registers // 4, MAX_KEYS // keys))
    lowering.launch(
        "attention.cl",
        reads,
        {"y": y},
        prod(batch) * -(-queries // rows),
        flops=2 * prod(batch) * queries * keys * (depth + width),
        views={**reads, "y": y},
        scale=literal(node.attributes["scale"]),
        masks=list(masks),
        guarded=node.attributes["guarded"],
        QUERIES=queries,
        KEYS=keys,
        DEPTH=depth,
        WIDTH=width,
        ROWS=rows,
    )


def result_like(q: View, node: Node, lowering: Lowering) -> View:
    """With its heads interleaved as those of q are, the result is ready for the layer after it."""
    last = len(q.shape) - 1
    return lowering.output(node.output, (*(axis for axis in q.order if axis != last), last))


def masks_of(node: Node, lowering: Lowering, scores: Shape) -> dict[str, View]:
    constants = lowering.graph.constants
    return {
        f"mask{i}": lowering.view(mask).broadcast(scores)
        for i, mask in enumerate(node.inputs[3:])
        if mask not in constants or constants[mask].any()  # an unpadded picture's is all zeros
    }


def _with_rows(matrices: View, lowering: Lowering) -> View:
    return matrices if matrices.strides[-1] == 1 else lowering.row_major(matrices)


OPERATORS = {"FusedAttention": Operator(_lower, floats_only)}
