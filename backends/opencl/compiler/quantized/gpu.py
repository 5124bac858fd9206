"""Layers of bytes or halves on a GPU, with the float kernels' blocked product."""

from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.opencl.compiler.gpu.blocks import Block, best_blocks
from duolane.backends.opencl.compiler.gpu.conv import implicit_gemm
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.quantized.chains import halve
from duolane.backends.opencl.compiler.quantized.layer import QuantizedAlgorithm, QuantizedLayer
from duolane.backends.opencl.compiler.quantized.words import (
    WORD_BYTES,
    corner_strides,
    packed,
    padded_image,
    words_of,
)
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.dots import dot_of

_WORD = np.dtype(np.int32)


def options(layer: QuantizedLayer, lowering: Lowering) -> list[QuantizedAlgorithm]:
    product = replace(layer.product, rows=lowering.usually(layer.product.rows, layer.y))
    if not layer.in_halves:
        product = replace(product, depth=-(-product.depth // WORD_BYTES))
    algorithm = InPlace if layer.in_halves or _as_words(layer) else Blocked
    return [algorithm(block) for block in best_blocks(product, lowering.target)]


@dataclass(frozen=True, slots=True)
class InPlace:
    """Reads the image where it lies: halves, or bytes whose channels make whole words."""

    block: Block

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        x, weights = layer.image, layer.weights
        if words := _as_words(layer):
            x, weights = words, packed(weights.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        reads, grid, parameters = implicit_gemm(
            lowering, self.block, x, weights, layer.window, layer.groups, layer.y
        )
        layer.launch(
            "gpu/conv.cl",
            lowering,
            reads,
            grid,
            shift=dot_of(lowering.target).shift,
            scatter=None,
            **parameters,
            FILLER=np.full(WORD_BYTES, layer.zero, np.uint8).view(_WORD).item(),
        )


def _as_words(layer: QuantizedLayer) -> View | None:
    """The image with a word for every four channels, if those are aligned and all are bytes."""
    x, weights = layer.image, layer.weights
    batch, channel, line, pixel = (
        n * (size > 1) for n, size in zip(x.strides, x.shape, strict=True)
    )
    counts = (layer.inputs, x.offset, batch, line, pixel)
    if layer.in_halves or channel != 1 or any(n % WORD_BYTES for n in counts):
        return None
    if not np.array_equal(weights, weights.astype(np.int8)):
        return None
    shape = (x.shape[0], x.shape[1] // WORD_BYTES, *x.shape[2:])
    strides = (batch // WORD_BYTES, 1, line // WORD_BYTES, pixel // WORD_BYTES)
    return View(x.buffer, _WORD, shape, strides, x.offset // WORD_BYTES)


@dataclass(frozen=True, slots=True)
class Blocked:
    """Any layer of bytes, as lists of words in a padded copy."""

    block: Block

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        window, image = layer.window, padded_image(layer, lowering)
        words = words_of(layer, image)
        origins, weights = halve(words.weights, narrow=False)
        product = replace(layer.product, depth=len(origins))
        reads = {
            "x": image,
            "w": lowering.constant(packed(weights)),
            "offsets": lowering.constant(words.offsets[origins].astype(np.int32)),
        }
        layer.launch(
            "quantized/blocked.cl",
            lowering,
            reads,
            self.block.grid(product, layer.y.buffer.rows, rows_first=True),
            shift=dot_of(lowering.target).shift,
            pixels=(window.batch, window.y.out, window.x.out),
            strides=corner_strides(layer, image),
            **self.block.constants(product),
            CHANNELS=layer.inputs,
            LEFT_RUN=1,
            RIGHT_RUN=1 if product.columns % 4 else 4,
        )
