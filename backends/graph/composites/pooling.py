"""3-D pooling as two 2-D pools, and GlobalLpPool as a reduction."""

from typing import Any

from duolane.backends.graph.composites.expansion import Composite, Expansion
from duolane.backends.graph.ir import Node

_PER_AXIS = ("kernel_shape", "strides", "dilations")


def _pool(node: Node, expansion: Expansion) -> str:
    """A 3-D window is separable: pool each plane, and then pool through the planes."""
    x, result = node.inputs[0], expansion.shape(node.output)
    if len(result) != 5:
        return expansion.add(node.op, x, shape=result, **node.attributes)
    batch, channels, depth, *plane = expansion.shape(x)
    out_depth, out_height, out_width = result[2:]
    x = expansion.reshape(x, (batch, channels * depth, *plane))
    shape = (batch, channels * depth, out_height, out_width)
    x = expansion.add(node.op, x, shape=shape, **_window_over(node, 1, 2))
    x = expansion.reshape(x, (batch, channels, depth, out_height * out_width))
    shape = (batch, channels, out_depth, out_height * out_width)
    return expansion.reshape(
        expansion.add(node.op, x, shape=shape, **_window_over(node, 0, 3)), result
    )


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


def _global_lp_pool(node: Node, expansion: Expansion) -> str:
    x, power = node.inputs[0], node.attributes.get("p", 2)
    axes = tuple(range(2, len(expansion.shape(x))))
    terms = expansion.add("Pow", expansion.add("Abs", x), expansion.constant(power))
    total = expansion.add("ReduceSum", terms, shape=expansion.shape(node.output), axes=axes)
    return expansion.add("Pow", total, expansion.constant(1 / power))


COMPOSITES: dict[str, Composite] = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    "GlobalLpPool": _global_lp_pool,
}
