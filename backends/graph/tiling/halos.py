"""Works out each tensor's halo: the elements next to a cut that a tile computes wrongly.

A tile runs the same nodes as the whole image, padding included. That is right at the image's own
edge, but not where the tile was cut out. The rules here follow one axis of the image through the
imported graph, so they are about ONNX's own operators.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil, prod
from typing import TypeAlias

from duolane.backends.graph.formulas import FORMULAS
from duolane.backends.graph.ir import Graph, Node, reduced_axes, softmax_axes
from duolane.backends.graph.window import Axis, transposed_window_of, window_of


@dataclass(frozen=True, slots=True)
class Halo:
    axis: int  # the tensor's own axis that runs along the image's
    pitch: Fraction  # the image's pixels for each element
    before: int = 0  # elements that are wrong, after a cut
    after: int = 0  # and ahead of one


# The tensors that can be computed a tile at a time. Those that are the same in all have no halo.
Halos: TypeAlias = Mapping[str, Halo | None]
# A result's halo from that of the node's first input, or None if it may depend on all of that.
Rule: TypeAlias = Callable[[Node, Graph, Halo], Halo | None]


def find_halos(graph: Graph, image: str, axis: int) -> Halos:
    halos: dict[str, Halo | None] = dict.fromkeys(graph.constants)
    shape = graph.shape(image)
    for name in graph.inputs:
        own = graph.shape(name)
        # A guess: if it is wrong, the node at which the two meet is left out of the trace.
        follows = len(own) == len(shape) and own[axis] > 1 and shape[axis] % own[axis] == 0
        halos[name] = Halo(axis, Fraction(shape[axis], own[axis])) if follows else None
    for node in graph.nodes:
        if not all(name in halos for name in node.reads):
            continue
        if not any(halos[name] for name in node.reads):
            halos |= dict.fromkeys(node.outputs)
        elif halo := _through(node, graph, halos):
            halos |= dict.fromkeys(node.outputs, halo)
    return halos


def _through(node: Node, graph: Graph, halos: Halos) -> Halo | None:
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return halos[node.inputs[0]] if graph.scalar(node.inputs[1]) is not None else None
    if node.op in ELEMENTWISE:
        return _meet(node, graph, halos)
    if node.op == "Concat":
        halo = _meet(node, graph, halos)
        return halo and _apart(node, graph, halo)
    first, *others = (halos[name] for name in node.reads)
    return (
        _RULES[node.op](node, graph, first)
        if node.op in _RULES and first and not any(others)
        else None
    )


def _meet(node: Node, graph: Graph, halos: Halos) -> Halo | None:
    """The halo of a node whose elements each come from the same position in all of its inputs."""
    result = graph.shape(node.output)
    missing = {name: len(result) - len(graph.shape(name)) for name in node.reads}
    found = [replace(h, axis=h.axis + missing[name]) for name in missing if (h := halos[name])]
    if len({(halo.axis, halo.pitch) for halo in found}) > 1:
        return None
    axis = found[0].axis
    for name, count in missing.items():
        # What is cut must not be broadcast along the axis, and what is not cut must be.
        if ((1,) * count + graph.shape(name))[axis] != (result[axis] if halos[name] else 1):
            return None
    return replace(found[0], before=max(h.before for h in found), after=max(h.after for h in found))


def _slid(halo: Halo, axis: Axis) -> Halo:
    """The halo after a sliding window: outputs whose window has a wrong element, or padding."""
    first = ceil((halo.before + axis.before) / axis.stride)
    last = (axis.size - halo.after + axis.before - axis.span) // axis.stride
    return Halo(halo.axis, halo.pitch * axis.stride, max(0, first), max(0, axis.out - 1 - last))


def _spread(halo: Halo, axis: Axis) -> Halo:
    """The halo after a transposed window: outputs that a wrong or missing input would add to."""
    before = (halo.before - 1) * axis.stride + axis.span - axis.before
    after = axis.out - ((axis.size - halo.after) * axis.stride - axis.before)
    return Halo(halo.axis, halo.pitch / axis.stride, max(0, before), max(0, after))


def _scaled(halo: Halo, scale: Fraction, reach: int = 0) -> Halo:
    """The halo after a change of size, in which an output reads `reach` inputs on each side."""
    before, after = (ceil((side + reach) * scale) for side in (halo.before, halo.after))
    return Halo(halo.axis, halo.pitch / scale, before, after)


def _sizes(node: Node, graph: Graph, halo: Halo) -> tuple[int, int]:
    return graph.shape(node.inputs[0])[halo.axis], graph.shape(node.output)[halo.axis]


def _window(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    kernel = node.attributes.get("kernel_shape") or graph.shape(node.inputs[1])[2:]
    if halo.axis < 2 or len(kernel) > 2:
        return None
    transposed = node.op == "ConvTranspose"
    window = (transposed_window_of if transposed else window_of)(node, graph, kernel)
    axis = (window.y, window.x)[halo.axis - 2 - len(kernel)]
    return _spread(halo, axis) if transposed else _slid(halo, axis)


def _pad(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    rank, pads = len(graph.shape(node.output)), graph.argument(node, "pads", 1)
    axes = [axis % rank for axis in graph.argument(node, "axes", 3)] or range(rank)
    if halo.axis not in axes:
        return halo
    before, after = pads[axes.index(halo.axis) :: len(axes)]
    mode = node.attributes.get("mode", "constant")
    if mode != "constant" and (before or after):
        if mode == "wrap" or min(before, after) < 0:
            return None
        # Wider than it need be, so that what is mirrored at the image's own edge is sound too.
        before, after = 2 * before + 1, 2 * after + 1
    return replace(halo, before=max(0, halo.before + before), after=max(0, halo.after + after))


def _slice(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    starts, rank = graph.argument(node, "starts", 1), len(graph.shape(node.output))
    axes = [axis % rank for axis in graph.argument(node, "axes", 3)] or range(len(starts))
    if halo.axis not in axes:
        return halo
    steps = graph.argument(node, "steps", 4) or (1,) * len(starts)
    start, step = (values[axes.index(halo.axis)] for values in (starts, steps))
    window = Axis(*_sizes(node, graph, halo), stride=step, before=-start)
    return _slid(halo, window) if start >= 0 and step > 0 else None


def _resize(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    """Only whole factors, up or down. At any other, rounding would differ from tile to tile."""
    (size, out), attributes = _sizes(node, graph, halo), node.attributes
    scale, rank = Fraction(out, size), len(graph.shape(node.output))
    axes = [axis % rank for axis in attributes.get("axes", range(rank))]
    scales = dict(
        zip(axes, graph.argument(node, "scales", 1 if graph.opset < 11 else 2), strict=False)
    )
    if (
        min(scale.numerator, scale.denominator) > 1
        or scales.get(halo.axis, scale) != scale
        or attributes.get("coordinate_transformation_mode", "asymmetric") not in _SIZE_FREE
        or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or attributes.get("antialias")
    ):
        return None
    if scale == 1:
        return halo
    return _scaled(halo, scale, reach=2 if attributes.get("mode") == "cubic" else 1)


def _blocks(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    size, out = _sizes(node, graph, halo)
    return _scaled(halo, Fraction(out, size)) if halo.axis >= 2 else None


def _reshape(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    """The halo is kept if its axis is still the outermost part of an axis of the result."""
    shape, result = graph.shape(node.inputs[0]), graph.shape(node.output)
    for axis, size in enumerate(result):
        if prod(result[:axis]) == prod(shape[: halo.axis]) and size % shape[halo.axis] == 0:
            return _scaled(replace(halo, axis=axis), Fraction(size, shape[halo.axis]))
    return None


def _transpose(node: Node, graph: Graph, halo: Halo) -> Halo:
    order = node.attributes.get("perm", range(len(graph.shape(node.output)))[::-1])
    return replace(halo, axis=order.index(halo.axis))


def _matmul(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    by_rows = len(graph.shape(node.inputs[1])) == 2
    return halo if by_rows and halo.axis < len(graph.shape(node.output)) - 1 else None


def _per_pixel(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    flat_statistics = all(len(graph.shape(name)) == 1 for name in node.reads[1:])
    return halo if halo.axis >= 2 and flat_statistics else None


def _softmax(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    return None if halo.axis in softmax_axes(node, graph) else halo


def _layer_norm(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    rank = len(graph.shape(node.output))
    spans = (len(graph.shape(name)) for name in node.reads[1:])
    first = min(node.attributes.get("axis", -1) % rank, rank - max(spans))
    return halo if halo.axis < first else None


def _reduce(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    if node.op.startswith("Arg"):
        axes: tuple[int, ...] = (node.attributes.get("axis", 0) % len(graph.shape(node.inputs[0])),)
    else:
        axes = reduced_axes(node, graph)
    dropped = 0 if node.attributes.get("keepdims", 1) else sum(axis < halo.axis for axis in axes)
    return None if halo.axis in axes else replace(halo, axis=halo.axis - dropped)


def _apart(node: Node, graph: Graph, halo: Halo) -> Halo | None:
    """For Concat and Split, which keep the halo unless they work along its axis."""
    along = node.attributes.get("axis", 0) % len(graph.shape(node.output))
    return None if along == halo.axis else halo


# The ways of placing a resized sample that do not depend on the image's size.
_SIZE_FREE = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
ELEMENTWISE = {
    *FORMULAS,
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
    *("Not", "And", "Or", "Xor", "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    *("Where", "Cast", "Identity", "Dropout", "Clip", "Sum", "Mean"),
}
REDUCTIONS = {
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    *("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"),
    *("GlobalAveragePool", "GlobalMaxPool", "ArgMax", "ArgMin"),
}
_RULES: Mapping[str, Rule] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"), _window),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("BatchNormalization", "LRN"), _per_pixel),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "MatMul": _matmul,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _apart,
    "Transpose": _transpose,
}
