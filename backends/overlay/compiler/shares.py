"""Shares a convolution's input channels among the engines of a ring.

Every engine holds every feature map, and runs the same instructions on the same tiles. Only in a
split convolution do they differ: each reads its own channels, and the ring adds up their sums.
"""

from dataclasses import dataclass, replace
from math import prod

from duolane.backends.overlay.compiler.weights import folded_biases
from duolane.backends.overlay.design import Array
from duolane.backends.overlay.isa import pieces
from duolane.backends.overlay.layers import ConvLayer


@dataclass(frozen=True, slots=True)
class Share:
    """One engine's part of the work."""

    engine: int = 0
    engines: int = 1
    unsplit: frozenset[str] = frozenset()  # the labels of layers to leave whole

    def channels(self, count: int) -> range:
        """The first engines take one more, where the count does not divide evenly."""
        each, extra = divmod(count, self.engines)
        start = self.engine * each + min(self.engine, extra)
        return range(start, start + each + (self.engine < extra))

    def splits(self, label: str, layer: ConvLayer, array: Array, passes: int) -> bool:
        """Whether the largest share takes fewer than the whole layer's `passes` through the array.

        All engines must agree on this, or some would wait for sums that never come.
        """
        inputs, *window = layer.weights.shape[1:]
        largest = pieces(inputs, self.engines)
        saves_passes = prod(window) * pieces(largest, array.rows) < passes
        return saves_passes and inputs >= self.engines and label not in self.unsplit

    def filters(self, layer: ConvLayer) -> ConvLayer:
        """This engine's weights, with the whole layer's biases: only a finished sum gets those."""
        own = self.channels(layer.weights.shape[1])
        weights = layer.weights[:, own.start : own.stop]
        return replace(layer, weights=weights, biases=folded_biases(layer), zero=0)
