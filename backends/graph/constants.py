"""Constant folding for QuantizeLinear and DequantizeLinear, which keeps the integer weights."""

from collections.abc import Mapping

import numpy as np

from duolane.backends.graph.ir import FLOAT, Levels, Node
from duolane.models.spec import Shape, Tensor

_INTEGERS = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32")


def along_axis(node: Node, parameter: Shape, rank: int) -> Shape:
    """The shape in which a Q or DQ node's scale or zero point broadcasts over its input."""
    axis = node.attributes.get("axis", 1) % max(1, rank)
    return tuple(int(np.prod(parameter)) if i == axis else 1 for i in range(rank))


def levels_of(node: Node, constants: Mapping[str, Tensor]) -> Levels | None:
    """Fold a DequantizeLinear of constants. None if it is blocked, or not of integers."""
    values = constants[node.inputs[0]]
    if values.dtype.name not in _INTEGERS or not (parameters := _parameters(node, constants)):
        return None
    scale, zero = parameters
    return Levels(values.astype(np.int16 if values.itemsize == 1 else np.int64) - zero, scale)


def quantized(node: Node, constants: Mapping[str, Tensor], dtype: np.dtype) -> Tensor | None:
    """Fold a QuantizeLinear of constants. None if it is blocked, or not to integers."""
    if dtype.kind not in "iu" or not (parameters := _parameters(node, constants)):
        return None
    (scale, zero), limits = parameters, np.iinfo(dtype)
    rounded = np.rint(constants[node.inputs[0]] / scale) + zero
    return np.asarray(np.clip(rounded, limits.min, limits.max), dtype)


def _parameters(node: Node, constants: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
    values, scale = (constants[name] for name in node.inputs[:2])
    zero = constants[name] if (name := node.input(2)) else np.zeros((), np.int8)
    if node.attributes.get("block_size") or scale.dtype != FLOAT:
        return None
    zero = zero.astype(np.int16 if zero.itemsize == 1 else np.int64)
    axis = node.attributes.get("axis", 1) % max(1, values.ndim)
    shapes = [along_axis(node, each.shape, values.ndim) for each in (scale, zero)]
    if not {scale.size, zero.size} <= {1, values.shape[axis] if values.ndim else 1}:
        return None
    return scale.reshape(shapes[0]), zero.reshape(shapes[1])
