"""Operators that look elements up by their index along one axis."""

from dataclasses import replace

from duolane.backends.graph.ir import Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.operators.walks import walk_elements
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Shape


def _decline(node: Node, graph: Graph) -> str | None:
    data, indices = (graph.shape(name) for name in node.inputs)
    axis = node.attributes.get("axis", 0)
    if not -len(data) <= axis < len(data) or 0 in data:
        return "there is nothing to look up along its axis"
    known = graph.constants.get(node.inputs[1])
    if known is not None and ((known < -data[axis]) | (known >= data[axis])).any():
        return "an index is out of range"
    if node.op == "GatherElements" and not _lies_within(indices, data, axis % len(data)):
        return "its indices do not fit its data"
    return None


def _lies_within(indices: Shape, data: Shape, axis: int) -> bool:
    others = (i for i in range(len(data)) if i != axis)
    return len(indices) == len(data) and all(indices[i] <= data[i] for i in others)


def _lower_gather(node: Node, lowering: Lowering) -> None:
    x, indices = (lowering.view(name) for name in node.inputs)
    axis = node.attributes.get("axis", 0) % len(x.shape)
    rank = len(lowering.graph.shape(node.output))
    y = lowering.output(node.output, x.order if rank == len(x.shape) else None)
    if node.inputs[1] not in lowering.graph.constants:
        lowering.indices.append((node.inputs[1], lowering.readable(indices), x.shape[axis]))
    if node.op == "Gather":
        indices = _before(indices, len(x.shape) - axis - 1, lowering)
    reads = {"x": _held(x, axis, y.shape), "indices": indices}
    walk_elements("gather.cl", lowering, reads, y, SIZE=x.shape[axis], STRIDE=x.strides[axis])


def _lower_interpolate(node: Node, lowering: Lowering) -> None:
    """Along `axis`, y[i] is the sum over t of x[indices[t, i]] * weights[t, i]."""
    x, indices, weights = (lowering.view(name) for name in node.inputs)
    axis, (taps, count) = node.attributes["axis"], indices.shape
    y = lowering.output(node.output, x.order)
    reads = {"x": _held(x, axis, y.shape)}
    for name, table in (("indices", indices), ("shares", weights)):
        reads[name] = _before(
            table.slice(0, 0, 1).transpose([1]), len(x.shape) - axis - 1, lowering
        )
    walk_elements(
        "interpolate.cl", lowering, reads, y, TAPS=taps, COUNT=count, STRIDE=x.strides[axis]
    )


def _held(x: View, axis: int, shape: Shape) -> View:
    """`x` in the result's shape, with stride 0 along `axis`. The kernel adds the index's offset."""
    inserted = (0,) * (len(shape) - len(x.shape) + 1)
    return replace(x, shape=shape, strides=(*x.strides[:axis], *inserted, *x.strides[axis + 1 :]))


def _before(view: View, axes: int, lowering: Lowering) -> View:
    """`view`, shaped to broadcast over that many axes after its own."""
    return lowering.reshaped(view, view.shape + (1,) * axes)


def _decline_interpolate(node: Node, graph: Graph) -> str | None:
    return floats_only(replace(node, inputs=node.inputs[:1]), graph)


OPERATORS = {
    **dict.fromkeys(("Gather", "GatherElements"), Operator(_lower_gather, _decline)),
    "Interpolate": Operator(_lower_interpolate, _decline_interpolate),
}
