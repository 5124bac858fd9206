"""A layer's windows as lists of words: four neighbouring bytes, or two halves.

With the padding written out, a word is just a distance from the window's corner. That one form
serves any kernel, stride, dilation and channel count.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from duolane.backends.graph.ir import HALF
from duolane.backends.graph.window import Window
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.quantized.layer import QuantizedLayer
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Tensor

WORD_BYTES = 4


@dataclass(frozen=True, slots=True)
class Words:
    offsets: Tensor  # [word], in elements from the window's first pixel
    weights: Tensor  # [word, output, element]


def packed(weights: Tensor) -> Tensor:
    """Words of weights as 32-bit integers."""
    return np.ascontiguousarray(weights, HALF if weights.dtype == HALF else np.int8).view(np.int32)


def padded_image(layer: QuantizedLayer, lowering: Lowering) -> View:
    """The image with its channels contiguous, and no window outside it."""
    window, image = layer.window, layer.image
    # A GPU may not load past the end of an operand, as a word would that is longer than a pixel.
    overruns = lowering.target.family == "gpu" and layer.inputs * image.dtype.itemsize < WORD_BYTES
    ordered = image.strides[1] == 1 and min(image.strides) >= 0
    if ordered and not (window.y.is_padded or window.x.is_padded or overruns):
        return image
    return padded_copy(layer, window, lowering)


def padded_copy(layer: QuantizedLayer, window: Window, lowering: Lowering) -> View:
    """All that `window` reaches of the image, channels-last."""
    image, on_gpu = layer.image, lowering.target.family == "gpu"
    shape = (window.batch, window.y.reach, window.x.reach, image.shape[1])
    memory = lowering.scratch((prod(shape) + WORD_BYTES,), image.dtype)
    copy = lowering.reshaped(memory.slice(0, 0, prod(shape)), shape)
    items, each = lowering.share(prod(shape[:2]), prod(shape[2:]) // WORD_BYTES)
    lowering.launch(
        "gpu/pad.cl" if on_gpu else "cpu/pad.cl",
        {"x": image},
        {"y": copy},
        Grid((copy.size,), extent=layer.y.buffer.rows) if on_gpu else items,
        strides=image.strides,
        element=C_TYPES[image.dtype],
        **window.constants,
        FILLER=layer.zero,
        PADDED_H=shape[1],
        PADDED_W=shape[2],
        CHANNELS=shape[3],
        EACH=each,
    )
    return copy.transpose((0, 3, 1, 2))


def corner_strides(layer: QuantizedLayer, image: View) -> tuple[int, ...]:
    """How far the window moves for each image, line and pixel of the output."""
    between_images, _, line, pixel = image.strides
    return between_images, line * layer.window.y.stride, pixel * layer.window.x.stride


def words_of(layer: QuantizedLayer, image: View) -> Words:
    down, across, (line, pixel) = layer.window.y, layer.window.x, image.strides[2:]
    starts = np.add.outer(
        np.arange(down.kernel) * down.dilation * line,
        np.arange(across.kernel) * across.dilation * pixel,
    )
    if across.dilation * pixel == layer.inputs:  # then a line of the window is one run
        starts = starts[:, 0]
    runs = layer.weights.transpose(0, 2, 3, 1).reshape(len(layer.weights), starts.size, -1)
    length, size = runs.shape[2], WORD_BYTES // image.dtype.itemsize
    # The last word of a run overlaps the one before, with zeros for weights, so that it reads no
    # NaN from outside. Only bytes come in runs that are shorter than a word.
    firsts = np.minimum(np.arange(0, length, size), max(0, length - size))
    if spare := -length % size:
        whole_words = length - length % size
        runs = np.insert(runs, [whole_words if length > size else length] * spare, 0, axis=2)
    offsets = np.add.outer(starts.reshape(-1), firsts)
    return Words(offsets.reshape(-1), runs.reshape(len(runs), -1, size).swapaxes(0, 1))
