"""A network's first layer, 7x7 at stride 2 over a few channels, as a layer that Winograd takes.

With each 2x2 block of pixels folded into the channels, it is a 4x4 layer at stride 1.
"""

from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.graph.window import Axis, Window
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.quantized import winograd
from duolane.backends.opencl.compiler.quantized.layer import QuantizedAlgorithm, QuantizedLayer
from duolane.backends.opencl.compiler.quantized.words import padded_copy
from duolane.backends.opencl.plan import Target

_TAPS = 4


def options(layer: QuantizedLayer, target: Target) -> list[QuantizedAlgorithm]:
    axes = (layer.window.y, layer.window.x)
    if any((axis.stride, axis.dilation) != (2, 1) or axis.kernel not in (7, 8) for axis in axes):
        return []
    return [*map(Folded, winograd.options(_folded(layer), target))]


@dataclass(frozen=True, slots=True)
class Folded:
    inner: QuantizedAlgorithm

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        folded, window = _folded(layer), layer.window
        whole = Window(window.batch, *(replace(a, kernel=2 * _TAPS) for a in (window.y, window.x)))
        padded, down, across = padded_copy(layer, whole, lowering), folded.window.y, folded.window.x
        shape = (window.batch, folded.inputs, down.size, across.size)
        image, lines = lowering.scratch(shape, padded.dtype, (0, 2, 3, 1)), window.batch * down.size
        items, each = lowering.share(lines, across.size * layer.inputs)
        sizes = {"LINES": lines, "BLOCKS": across.size, "RUN": 2 * layer.inputs, "EACH": each}
        lowering.launch("quantized/fold.cl", {"x": padded}, {"y": image}, items, **sizes)
        self.inner.lower(replace(folded, image=image), lowering)


def _folded(layer: QuantizedLayer) -> QuantizedLayer:
    """The equivalent 4x4 layer. Its `image` is still the original, for the caller to replace."""
    axes = (layer.window.y, layer.window.x)
    weights = np.pad(layer.weights, ((0, 0), (0, 0), *((0, 2 * _TAPS - a.kernel) for a in axes)))
    weights = weights.reshape(*weights.shape[:2], _TAPS, 2, _TAPS, 2).transpose(0, 3, 5, 1, 2, 4)
    window = Window(layer.window.batch, *(Axis(a.out + _TAPS - 1, a.out, _TAPS) for a in axes))
    return replace(layer, weights=weights.reshape(len(weights), -1, _TAPS, _TAPS), window=window)
