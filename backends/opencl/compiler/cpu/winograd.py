"""Winograd's F(m x m, r x r): far fewer multiplications, for weights that take more room.

Each m x m patch of the output comes from (m + r - 1)^2 products in a transformed space. Summed over
the channels, those are as many independent matrix products. We have F(4, 3), F(2, 3) and F(2, 5).
"""

from dataclasses import dataclass

import numpy as np

from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.cpu.matmul import multiply
from duolane.backends.opencl.compiler.cpu.tiling import Product, Tile, best_tiles, ceil_div
from duolane.backends.opencl.compiler.epilogue import Epilogue
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target
from duolane.models.spec import Tensor

_PATCHES = {3: (4, 2), 5: (2,)}  # m, by r
# The finite points of each size of transform, and the scale that the kernels leave to the weights.
_POINTS = {
    4: {0: 1, 1: 1 / 2, -1: 1 / 2},
    6: {0: 1 / 4, 1: -1 / 6, -1: -1 / 6, 2: 1 / 24, -2: 1 / 24},
}
_MIN_CHANNELS = 16  # below this, the transforms cost more than they save
_MIN_PATCHES = 9  # below this, fetching the larger weights does


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    axes = (layer.window.y, layer.window.x)
    if layer.groups > 1 or layer.scatter or min(layer.inputs, layer.outputs) < _MIN_CHANNELS:
        return []
    kernel = layer.window.x.kernel
    if any((axis.kernel, axis.stride, axis.dilation) != (kernel, 1, 1) for axis in axes):
        return []
    return [
        Winograd(patch, tile)
        for patch in _PATCHES.get(kernel, ())
        if (product := _product(layer, patch)).rows >= _MIN_PATCHES
        for tile in best_tiles(product, target)[:2]
    ]


@dataclass(frozen=True, slots=True)
class Winograd:
    patch: int
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        product, x = _product(layer, self.patch), lowering.rows(layer.image, 1)
        spread = _planes(lowering, product, layer.inputs)
        summed = _planes(lowering, product, layer.outputs)
        kernel = layer.window.x.kernel
        side = self.patch + kernel - 1
        shared = layer.window.constants | {
            "PATCH": self.patch,
            "SIDE": side,
            "PATCHES": product.rows,
        }

        items, each = lowering.share(product.rows, product.batch * layer.inputs)
        lowering.launch(
            "cpu/winograd_in.cl",
            {"x": x},
            {"y": spread},
            items,
            **shared,
            EACH=each,
            CHANNELS=layer.inputs,
            X_ROW=x.strides[0],
            Y_PLANE=spread.strides[0],
            Y_ROW=spread.strides[1],
        )
        taps = layer.weights.transpose(2, 3, 1, 0).reshape(kernel**2, -1)
        weights = (_weight_transform(side, kernel) @ taps).reshape(-1, layer.inputs, layer.outputs)
        multiply(lowering, spread, weights, summed, self.tile, Epilogue())

        items, each = lowering.share(product.rows, product.batch * layer.outputs)
        lowering.launch(
            "cpu/winograd_out.cl",
            {"x": summed, **layer.epilogue.reads},
            {"y": layer.y},
            items,
            epilogue=layer.epilogue,
            **shared,
            EACH=each,
            COLUMNS=layer.outputs,
            X_PLANE=summed.strides[0],
            X_ROW=summed.strides[1],
            Y_ROW=layer.y.strides[0],
        )


def _weight_transform(side: int, kernel: int) -> Tensor:
    """Evaluates a kernel, as a polynomial, at each point and at infinity, along both axes."""
    powers = np.arange(kernel)
    finite = [scale * point**powers for point, scale in _POINTS[side].items()]
    one_axis = np.array([*finite, powers == kernel - 1])
    return np.kron(one_axis, one_axis).astype(np.float32)


def _product(layer: Convolution, patch: int) -> Product:
    window = layer.window
    patches = window.batch * ceil_div(window.y.out, patch) * ceil_div(window.x.out, patch)
    return Product((patch + window.x.kernel - 1) ** 2, patches, layer.inputs, layer.outputs)


def _planes(lowering: Lowering, product: Product, channels: int) -> View:
    """[point, patch, channel], with rows of whole vectors."""
    lanes = lowering.target.lanes
    row = ceil_div(channels, lanes) * lanes
    # A transform touches every plane at once. An odd spacing keeps them in different cache sets.
    plane = (product.rows * row // lanes | 1) * lanes
    memory = lowering.scratch((product.batch, plane)).slice(1, 0, product.rows * row)
    return lowering.reshaped(memory, (product.batch, product.rows, row)).slice(2, 0, channels)
