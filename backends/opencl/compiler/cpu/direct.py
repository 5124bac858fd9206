"""Convolution as one matrix product, whose left side is read straight from the image."""

from dataclasses import dataclass

import numpy as np

from duolane.backends.graph.window import Axis
from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.cpu.matmul import multiply
from duolane.backends.opencl.compiler.cpu.tiling import Tile, best_tiles, pack, schedule
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Target


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    algorithm = Pointwise if _is_pointwise(layer) else Direct
    return [algorithm(tile) for tile in best_tiles(_product(layer), target)[:3]]


@dataclass(frozen=True, slots=True)
class Pointwise:
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        x, weights = lowering.rows(layer.image, 1), layer.weights[:, :, 0, 0].T
        multiply(lowering, x, weights, layer.y, self.tile, layer.epilogue)


@dataclass(frozen=True, slots=True)
class Direct:
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        product, window, x = _product(layer), layer.window, lowering.rows(layer.image, 1)
        weights = layer.weights.reshape(layer.groups, layer.outputs, layer.inputs, -1)
        matrices = weights.transpose(0, 3, 2, 1).reshape(layer.groups, -1, layer.outputs)
        reads = {
            "x": x,
            "w": lowering.constant(pack(matrices, self.tile, lowering.target)),
            "zeros": lowering.constant(np.zeros(layer.inputs, np.float32)),
            **layer.epilogue.reads,
        }
        items, constants = schedule(product, self.tile, lowering.target)
        lowering.launch(
            "cpu/conv.cl",
            reads,
            {"y": layer.y},
            items,
            flops=product.flops,
            epilogue=layer.epilogue,
            scatter=layer.scatter,
            padded=window.y.is_padded or window.x.is_padded,
            **constants,
            **window.constants,
            DEPTH=product.depth,
            CHANNELS=layer.inputs,
            X_ROW=x.strides[0],
            Y_ROW=layer.y.strides[0],
        )


def _product(layer: Convolution) -> Product:
    window = layer.window
    return Product(layer.groups, window.pixels, window.taps * layer.inputs, layer.outputs)


def _is_pointwise(layer: Convolution) -> bool:
    axes = (layer.window.y, layer.window.x)
    if layer.groups > 1 or layer.scatter:
        return False
    return all(axis == Axis(axis.size, axis.size) for axis in axes)
