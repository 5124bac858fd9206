"""Random integer networks, with every kind of layer and awkward geometry."""

import numpy as np
from hypothesis import strategies as st

from duolane.backends.overlay.isa import Clamp, Reduction, Sweep, Term
from duolane.backends.overlay.layers import ConcatLayer, ConvLayer, LayerList, PoolLayer, SumLayer

KINDS = ("convolution", "grouped", "pool", "sum", "concat")
POOLS = (Reduction.MAX, Reduction.MEAN, Reduction.MEAN_INSIDE)
POINT, SAME = Sweep(), Sweep(3, before=1)


class LayerStack:
    """Adds layers whose scales keep most results away from the ends of a byte."""

    def __init__(self, seed, shape):
        self.random = np.random.default_rng(seed)
        self.shapes, self.layers = {"x": shape}, []

    def network(self, *extra_outputs):
        read = {name for layer in self.layers for name in layer.sources}
        leaves = [layer.target for layer in self.layers if layer.target not in read]
        outputs = tuple(dict.fromkeys((*leaves, *extra_outputs)))
        return LayerList(("x",), outputs, tuple(self.layers), self.shapes)

    def convolution(self, source, outputs, y=POINT, x=POINT, groups=1, after=None):
        inputs = self.shapes[source][2] // groups
        weights = self.random.integers(-128, 128, (outputs, inputs, y.taps, x.taps), np.int8)
        shifts = self.random.integers(30, 37, outputs)
        gain = self.random.uniform(0.2, 1, outputs) / (128 * weights[0].size ** 0.5)
        multipliers = (gain * 2.0**shifts).astype(np.int64)
        biases = self.random.integers(-5000, 5000, outputs)
        numbers = (self._zero(), weights, biases, multipliers, shifts, self._clamp())
        target = self._define(*self._swept(source, y, x, after), outputs)
        return self._add(ConvLayer((source,), target, y, x, *numbers))

    def pool(self, source, reduction, y, x, after=None):
        target = self._define(*self._swept(source, y, x, after), self.shapes[source][2])
        return self._add(
            PoolLayer((source,), target, y, x, reduction, self._term(), 30, self._clamp())
        )

    def sum(self, *sources):
        terms = tuple(self._term() for _ in sources)
        target = self._define(*self.shapes[sources[0]])
        return self._add(SumLayer(sources, target, terms, 30, self._clamp()))

    def concat(self, *sources):
        channels = sum(self.shapes[name][2] for name in sources)
        return self._add(ConcatLayer(sources, self._define(*self.shapes[sources[0]][:2], channels)))

    def _swept(self, source, y, x, after):
        ends = after or (y.before, x.before)
        return [
            max(0, size + sweep.before + end - sweep.span(1)) // sweep.stride + 1
            for size, sweep, end in zip(self.shapes[source], (y, x), ends, strict=False)
        ]

    def _define(self, *shape):
        self.shapes[name := f"t{len(self.shapes)}"] = shape
        return name

    def _add(self, layer):
        self.layers.append(layer)
        return layer.target

    def _zero(self):
        return int(self.random.integers(96, 160))

    def _term(self):
        """Half of them are a power of two, which makes ties."""
        return Term(
            self._zero(), int(self.random.choice([1 << 29, self.random.integers(1 << 28, 1 << 30)]))
        )

    def _clamp(self):
        return Clamp(self._zero(), *[(0, 255), (0, 255), (90, 200)][self.random.integers(3)])


def images_for(network, count, seed=0):
    shape = (count, *network.shapes["x"])
    return {"x": np.random.default_rng(seed).integers(0, 256, shape, np.uint8)}


@st.composite
def networks(draw, most_layers=6, sides=(1, 12), kinds=KINDS):
    """Hypothesis draws only a seed: left to choose each size, it keeps nearly all of them at 1."""
    seed = draw(st.integers(0, 2**32))
    return random_network(seed, draw(st.integers(1, most_layers)), sides, kinds)


def random_network(seed, layers, sides=(1, 12), kinds=KINDS):
    random = np.random.default_rng([seed, layers])

    def number(low, high):
        return int(random.integers(low, high + 1))

    def pick(options):
        return options[number(0, len(options) - 1)]

    def window():
        if number(0, 2) == 0:  # keeps the size, so that sums and Concats find partners
            return {axis: Sweep(2 * (half := number(0, 1)) + 1, before=half) for axis in "yx"}
        sweeps = {a: Sweep(number(1, 4), number(1, 3), pick([1, 1, 2]), number(0, 3)) for a in "yx"}
        return sweeps | {"after": (number(0, 3), number(0, 3))}

    stack = LayerStack(seed, (number(*sides), number(*sides), pick([1, 3, 3, number(2, 20)])))
    for _ in range(layers):
        source = pick([*stack.shapes][-3:])
        shape, kind = stack.shapes[source], pick(kinds)
        if kind == "convolution":
            stack.convolution(source, number(1, 20), **window())
        elif kind == "grouped":
            groups = pick([g for g in range(1, shape[2] + 1) if shape[2] % g == 0][-2:])
            stack.convolution(source, groups * number(1, 2), groups=groups, **window())
        elif kind == "pool":
            stack.pool(source, pick(POOLS), **window())
        elif kind == "sum":
            alike = [name for name, other in stack.shapes.items() if other == shape]
            stack.sum(source, *[pick(alike)][: number(0, 3)])
        else:
            alike = [name for name, other in stack.shapes.items() if other[:2] == shape[:2]]
            stack.concat(source, *(pick(alike) for _ in range(number(1, 2))))
    return stack.network(pick(stack.layers).target)
