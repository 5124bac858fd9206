"""Winograd's F(m x m, r x r): far fewer multiplications, for weights that take more room.

Each m x m patch of the output comes from (m + r - 1)^2 products in a transformed space. Summed over
the channels, those are as many independent matrix products. We have F(4, 3), F(2, 3) and F(2, 5).
"""

from dataclasses import dataclass

import numpy as np

from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.cpu import outliers
from duolane.backends.opencl.compiler.cpu.matmul import multiply
from duolane.backends.opencl.compiler.cpu.tiling import (
    STACK_BYTES,
    Tile,
    best_tiles,
    ceil_div,
    pack,
)
from duolane.backends.opencl.compiler.epilogue import Epilogue
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.products import Product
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
_FUSED_WEIGHT_BYTES = 3 << 20
_STAGED_BYTES = 4 << 20  # of transformed patches: beyond this, fusing the stages measures faster
_FUSED_PATCHES_PER_THREAD = 48


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    kernel, axes = layer.window.x.kernel, (layer.window.y, layer.window.x)
    if layer.groups > 1 or layer.scatter or min(layer.inputs, layer.outputs) < _MIN_CHANNELS:
        return []
    if any((axis.kernel, axis.stride, axis.dilation) != (kernel, 1, 1) for axis in axes):
        return []
    if not outliers.would_show(layer):
        return []
    found: list[Algorithm] = []
    for patch in _PATCHES.get(kernel, ()):
        product = _product(layer, patch)
        tiles = best_tiles(product, target)[:2] if product.rows >= _MIN_PATCHES else []
        staged = [Winograd(patch, tile) for tile in tiles]
        fused = [FusedWinograd(patch, tile) for tile in tiles if _can_fuse(product, tile, target)]
        large = 4 * product.batch * product.rows * (layer.inputs + layer.outputs) > _STAGED_BYTES
        found += [*fused, *staged] if large else [*staged, *fused]
    return found


def _can_fuse(product: Product, tile: Tile, target: Target) -> bool:
    """Whether fusing pays and fits: each tile reads all weights, with its patches on the stack."""
    weight_bytes = 4 * product.batch * product.depth * product.columns
    stack_bytes = 4 * product.batch * tile.rows * product.depth
    enough_work = product.rows >= _FUSED_PATCHES_PER_THREAD * target.threads
    return enough_work and weight_bytes <= _FUSED_WEIGHT_BYTES and stack_bytes <= STACK_BYTES


@dataclass(frozen=True, slots=True)
class Winograd:
    patch: int
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        spread = _transform_input(layer, self.patch, lowering)
        summed = _planes(lowering, _product(layer, self.patch), layer.outputs)
        weights = _transform_weights(layer, self.patch)
        multiply(lowering, spread, weights, summed, self.tile, Epilogue())
        _transform_output(layer, self.patch, summed, lowering)


@dataclass(frozen=True, slots=True)
class FusedWinograd:
    """Winograd in one kernel, for large images whose transformed patches overflow the caches."""

    patch: int
    tile: Tile

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        product, x = _product(layer, self.patch), lowering.rows(layer.image, 1)
        panels = pack(_transform_weights(layer, self.patch), self.tile, lowering.target)
        w = lowering.constant(panels.swapaxes(0, 1))
        lowering.launch(
            "cpu/winograd_fused.cl",
            {"x": x, "w": w, **layer.epilogue.reads, **outliers.operands(layer, lowering)},
            {"y": layer.y},
            ceil_div(product.rows, self.tile.rows),
            flops=product.flops,
            epilogue=layer.epilogue,
            **_geometry(layer, self.patch),
            **outliers.CONSTANTS,
            TILE_ROWS=self.tile.rows,
            TILE_VECTORS=self.tile.vectors,
            CHANNELS=layer.inputs,
            COLUMNS=layer.outputs,
            X_ROW=x.strides[0],
            Y_ROW=layer.y.strides[0],
        )


def _transform_input(layer: Convolution, patch: int, lowering: Lowering) -> View:
    product, x = _product(layer, patch), lowering.rows(layer.image, 1)
    spread = _planes(lowering, product, layer.inputs)
    items, each = lowering.share(product.rows, product.batch * layer.inputs)
    lowering.launch(
        "cpu/winograd_in.cl",
        {"x": x},
        {"y": spread},
        items,
        **_geometry(layer, patch),
        EACH=each,
        CHANNELS=layer.inputs,
        X_ROW=x.strides[0],
        Y_PLANE=spread.strides[0],
        Y_ROW=spread.strides[1],
    )
    return spread


def _transform_output(layer: Convolution, patch: int, summed: View, lowering: Lowering) -> None:
    points, patches, _ = summed.shape
    items, each = lowering.share(patches, points * layer.outputs)
    image = lowering.rows(layer.image, 1)
    lowering.launch(
        "cpu/winograd_out.cl",
        {"x": summed, "image": image, **layer.epilogue.reads, **outliers.operands(layer, lowering)},
        {"y": layer.y},
        items,
        epilogue=layer.epilogue,
        **_geometry(layer, patch),
        **outliers.CONSTANTS,
        EACH=each,
        CHANNELS=layer.inputs,
        COLUMNS=layer.outputs,
        IMAGE_ROW=image.strides[0],
        X_PLANE=summed.strides[0],
        X_ROW=summed.strides[1],
        Y_ROW=layer.y.strides[0],
    )


def weight_transform(side: int, taps: int) -> Tensor:
    """The matrix that evaluates the taps, as a polynomial, at each point and at infinity."""
    powers = np.arange(taps)
    finite = [scale * point**powers for point, scale in _POINTS[side].items()]
    return np.array([*finite, powers == taps - 1])


def _transform_weights(layer: Convolution, patch: int) -> Tensor:
    """[point, input, output]."""
    kernel = layer.window.x.kernel
    one_axis = weight_transform(patch + kernel - 1, kernel)
    taps = layer.weights.transpose(2, 3, 1, 0).reshape(kernel**2, -1)
    points: Tensor = np.kron(one_axis, one_axis).astype(np.float32) @ taps
    return points.reshape(-1, layer.inputs, layer.outputs)


def _geometry(layer: Convolution, patch: int) -> dict[str, int]:
    side, patches = patch + layer.window.x.kernel - 1, _product(layer, patch).rows
    return layer.window.constants | {"PATCH": patch, "SIDE": side, "PATCHES": patches}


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
