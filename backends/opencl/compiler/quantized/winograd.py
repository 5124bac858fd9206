"""Winograd's F(4, 3), F(3, 4) and F(2, 5) on integers, with exactly a direct layer's sums.

The transforms of bytes and of weights are 16-bit integers, once the weights' fractions are cleared
by 24 along each axis. A result therefore comes out 576 times too large, and may wrap. But 576 is
64 * 9, and 9 has an inverse modulo 2^32, so every result within 26 bits is recovered.
"""

from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.opencl.compiler.cpu.tiling import STACK_BYTES, Tile, best_tiles, ceil_div
from duolane.backends.opencl.compiler.cpu.winograd import weight_transform
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.compiler.quantized.layer import QuantizedAlgorithm, QuantizedLayer
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target
from duolane.models.spec import Tensor

_SIDE = 6
_POINTS = _SIDE**2
_CLEARED = (24, 24, 24, 24, 24, 6)  # the last point would outgrow 16 bits; the kernel makes it up
_MIN_CHANNELS = 12  # below this, the transforms cost more than they save
_MIN_PATCHES = 9  # below this, fetching the larger weights does
_CHUNK = 8  # pairs of channels whose late weights stay in the first-level cache
_FUSED_WEIGHT_BYTES = 1 << 20
_FUSED_PATCHES_PER_THREAD = 48
_SHARED_PATCHES = 64  # the most that one item runs a panel over
_INT = np.dtype(np.int32)


def options(layer: QuantizedLayer, target: Target) -> list[QuantizedAlgorithm]:
    if layer.in_halves:  # whose few digits the transforms would use up
        return []
    kernel, axes = layer.window.x.kernel, (layer.window.y, layer.window.x)
    if (
        layer.groups > 1
        or min(layer.inputs, layer.outputs) < _MIN_CHANNELS
        or kernel not in (3, 4, 5)
    ):
        return []
    if any((axis.kernel, axis.stride, axis.dilation) != (kernel, 1, 1) for axis in axes):
        return []
    product = _product(layer)
    if not (product.rows >= _MIN_PATCHES or _suits_late_weights(layer)) or not _is_exact(layer):
        return []
    tile = best_tiles(product, replace(target, registers=target.registers - 1))[0]
    if product.rows < _MIN_PATCHES:
        return [QuantizedWinograd(tile, fused=False, late=True)]
    found: list[QuantizedAlgorithm] = [QuantizedWinograd(tile, fused=False)]
    if 4 * _POINTS * tile.rows * product.depth <= STACK_BYTES // 2:
        small = 4 * _POINTS * product.depth * product.columns <= _FUSED_WEIGHT_BYTES
        first = small and product.rows >= _FUSED_PATCHES_PER_THREAD * target.threads
        found.insert(0 if first else 1, QuantizedWinograd(tile, fused=True))
    return found


def _suits_late_weights(layer: QuantizedLayer) -> bool:
    """Whether to transform the weights in each run, which costs about two more patches."""
    window, product = layer.window, _product(layer)
    fits = window.taps == 9 and layer.weights.dtype == np.int8 and product.depth % _CHUNK == 0
    return fits and window.pixels >= 8 * (product.rows + 2)


def _is_exact(layer: QuantizedLayer) -> bool:
    weights = layer.weights.reshape(layer.outputs, -1).astype(np.int16)
    one_sided = max(side.clip(0).sum(1, np.int64).max() for side in (weights, -weights))
    worst_gain = np.abs(_one_axis(layer)).sum(1).max() ** 2
    fits = worst_gain * np.abs(weights).max() < 2**15 or np.abs(_points(layer)).max() < 2**15
    return bool(fits and 255 * one_sided < 2**25)


