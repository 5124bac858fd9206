"""The normalisations, as `Normalize` and element-wise nodes that later join its epilogue."""

from collections.abc import Iterable
from math import prod

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.ir import Node


def _batch(node: Node, expansion: Expansion) -> str:
    if node.attributes.get("training_mode") or any(node.outputs[1:]):
        raise Declined("training mode is not supported")
    x, *statistics = node.inputs
    if all(name in expansion.constants for name in statistics):
        gamma, beta, mean, variance = (
            expansion.constants[name].reshape(_per_channel_shape(name, expansion))
            for name in statistics
        )
        factor = gamma / np.sqrt(variance + np.float32(_epsilon(node)))
        return _affine(
            x, expansion.constant(factor), expansion.constant(beta - mean * factor), expansion
        )
    scale, bias, center, spread = (_per_channel(name, expansion) for name in statistics)
    deviation = expansion.add(
        "Sqrt", expansion.add("Add", spread, expansion.constant(_epsilon(node)))
    )
    return _affine(
        expansion.add("Sub", x, center), expansion.add("Div", scale, deviation), bias, expansion
    )


def _instance(node: Node, expansion: Expansion) -> str:
    x, scale, bias = node.inputs
    y = _normalize(x, range(2, len(expansion.shape(x))), expansion)
    return _affine(y, _per_channel(scale, expansion), _per_channel(bias, expansion), expansion)


def _group(node: Node, expansion: Expansion) -> str:
    x, groups = node.inputs[0], node.attributes["num_groups"]
    batch, channels, *image = shape = expansion.shape(x)
    grouped = expansion.reshape(x, (batch, groups, channels // groups, prod(image)))
    # Scales and biases are per group before opset 21, and per channel since.
    scale, bias = (
        expansion.reshape(name, (groups, prod(expansion.shape(name)) // groups, 1))
        for name in node.inputs[1:]
    )
    return expansion.reshape(
        _affine(_normalize(grouped, (2, 3), expansion), scale, bias, expansion), shape
    )


def _layer(node: Node, expansion: Expansion) -> tuple[str, ...]:
    x, centered = node.inputs[0], node.op == "LayerNormalization"
    axes = range(len(expansion.shape(x)))[node.attributes.get("axis", -1) :]
    y = _affine(_normalize(x, axes, expansion, centered), node.inputs[1], node.input(2), expansion)
    if not any(node.outputs[1:]):
        return (y,)
    mean, variance = _moments(x, axes, expansion)
    deviation = expansion.add(
        "Sqrt", expansion.add("Add", variance, expansion.constant(_epsilon(node)))
    )
    return y, mean, expansion.add("Reciprocal", deviation)


def _mean_variance(node: Node, expansion: Expansion) -> str:
    x = node.inputs[0]
    axes = node.attributes.get("axes", (0, 2, 3)) or range(len(expansion.shape(x)))
    mean, variance = _moments(x, axes, expansion)
    epsilon = expansion.constant(node.attributes.get("epsilon", 1e-9))
    deviation = expansion.add("Add", expansion.add("Sqrt", variance), epsilon)
    return expansion.add("Div", expansion.add("Sub", x, mean), deviation)


def _lp(node: Node, expansion: Expansion) -> str:
    x, op = node.inputs[0], "ReduceL1" if node.attributes.get("p", 2) == 1 else "ReduceL2"
    norm = _reduce(op, x, (node.attributes.get("axis", -1),), expansion)
    # A line of zeros stays zeros.
    return expansion.add(
        "Div", x, expansion.add("Max", norm, expansion.constant(np.finfo("f").tiny))
    )


def _epsilon(node: Node) -> float:
    return float(node.attributes.get("epsilon", 1e-5))


def _normalize(x: str, axes: Iterable[int], expansion: Expansion, centered: bool = True) -> str:
    epsilon = _epsilon(expansion.node)
    return expansion.add("Normalize", x, axes=tuple(axes), epsilon=epsilon, centered=centered)


def _affine(x: str, scale: str, bias: str | None, expansion: Expansion) -> str:
    scaled = expansion.add("Mul", x, scale)
    return expansion.add("Add", scaled, bias) if bias else scaled


def _reduce(op: str, x: str, axes: Iterable[int], expansion: Expansion) -> str:
    shape = list(expansion.shape(x))
    for axis in axes:
        shape[axis] = 1
    return expansion.add(op, x, shape=shape, axes=tuple(axes))


def _moments(x: str, axes: Iterable[int], expansion: Expansion) -> tuple[str, str]:
    mean = _reduce("ReduceMean", x, axes, expansion)
    difference = expansion.add("Sub", x, mean)
    return mean, _reduce(
        "ReduceMean", expansion.add("Mul", difference, difference), axes, expansion
    )


def _per_channel_shape(name: str, expansion: Expansion) -> tuple[int, ...]:
    shape = expansion.shape(name)
    return shape + (1,) * (len(expansion.shape(expansion.node.output)) - 1 - len(shape))


def _per_channel(name: str, expansion: Expansion) -> str:
    return expansion.reshape(name, _per_channel_shape(name, expansion))


COMPOSITES: dict[str, Composite] = {
    "BatchNormalization": _batch,
    "InstanceNormalization": _instance,
    "GroupNormalization": _group,
    "LayerNormalization": _layer,
    "RMSNormalization": _layer,
    "MeanVarianceNormalization": _mean_variance,
    "LpNormalization": _lp,
}
