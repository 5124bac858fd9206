"""Resize, one axis at a time. Its many modes all end as tables that are worked out here."""

from math import ceil

import numpy as np

from duolane.backends.graph.composites.sketch import Composite, Declined, Sketch
from duolane.backends.graph.ir import FLOAT, Node
from duolane.models.spec import Tensor


def _resize(node: Node, sketch: Sketch) -> str:
    x, nearest = node.inputs[0], node.attributes.get("mode", "nearest") == "nearest"
    sizes, counts = sketch.shape(x), sketch.shape(node.output)
    if 0 in (*sizes, *counts):
        raise Declined("a tensor is empty")
    for axis, scale in _scales(node, sketch).items():
        positions = _positions(sketch, sizes[axis], counts[axis], scale)
        if scale == 1 or sizes == counts:
            continue
        if nearest:
            x = sketch.take(x, axis, _rounded(positions, scale, sketch).clip(0, sizes[axis] - 1))
        else:
            indices, weights = _taps(node, positions, sizes[axis], scale)
            tables = sketch.constant(indices, np.int32), sketch.constant(weights)
            shape = sketch.resized(x, axis, counts[axis])
            x = sketch.add("Interpolate", x, *tables, shape=shape, axis=axis)
    return x


def _is_early(sketch: Sketch) -> bool:
    """Until opset 11, scales are the second input and there is one way to place and to round."""
    return sketch.graph.opset < 11


def _scales(node: Node, sketch: Sketch) -> dict[int, float]:
    shape = sketch.shape(node.inputs[0])
    axes = [axis % len(shape) for axis in node.attributes.get("axes", range(len(shape)))]
    scales = sketch.argument("scales", 1 if _is_early(sketch) else 2)
    if not scales:
        wanted = sketch.argument("sizes", 3)
        scales = tuple(count / shape[axis] for axis, count in zip(axes, wanted, strict=True))
        policy = node.attributes.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = (min(scales) if policy == "not_larger" else max(scales),) * len(axes)
    return dict(zip(axes, scales, strict=True))


def _positions(sketch: Sketch, size: int, count: int, scale: float) -> Tensor:
    """Where each output lies in the input. In float32, so that ties fall as in ONNX Runtime."""
    default = "asymmetric" if _is_early(sketch) else "half_pixel"
    outputs: Tensor = np.arange(count, dtype=FLOAT)
    centers: Tensor = (outputs + 0.5) / scale
    match sketch.node.attributes.get("coordinate_transformation_mode", default):
        case "asymmetric":
            return outputs / scale
        case "pytorch_half_pixel" if count == 1:
            return outputs
        case "half_pixel" | "pytorch_half_pixel":
            return centers - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (scale * size)) + centers - 0.5
        case "tf_half_pixel_for_nn":
            return centers
        case "align_corners":
            if sketch.node.input(3) or abs(scale * size - count) < 1e-3:
                return np.asarray(outputs * (size - 1) / max(1, count - 1))
            # ONNX aligns the fractional size and ONNX Runtime the whole one.
            raise Declined("align_corners needs scales that give whole sizes")
    raise Declined("cropping is not supported")


def _rounded(positions: Tensor, scale: float, sketch: Sketch) -> Tensor:
    default = ("ceil" if scale < 1 else "floor") if _is_early(sketch) else "round_prefer_floor"
    roundings: dict[str, Tensor] = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }
    return roundings[sketch.node.attributes.get("nearest_mode", default)]


def _taps(node: Node, positions: Tensor, size: int, scale: float) -> tuple[Tensor, Tensor]:
    """The inputs that each output mixes, and their weights, both as [tap][output]."""
    cubic, antialias = node.attributes["mode"] == "cubic", node.attributes.get("antialias")
    if not cubic and not antialias:
        return _two_taps(positions, size)
    # Antialiasing widens the filter by as much as the image shrinks.
    narrowing = min(scale, 1) if antialias else 1
    reach = ceil((2 if cubic else 1) / narrowing)
    indices = np.floor(positions) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = np.abs(indices - positions) * narrowing
    if cubic:
        weights = _keys(distance, node.attributes.get("cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(0, 1 - distance)
    if node.attributes.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < size)
    if antialias:  # its filter ends where the weights do, so a NaN beyond must not be read
        indices = np.where(distance < (2 if cubic else 1), indices, np.rint(positions))
    return indices.clip(0, size - 1), weights / weights.sum(axis=0)


def _two_taps(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The very taps that ONNX Runtime takes, since a NaN passes even through a weight of zero."""
    positions = positions.clip(0, size - 1)
    first = np.floor(positions)
    share = np.where(first == size - 1, 0.5, positions - first)
    return np.stack((first, np.minimum(first + 1, size - 1))), np.stack((1 - share, share))


def _keys(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution filter."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


COMPOSITES: dict[str, Composite] = {"Resize": _resize, "Upsample": _resize}
