"""Resize, one axis at a time. Every mode becomes a precomputed table of indices and weights."""

from math import ceil

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.ir import FLOAT, Node
from duolane.models.spec import Tensor


def _resize(node: Node, expansion: Expansion) -> str:
    x, nearest = node.inputs[0], node.attributes.get("mode", "nearest") == "nearest"
    sizes, counts = expansion.shape(x), expansion.shape(node.output)
    if 0 in (*sizes, *counts):
        raise Declined("a tensor is empty")
    for axis, scale in _scales(node, expansion).items():
        positions = _positions(expansion, sizes[axis], counts[axis], scale)
        if scale == 1 or sizes == counts:
            continue
        if nearest:
            x = expansion.take(
                x, axis, _rounded(positions, scale, expansion).clip(0, sizes[axis] - 1)
            )
        else:
            indices, weights = _taps(node, positions, sizes[axis], scale)
            tables = expansion.constant(indices, np.int32), expansion.constant(weights)
            shape = expansion.resized(x, axis, counts[axis])
            x = expansion.add("Interpolate", x, *tables, shape=shape, axis=axis)
    return x


def _is_early(expansion: Expansion) -> bool:
    """Until opset 11, scales are the second input and there is one way to place and to round."""
    return expansion.graph.opset < 11


def _scales(node: Node, expansion: Expansion) -> dict[int, float]:
    shape = expansion.shape(node.inputs[0])
    axes = [axis % len(shape) for axis in node.attributes.get("axes", range(len(shape)))]
    scales = expansion.argument("scales", 1 if _is_early(expansion) else 2)
    if not scales:
        wanted = expansion.argument("sizes", 3)
        scales = tuple(count / shape[axis] for axis, count in zip(axes, wanted, strict=True))
        policy = node.attributes.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = (min(scales) if policy == "not_larger" else max(scales),) * len(axes)
    return dict(zip(axes, scales, strict=True))


def _positions(expansion: Expansion, size: int, count: int, scale: float) -> Tensor:
    """Where each output lies in the input. In float32, so that ties fall as in ONNX Runtime."""
    default = "asymmetric" if _is_early(expansion) else "half_pixel"
    outputs: Tensor = np.arange(count, dtype=FLOAT)
    centers: Tensor = (outputs + 0.5) / scale
    match expansion.node.attributes.get("coordinate_transformation_mode", default):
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
            if expansion.node.input(3) or abs(scale * size - count) < 1e-3:
                return np.asarray(outputs * (size - 1) / max(1, count - 1))
            # ONNX aligns the fractional size and ONNX Runtime the whole one.
            raise Declined("align_corners needs scales that give whole sizes")
    raise Declined("cropping is not supported")


def _rounded(positions: Tensor, scale: float, expansion: Expansion) -> Tensor:
    default = ("ceil" if scale < 1 else "floor") if _is_early(expansion) else "round_prefer_floor"
    roundings: dict[str, Tensor] = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }
    return roundings[expansion.node.attributes.get("nearest_mode", default)]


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
    """Linear taps, exactly as ONNX Runtime picks them: a NaN spreads even through a zero weight."""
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
