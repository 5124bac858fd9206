"""Conv and ConvTranspose: picks an algorithm for each layer."""

from dataclasses import dataclass
from typing import Any

from duolane.backends.opencl.compiler.convolution import (
    Algorithm,
    Convolution,
    convolution_operators,
)
from duolane.backends.opencl.compiler.gpu.blocks import Block, best_blocks
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Target
from duolane.models.spec import Tensor

_NARROW = 8  # a group with fewer outputs would leave most of a block's columns empty


@dataclass(frozen=True, slots=True)
class ImplicitGemm:
    """A matrix product for each group, whose left side is gathered from the image as it goes."""

    block: Block

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        product = _product(layer)
        weights = layer.weights.reshape(layer.groups, layer.outputs, layer.inputs, -1)
        _launch(
            "gpu/conv.cl",
            layer,
            lowering,
            weights.transpose(0, 3, 2, 1),
            self.block.grid(product),
            **self.block.constants(product),
        )


@dataclass(frozen=True, slots=True)
class Channelwise:
    """An item for each output channel, for depthwise layers and others with narrow groups."""

    pixels: int  # neighbours in a line that an item computes, with one load of each weight

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        window, channels = layer.window, layer.groups * layer.outputs
        runs = window.batch * window.y.out * -(-window.x.out // self.pixels)
        _launch(
            "gpu/channelwise.cl",
            layer,
            lowering,
            layer.weights.transpose(2, 3, 1, 0),
            runs * channels,
            CHANNELS=channels,
            OUTPUTS=layer.outputs,
            PIXELS=self.pixels,
        )


def options(layer: Convolution, target: Target) -> list[Algorithm]:
    products = [ImplicitGemm(block) for block in best_blocks(_product(layer), target)]
    if layer.outputs >= _NARROW:
        return [*products]
    widths = dict.fromkeys(min(pixels, layer.window.x.out) for pixels in (4, 1))
    return [*map(Channelwise, widths), *products[:1]]


def _product(layer: Convolution) -> Product:
    window = layer.window
    return Product(layer.groups, window.pixels, window.taps * layer.inputs, layer.outputs)


def _launch(
    template: str,
    layer: Convolution,
    lowering: Lowering,
    weights: Tensor,
    work: int | Grid,
    **parameters: Any,
) -> None:
    window = layer.window
    x = lowering.reshaped(
        layer.image, (window.batch, layer.image.shape[1], window.y.size, window.x.size)
    )
    lowering.launch(
        template,
        {"x": x, "w": lowering.constant(weights), **layer.epilogue.reads},
        {"y": layer.y},
        work,
        flops=_product(layer).flops,
        epilogue=layer.epilogue,
        scatter=layer.scatter,
        **parameters,
        **window.constants,
        **dict(zip(("X_IMAGE", "X_CHANNEL", "X_LINE", "X_PIXEL"), x.strides, strict=True)),
        INPUTS=layer.inputs,
        Y_ROW=layer.y.strides[0],
    )


def _lower_layer(layer: Convolution, lowering: Lowering) -> None:
    lowering.choose(layer.signature, options(layer, lowering.target)).lower(layer, lowering)


OPERATORS = convolution_operators(_lower_layer)
