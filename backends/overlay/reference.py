"""What each layer means, in NumPy. The engine must give the same bytes.

It knows nothing of arrays, packing, addresses or tiles, so it checks the compiler too.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from duolane.backends.overlay.isa import Clamp, Reduction
from duolane.backends.overlay.layers import (
    ConcatLayer,
    ConvLayer,
    Layer,
    LayerList,
    MapShape,
    PoolLayer,
    SumLayer,
)
from duolane.models.spec import Tensor, Tensors


def evaluate(network: LayerList, inputs: Tensors) -> Tensors:
    """Inputs and outputs are uint8 [images, height, width, channels]."""
    maps = dict(inputs)
    for layer in network.layers:
        sources = [maps[name].astype(np.int64) for name in layer.sources]
        maps[layer.target] = _apply(layer, sources, network.shapes[layer.target]).astype(np.uint8)
    return {name: maps[name] for name in network.outputs}


def _apply(layer: Layer, sources: Sequence[Tensor], shape: MapShape) -> Tensor:
    match layer:
        case ConvLayer():
            return _convolve(layer, sources[0], shape)
        case PoolLayer():
            return _pool(layer, sources[0], shape)
        case SumLayer():
            terms = [(q - t.zero) * t.multiplier for q, t in zip(sources, layer.terms, strict=True)]
            return _store(np.sum(terms, axis=0), layer.shift, layer.clamp)
        case ConcatLayer():
            return np.concatenate(sources, axis=-1)


def _convolve(layer: ConvLayer, source: Tensor, shape: MapShape) -> Tensor:
    outputs, inputs = layer.weights.shape[:2]
    groups = source.shape[-1] // inputs
    # Doubles hold these sums exactly, and multiply far faster than integers do.
    weights = layer.weights.reshape(groups, outputs // groups, inputs, -1).astype(np.float64)
    sums = np.zeros((groups, outputs // groups, len(source) * shape[0] * shape[1]))
    for tap, values in enumerate(_taps(layer, source - layer.zero, shape, padding=0)):
        sums += weights[..., tap] @ values.reshape(-1, groups, inputs).transpose(1, 2, 0)
    totals = sums.reshape(outputs, -1).T.reshape(-1, *shape).astype(np.int64) + layer.biases
    return _store(totals * layer.multipliers, layer.shifts, layer.clamp)


def _pool(layer: PoolLayer, source: Tensor, shape: MapShape) -> Tensor:
    zero, multiplier = layer.term.zero, layer.term.multiplier
    if layer.reduction == Reduction.MAX:
        largest = np.max([*_taps(layer, source, shape, padding=0)], axis=0)
        return _store((largest - zero) * multiplier, layer.shift, layer.clamp)
    total = np.sum([*_taps(layer, source - zero, shape, padding=0)], axis=0)
    outside = int(layer.reduction == Reduction.MEAN)
    count = np.sum([*_taps(layer, np.ones_like(source), shape, padding=outside)], axis=0)
    return _store(total * (multiplier // np.maximum(count, 1)), layer.shift, layer.clamp)


def _taps(
    layer: ConvLayer | PoolLayer, source: Tensor, shape: MapShape, padding: int
) -> Iterator[Tensor]:
    """For each tap of the window, what it sees from every output pixel."""
    y, x, (height, width, _) = layer.y, layer.x, shape
    margins = ((0, 0), (y.before, y.span(height)), (x.before, x.span(width)), (0, 0))
    padded = np.pad(source, margins, constant_values=padding)
    for top in range(0, y.taps * y.dilation, y.dilation):
        for left in range(0, x.taps * x.dilation, x.dilation):
            yield padded[:, top :: y.stride, left :: x.stride][:, :height, :width]


def _store(values: Tensor, shift: Tensor | int, clamp: Clamp) -> Tensor:
    """Divide by `2**shift`. A tie goes to the even side, as in ONNX."""
    divisor = np.int64(1) << np.asarray(shift, np.int64)
    whole, rest = np.divmod(values, divisor)
    rounds_up = (2 * rest > divisor) | ((2 * rest == divisor) & (whole % 2 == 1))
    stored: Tensor = np.clip(whole + rounds_up + clamp.zero, clamp.low, clamp.high)
    return stored
