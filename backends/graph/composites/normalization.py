"""The normalisations, as `Normalize` and element-wise nodes that later join its epilogue."""

from collections.abc import Iterable
from math import prod

import numpy as np

from duolane.backends.graph.composites.sketch import Composite, Declined, Sketch
from duolane.backends.graph.ir import Node


def _batch(node: Node, sketch: Sketch) -> str:
    if node.attributes.get("training_mode") or any(node.outputs[1:]):
        raise Declined("training mode is not supported")
    x, *statistics = node.inputs
    if all(name in sketch.constants for name in statistics):
        gamma, beta, mean, variance = (
            sketch.constants[name].reshape(_per_channel_shape(name, sketch)) for name in statistics
        )
        factor = gamma / np.sqrt(variance + np.float32(_epsilon(node)))
        return _affine(x, sketch.constant(factor), sketch.constant(beta - mean * factor), sketch)
    scale, bias, center, spread = (_per_channel(name, sketch) for name in statistics)
    deviation = sketch.add("Sqrt", sketch.add("Add", spread, sketch.constant(_epsilon(node))))
    return _affine(sketch.add("Sub", x, center), sketch.add("Div", scale, deviation), bias, sketch)


def _instance(node: Node, sketch: Sketch) -> str:
    x, scale, bias = node.inputs
    y = _normalize(x, range(2, len(sketch.shape(x))), sketch)
    return _affine(y, _per_channel(scale, sketch), _per_channel(bias, sketch), sketch)


def _group(node: Node, sketch: Sketch) -> str:
    x, groups = node.inputs[0], node.attributes["num_groups"]
    batch, channels, *image = shape = sketch.shape(x)
    grouped = sketch.reshape(x, (batch, groups, channels // groups, prod(image)))
    # Scales and biases are per group before opset 21, and per channel since.
    scale, bias = (
        sketch.reshape(name, (groups, prod(sketch.shape(name)) // groups, 1))
        for name in node.inputs[1:]
    )
    return sketch.reshape(_affine(_normalize(grouped, (2, 3), sketch), scale, bias, sketch), shape)


def _layer(node: Node, sketch: Sketch) -> tuple[str, ...]:
    x, centered = node.inputs[0], node.op == "LayerNormalization"
    axes = range(len(sketch.shape(x)))[node.attributes.get("axis", -1) :]
    y = _affine(_normalize(x, axes, sketch, centered), node.inputs[1], node.input(2), sketch)
    if not any(node.outputs[1:]):
        return (y,)
    mean, variance = _moments(x, axes, sketch)
    deviation = sketch.add("Sqrt", sketch.add("Add", variance, sketch.constant(_epsilon(node))))
    return y, mean, sketch.add("Reciprocal", deviation)


def _mean_variance(node: Node, sketch: Sketch) -> str:
    x = node.inputs[0]
    axes = node.attributes.get("axes", (0, 2, 3)) or range(len(sketch.shape(x)))
    mean, variance = _moments(x, axes, sketch)
    epsilon = sketch.constant(node.attributes.get("epsilon", 1e-9))
    deviation = sketch.add("Add", sketch.add("Sqrt", variance), epsilon)
    return sketch.add("Div", sketch.add("Sub", x, mean), deviation)


def _lp(node: Node, sketch: Sketch) -> str:
    x, op = node.inputs[0], "ReduceL1" if node.attributes.get("p", 2) == 1 else "ReduceL2"
    norm = _reduce(op, x, (node.attributes.get("axis", -1),), sketch)
    # A line of zeros stays zeros.
    return sketch.add("Div", x, sketch.add("Max", norm, sketch.constant(np.finfo("f").tiny)))


def _epsilon(node: Node) -> float:
    return float(node.attributes.get("epsilon", 1e-5))


def _normalize(x: str, axes: Iterable[int], sketch: Sketch, centered: bool = True) -> str:
    epsilon = _epsilon(sketch.node)
    return sketch.add("Normalize", x, axes=tuple(axes), epsilon=epsilon, centered=centered)


def _affine(x: str, scale: str, bias: str | None, sketch: Sketch) -> str:
    scaled = sketch.add("Mul", x, scale)
    return sketch.add("Add", scaled, bias) if bias else scaled


def _reduce(op: str, x: str, axes: Iterable[int], sketch: Sketch) -> str:
    shape = list(sketch.shape(x))
    for axis in axes:
        shape[axis] = 1
    return sketch.add(op, x, shape=shape, axes=tuple(axes))


def _moments(x: str, axes: Iterable[int], sketch: Sketch) -> tuple[str, str]:
    mean = _reduce("ReduceMean", x, axes, sketch)
    difference = sketch.add("Sub", x, mean)
    return mean, _reduce("ReduceMean", sketch.add("Mul", difference, difference), axes, sketch)


def _per_channel_shape(name: str, sketch: Sketch) -> tuple[int, ...]:
    shape = sketch.shape(name)
    return shape + (1,) * (len(sketch.shape(sketch.node.output)) - 1 - len(shape))


def _per_channel(name: str, sketch: Sketch) -> str:
    return sketch.reshape(name, _per_channel_shape(name, sketch))


COMPOSITES: dict[str, Composite] = {
    "BatchNormalization": _batch,
    "InstanceNormalization": _instance,
    "GroupNormalization": _group,
    "LayerNormalization": _layer,
    "RMSNormalization": _layer,
    "MeanVarianceNormalization": _mean_variance,
    "LpNormalization": _lp,
}
