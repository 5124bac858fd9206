"""Quantized depthwise convolution, vectorised across channels."""

from dataclasses import dataclass

import numpy as np

from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.quantized.layer import QuantizedAlgorithm, QuantizedLayer
from duolane.backends.opencl.compiler.quantized.words import padded_image


def options(layer: QuantizedLayer) -> list[QuantizedAlgorithm]:
    if layer.groups == 1 or layer.inputs > 1 or layer.outputs > 1:
        return []
    return [
        *map(
            QuantizedDepthwise, dict.fromkeys(min(pixels, layer.window.x.out) for pixels in (7, 4))
        )
    ]


@dataclass(frozen=True, slots=True)
class QuantizedDepthwise:
    __qualname__ = "Depthwise"  # stored tuning results know it by its repr

    pixels: int  # neighbours in a line that are computed together, and share their loads

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        window, image = layer.window, padded_image(layer, lowering)
        taps = layer.weights.reshape(layer.groups, -1).T
        weights = lowering.constant(taps if layer.in_halves else taps.astype(np.int32))
        runs = window.batch * window.y.out * -(-window.x.out // self.pixels)
        items, each = lowering.share(runs, self.pixels * layer.groups)
        parts = layer.groups if lowering.target.family == "gpu" else 1
        layer.launch(
            "quantized/depthwise.cl",
            lowering,
            {"x": image, "w": weights},
            Grid((items * parts,), extent=layer.y.buffer.rows),
            **window.constants,
            **dict(zip(("X_IMAGE", "X_CHANNEL", "X_LINE", "X_PIXEL"), image.strides, strict=True)),
            CHANNELS=layer.groups,
            PIXELS=self.pixels,
            RUNS=runs,
            EACH=each,
            PARTS=parts,
        )
