"""Conv and ConvTranspose: picks an algorithm for each layer."""

from dataclasses import dataclass, replace
from typing import Any

from duolane.backends.graph.window import Window
from duolane.backends.opencl.compiler.coding import Coding
from duolane.backends.opencl.compiler.convolution import (
    Algorithm,
    Convolution,
    convolution_operators,
)
from duolane.backends.opencl.compiler.gpu.blocks import Block, best_blocks, run_along
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Tensor

_NARROW = 8  # a group with fewer outputs would leave most of a block's columns empty


@dataclass(frozen=True, slots=True)
class ImplicitGemm:
    """A matrix product for each group, whose left side is gathered from the image as it goes."""

    block: Block

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        x = _image(layer, lowering)
        reads, grid, parameters = implicit_gemm(
            lowering, self.block, x, layer.weights, layer.window, layer.groups, layer.y
        )
        _launch("gpu/conv.cl", layer, lowering, reads, grid, result=Coding(), **parameters)


def implicit_gemm(
    lowering: Lowering, block: Block, x: View, weights: Tensor, window: Window, groups: int, y: View
) -> tuple[dict[str, View], Grid, dict[str, Any]]:
    """What gpu/conv.cl reads, its grid and its parameters, for elements of any type."""
    outputs, inputs = len(weights) // groups, weights.shape[1]
    product = Product(groups, window.pixels, window.taps * inputs, outputs)
    w = lowering.constant(weights.reshape(groups, outputs, inputs, -1).transpose(0, 3, 2, 1))
    parameters = {
        "stored": C_TYPES[x.dtype],
        **block.constants(product),
        **_geometry(x, window, inputs),
        "LEFT_RUN": run_along(x, 1, inputs),
        "RIGHT_RUN": run_along(w, -1, outputs),
    }
    return {"x": x, "w": w}, block.grid(product, y.buffer.rows, rows_first=True), parameters


@dataclass(frozen=True, slots=True)
class Channelwise:
    """An item for each output channel, for depthwise layers and others with narrow groups."""

    pixels: int  # neighbours in a line that an item computes, with one load of each weight

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        window, channels = layer.window, layer.groups * layer.outputs
        runs = window.batch * window.y.out * -(-window.x.out // self.pixels)
        x = _image(layer, lowering)
        _launch(
            "gpu/channelwise.cl",
            layer,
            lowering,
            {"x": x, "w": lowering.constant(layer.weights.transpose(2, 3, 1, 0))},
            Grid((runs * channels,), extent=layer.y.buffer.rows),
            **_geometry(x, window, layer.inputs),
            CHANNELS=channels,
            OUTPUTS=layer.outputs,
            PIXELS=self.pixels,
        )


def options(layer: Convolution, lowering: Lowering) -> list[Algorithm]:
    usual = replace(_product(layer), rows=lowering.usually(layer.window.pixels, layer.y))
    products = [ImplicitGemm(block) for block in best_blocks(usual, lowering.target)]
    if layer.outputs >= _NARROW:
        return [*products]
    widths = dict.fromkeys(min(pixels, layer.window.x.out) for pixels in (4, 1))
    return [*map(Channelwise, widths), *products[:1]]


def _product(layer: Convolution) -> Product:
    window = layer.window
    return Product(layer.groups, window.pixels, window.taps * layer.inputs, layer.outputs)


def _image(layer: Convolution, lowering: Lowering) -> View:
    window, channels = layer.window, layer.image.shape[1]
    return lowering.reshaped(layer.image, (window.batch, channels, window.y.size, window.x.size))


def _geometry(x: View, window: Window, inputs: int) -> dict[str, int]:
    strides = zip(("X_IMAGE", "X_CHANNEL", "X_LINE", "X_PIXEL"), x.strides, strict=True)
    return {**window.constants, **dict(strides), "INPUTS": inputs}


def _launch(
    template: str,
    layer: Convolution,
    lowering: Lowering,
    reads: dict[str, View],
    grid: Grid,
    **parameters: Any,
) -> None:
    lowering.launch(
        template,
        {**reads, **layer.epilogue.reads},
        {"y": layer.y},
        grid,
        flops=_product(layer).flops,
        epilogue=layer.epilogue,
        scatter=layer.scatter,
        **parameters,
        Y_ROW=layer.y.strides[0],
    )


def _lower_layer(layer: Convolution, lowering: Lowering) -> None:
    lowering.choose(layer.signature, options(layer, lowering)).lower(layer, lowering)


OPERATORS = convolution_operators(_lower_layer)
