"""Convolution over very few channels, as in a network's first layer.

With three channels, finding a tap's pixels would cost more than multiplying them. In a padded copy
of the image, though, each line of a window is one contiguous run, at a fixed distance from its
neighbour's.
"""

from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.cpu import outliers
from duolane.backends.opencl.compiler.cpu.tiling import (
    STACK_BYTES,
    Tile,
    best_tiles,
    ceil_div,
    pack,
    schedule,
)
from duolane.backends.opencl.compiler.cpu.winograd import weight_transform
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target

_MAX_CHANNELS = 7
_PATCH, _TAPS, _SIDE = 3, 4, 6  # Winograd's F(3, 4)


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    if layer.groups > 1 or layer.inputs > _MAX_CHANNELS or layer.scatter:
        return []
    if layer.window.x.dilation > 1:
        return []
    tiles, down = best_tiles(_line(layer), target), layer.window.y
    plain: list[Algorithm] = [Thin(tile) for tile in tiles[:3]]
    lines_fit = 4 * 2 * _SIDE * layer.window.x.reach * layer.inputs <= STACK_BYTES
    is_tall = (down.stride, down.dilation) == (2, 1) and down.kernel in (7, 8)
    if is_tall and lines_fit and outliers.would_show(layer):
        return [*(ThinWinograd(tile) for tile in tiles[:2]), *plain]
    return plain


@dataclass(frozen=True, slots=True)
class Thin:
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        window, line = layer.window, _line(layer)
        lines, across = window.batch * window.y.out, ceil_div(line.rows, self.tile.rows)
        whole = replace(line, rows=lines * across * self.tile.rows)
        matrix = layer.weights.transpose(2, 3, 1, 0).reshape(1, -1, layer.outputs)
        weights = lowering.constant(pack(matrix, self.tile, lowering.target))
        items, constants = schedule(whole, self.tile, lowering.target)
        lowering.launch(
            "cpu/thin.cl",
            {"x": _padded(layer, window.y.reach, lowering), "w": weights, **layer.epilogue.reads},
            {"y": layer.y},
            items,
            flops=lines * line.flops,
            epilogue=layer.epilogue,
            **constants,
            **window.constants,
            CHANNELS=layer.inputs,
            PADDED_H=window.y.reach,
            PADDED_W=window.x.reach,
            Y_ROW=layer.y.strides[0],
        )


@dataclass(frozen=True, slots=True)
class ThinWinograd:
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        window = layer.window
        lines = np.zeros((2 * _TAPS, window.x.kernel, layer.inputs, layer.outputs), np.float32)
        lines[: window.y.kernel] = layer.weights.transpose(2, 3, 1, 0)
        points = weight_transform(_SIDE, _TAPS).astype(np.float32) @ lines.reshape(_TAPS, -1)
        matrix = points.reshape(1, -1, layer.outputs)
        weights = lowering.constant(pack(matrix, self.tile, lowering.target))
        down = ceil_div(window.y.out, _PATCH)
        height = 2 * (down * _PATCH + _TAPS - 1)
        x = _padded(layer, height, lowering)
        lowering.launch(
            "cpu/thin_winograd.cl",
            {"x": x, "w": weights, **layer.epilogue.reads, **outliers.operands(layer, lowering)},
            {"y": layer.y},
            window.batch * down,
            flops=2 * window.batch * down * window.x.out * matrix.size,
            epilogue=layer.epilogue,
            **window.constants,
            **outliers.CONSTANTS,
            PATCH=_PATCH,
            SIDE=_SIDE,
            TILE_ROWS=self.tile.rows,
            TILE_VECTORS=self.tile.vectors,
            CHANNELS=layer.inputs,
            COLUMNS=layer.outputs,
            PADDED_H=height,
            PADDED_W=window.x.reach,
            Y_ROW=layer.y.strides[0],
        )


def _line(layer: Convolution) -> Product:
    return Product(1, layer.window.x.out, layer.window.taps * layer.inputs, layer.outputs)


def _padded(layer: Convolution, height: int, lowering: Lowering) -> View:
    window = layer.window
    shape = (window.batch, layer.inputs, window.y.size, window.x.size)
    image = lowering.reshaped(layer.image, shape)
    copy = lowering.scratch((window.batch * height, window.x.reach * layer.inputs))
    items, each = lowering.share(copy.shape[0], copy.shape[1])
    lowering.launch(
        "cpu/pad.cl",
        {"x": image},
        {"y": copy},
        items,
        strides=image.strides,
        element="float",
        FILLER=0,
        **window.constants,
        CHANNELS=layer.inputs,
        PADDED_H=height,
        PADDED_W=window.x.reach,
        EACH=each,
    )
    return copy
