"""Pooling that the 2-D kernel and the reductions do not do as it stands."""

from typing import Any

from duolane.backends.graph.composites.sketch import Composite, Sketch
from duolane.backends.graph.ir import Node

_PER_AXIS = ("kernel_shape", "strides", "dilations")


def _pool(node: Node, sketch: Sketch) -> str:
    """A 3-D window is separable: pool each plane, and then pool through the planes."""
    x, result = node.inputs[0], sketch.shape(node.output)
    if len(result) != 5:
        return sketch.add(node.op, x, shape=result, **node.attributes)
    batch, channels, depth, *plane = sketch.shape(x)
    out_depth, out_height, out_width = result[2:]
    x = sketch.reshape(x, (batch, channels * depth, *plane))
    shape = (batch, channels * depth, out_height, out_width)
    x = sketch.add(node.op, x, shape=shape, **_window_over(node, 1, 2))
    x = sketch.reshape(x, (batch, channels, depth, out_height * out_width))
    shape = (batch, channels, out_depth, out_height * out_width)
    return sketch.reshape(sketch.add(node.op, x, shape=shape, **_window_over(node, 0, 3)), result)


def _window_over(node: Node, *axes: int) -> dict[str, Any]:
    """The attributes for some axes of a 3-D window. Along axis 3, nothing is pooled."""
    attributes = dict(node.attributes)
    for name in attributes.keys() & _PER_AXIS:
        attributes[name] = tuple((*attributes[name], 1)[axis] for axis in axes)
    if pads := attributes.get("pads"):
        attributes["pads"] = tuple(
            (*side, 0)[axis] for side in (pads[:3], pads[3:]) for axis in axes
        )
    return attributes


def _global_lp_pool(node: Node, sketch: Sketch) -> str:
    x, power = node.inputs[0], node.attributes.get("p", 2)
    axes = tuple(range(2, len(sketch.shape(x))))
    terms = sketch.add("Pow", sketch.add("Abs", x), sketch.constant(power))
    total = sketch.add("ReduceSum", terms, shape=sketch.shape(node.output), axes=axes)
    return sketch.add("Pow", total, sketch.constant(1 / power))


COMPOSITES: dict[str, Composite] = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    "GlobalLpPool": _global_lp_pool,
}
