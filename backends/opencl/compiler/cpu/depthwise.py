"""Depthwise convolution on a CPU, vectorised across channels."""

from dataclasses import dataclass

from duolane.backends.opencl.compiler.convolution import Algorithm, Convolution
from duolane.backends.opencl.compiler.lowering import Lowering


def options(layer: Convolution) -> list[Algorithm]:
    if layer.groups == 1 or layer.inputs > 1 or layer.outputs > 1:
        return []
    widths = dict.fromkeys(min(pixels, layer.window.x.out) for pixels in (8, 5))
    return [Depthwise(pixels) for pixels in widths]


@dataclass(frozen=True, slots=True)
class Depthwise:
    pixels: int  # neighbours in a line that are computed together, and share their loads

    def lower(self, layer: Convolution, lowering: Lowering) -> None:
        window, x = layer.window, lowering.rows(layer.image, 1)
        weights = lowering.constant(layer.weights.reshape(layer.groups, -1).T)
        items, each = lowering.share(window.batch * window.y.out, window.x.out * layer.groups)
        lowering.launch(
            "cpu/depthwise.cl",
            {"x": x, "w": weights, **layer.epilogue.reads},
            {"y": layer.y},
            items,
            flops=2 * layer.y.size * window.taps,
            epilogue=layer.epilogue,
            scatter=layer.scatter,
            **window.constants,
            CHANNELS=layer.groups,
            PIXELS=self.pixels,
            EACH=each,
            X_ROW=x.strides[0],
            Y_ROW=layer.y.strides[0],
        )
