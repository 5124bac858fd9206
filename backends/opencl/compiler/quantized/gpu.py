"""Any quantized layer on a GPU: the float kernels' blocked product, over words."""

from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.opencl.compiler.gpu.blocks import Block, best_blocks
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
from duolane.backends.opencl.dots import dot_of
from duolane.backends.opencl.plan import Target


def options(layer: QuantizedLayer, target: Target) -> list[QuantizedAlgorithm]:
    product = replace(
        layer.product, depth=-(-layer.product.depth * layer.image.dtype.itemsize // WORD_BYTES)
    )
    return [*map(Blocked, best_blocks(product, target))]


@dataclass(frozen=True, slots=True)
class Blocked:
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
            self.block.grid(product, layer.y.buffer.rows),
            shift=dot_of(lowering.target).shift,
            pixels=(window.batch, window.y.out, window.x.out),
            strides=corner_strides(layer, image),
            **self.block.constants(product),
            GROUPS=layer.groups,
            CHANNELS=layer.inputs,
        )
