"""Convolution over very few channels, as in a network's first layer.

With three channels, finding a tap's pixels would cost more than multiplying them. In a padded copy
of the image, though, each line of a window is one contiguous run, at a fixed distance from its
neighbour's.
"""

from dataclasses import dataclass, replace

from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.cpu.tiling import (
    Product,
    Tile,
    best_tiles,
    ceil_div,
    pack,
    schedule,
)
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target

_MAX_CHANNELS = 7


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    if layer.groups > 1 or layer.inputs > _MAX_CHANNELS or layer.scatter:
        return []
    if layer.window.x.dilation > 1:
        return []
    return [Thin(tile) for tile in best_tiles(_line(layer), target)[:3]]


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
            {"x": _padded(layer, lowering), "w": weights, **layer.epilogue.reads},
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


def _line(layer: Convolution) -> Product:
    return Product(1, layer.window.x.out, layer.window.taps * layer.inputs, layer.outputs)


def _padded(layer: Convolution, lowering: Lowering) -> View:
    window = layer.window
    shape = (window.batch, layer.inputs, window.y.size, window.x.size)
    image = lowering.reshaped(layer.image, shape)
    copy = lowering.scratch((window.batch * window.y.reach, window.x.reach * layer.inputs))
    items, each = lowering.share(copy.shape[0], copy.shape[1])
    lowering.launch(
        "cpu/pad.cl",
        {"x": image},
        {"y": copy},
        items,
        strides=image.strides,
        **window.constants,
        CHANNELS=layer.inputs,
        PADDED_H=window.y.reach,
        PADDED_W=window.x.reach,
        EACH=each,
    )
    return copy