@dataclass(frozen=True, slots=True)
class QuantizedWinograd:
    __qualname__ = "Winograd"  # stored tuning results know it by its repr

    tile: Tile
    # Whether an item transforms a tile of patches itself, and then reads all of the weights.
    # Otherwise a launch before does that, and an item reads one panel.
    fused: bool
    # Whether the weights stay as they are, an eighth of the size, and each run transforms them.
    late: bool = False

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        product, lanes, rows = _product(layer), lowering.target.lanes, self.tile.rows
        x, width = lowering.rows(layer.image, 1), self.tile.vectors * lanes
        tiles, panels = ceil_div(product.rows, rows), ceil_div(product.columns, width)
        most = min(_SHARED_PATCHES, STACK_BYTES // (4 * _POINTS * width)) // rows
        tiles_each = 1 if self.fused else ceil_div(tiles, ceil_div(tiles, max(1, most)))
        shares, row = ceil_div(tiles, tiles_each), ceil_div(product.depth, lanes) * lanes
        constants = {
            **layer.window.constants,
            "PATCH": _patch(layer),
            "SIDE": _SIDE,
            "PATCHES": product.rows,
            "CHANNELS": layer.inputs,
            "ZERO": layer.zero,
            "X_ROW": x.strides[0],
            "ROW": row,
            # An odd number of cache lines keeps the points of a patch in different cache sets.
            "PLANE": (ceil_div((1 if self.fused else tiles) * rows * row, 16) | 1) * 16,
        }
        layer.launch(
            "quantized/winograd.cl",
            lowering,
            {
                "x": x if self.fused else _spread(x, constants, lowering),
                "w": lowering.constant(
                    _taps(layer, width, lanes) if self.late else _packed(layer, width)
                ),
            },
            shares if self.fused else shares * panels,
            flops=2 * product.flops,
            fused=self.fused,
            late=self.late,
            CHUNK=_CHUNK,
            **constants,
            TILE_ROWS=rows,
            TILE_VECTORS=self.tile.vectors,
            TILES_EACH=tiles_each,
            PANELS=panels,
            PAIRS=product.depth,
            COLUMNS=product.columns,
        )


def _spread(x: View, constants: dict[str, int], lowering: Lowering) -> View:
    spread = lowering.scratch((_POINTS, constants["PLANE"]), _INT)
    items, each = lowering.share(constants["PATCHES"], _POINTS * constants["ROW"])
    lowering.launch(
        "quantized/winograd_in.cl", {"x": x}, {"y": spread}, items, **constants, EACH=each
    )
    return spread


def _packed(layer: QuantizedLayer, width: int) -> Tensor:
    """[panel, point, pair of inputs, column], two weights in each."""
    padding = ((0, 0), (0, layer.inputs % 2), (0, -layer.outputs % width))
    points = np.pad(_points(layer).astype(np.int16), padding)
    pairs = points.reshape(_POINTS, points.shape[1] // 2, 2, -1, width).transpose(3, 0, 1, 4, 2)
    return np.ascontiguousarray(pairs).view(_INT)


def _taps(layer: QuantizedLayer, width: int, lanes: int) -> Tensor:
    """[panel, pair of inputs, vector, tap, lane, input]."""
    padding = ((0, -layer.outputs % width), (0, layer.inputs % 2), (0, 0), (0, 0))
    weights = np.pad(layer.weights, padding)
    by_lane = weights.reshape(
        -1, width // lanes, lanes, weights.shape[1] // 2, 2, layer.window.taps
    )
    return by_lane.transpose(0, 3, 1, 5, 2, 4)


def _points(layer: QuantizedLayer) -> Tensor:
    """[point, input, output]. Floats hold these integers exactly, and multiply faster."""
    one_axis = _one_axis(layer)
    taps = layer.weights.transpose(2, 3, 1, 0).reshape(layer.window.taps, -1).astype(np.float32)
    points: Tensor = np.kron(one_axis, one_axis).astype(np.float32) @ taps
    return points.reshape(_POINTS, layer.inputs, layer.outputs)


def _one_axis(layer: QuantizedLayer) -> Tensor:
    cleared: Tensor = weight_transform(_SIDE, layer.window.x.kernel) * np.c_[[*_CLEARED]]
    return cleared.round()


def _patch(layer: QuantizedLayer) -> int:
    return _SIDE + 1 - layer.window.x.kernel


def _product(layer: QuantizedLayer) -> Product:
    """The layer's matrix products. Their depth counts pairs of channels."""
    window, patch = layer.window, _patch(layer)
    patches = window.batch * ceil_div(window.y.out, patch) * ceil_div(window.x.out, patch)
    return Product(_POINTS, patches, ceil_div(layer.inputs, 2), layer.outputs)
