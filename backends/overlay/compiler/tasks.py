"""Layers to tasks: what one unit does to whole feature maps, before anything has an address."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.overlay.design import Array
from duolane.backends.overlay.isa import Clamp, Instruction, Reduction, Term, Unit
from duolane.backends.overlay.layers import (
    Concat,
    Convolution,
    Layer,
    MapShape,
    Network,
    Pool,
    Sum,
)


@dataclass(frozen=True, slots=True)
class Slice:
    """Some channels of a feature map that has memory of its own."""

    root: str
    channels: range

    def part(self, start: int, count: int) -> "Slice":
        return Slice(self.root, self.channels[start : start + count])


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    layer: str
    sources: tuple[Slice, ...]
    target: Slice
    instruction: Instruction  # without its views
    filters: Convolution | None = None  # as one group
    products_per_pixel: int = 0


@dataclass(frozen=True, slots=True)
class Work:
    tasks: tuple[Task, ...]
    inputs: Mapping[str, Slice]
    outputs: Mapping[str, Slice]
    shapes: Mapping[str, MapShape]
    labels: Mapping[str, str]

    def label(self, feature_map: str) -> str:
        return self.labels.get(feature_map, feature_map)

    def shape(self, piece: Slice) -> MapShape:
        return (*self.shapes[piece.root][:2], len(piece.channels))


def plan_work(network: Network, array: Array, on_stem: Convolution | None) -> Work:
    homes = _homes(network)
    tasks = [
        task
        for layer in _light_layers_early(network)
        for task in _tasks(layer, homes, array, layer is on_stem)
    ]
    inputs = {name: homes[name] for name in network.inputs}
    outputs = {name: homes[name] for name in network.outputs}
    return Work(tuple(tasks), inputs, outputs, network.shapes, network.labels)


def bundle_size(layer: Convolution, groups: int, array: Array) -> int:
    """How many groups run side by side, with zeros for the weights between them."""
    outputs, inputs = layer.weights.shape[:2]
    return int(max(1, min(groups, array.columns // (outputs // groups), array.rows // inputs)))


def _homes(network: Network) -> dict[str, Slice]:
    """A layer that feeds a Concat writes straight into it. Only one Concat can be served so."""
    homes = {name: Slice(name, range(shape[2])) for name, shape in network.shapes.items()}
    for layer in reversed(network.layers):
        if isinstance(layer, Concat):
            for name, place in _places(layer, homes):
                if homes[name].root == name and name not in network.inputs:
                    homes[name] = place
    return homes


def _places(layer: Concat, homes: Mapping[str, Slice]) -> Iterator[tuple[str, Slice]]:
    start = 0
    for name in layer.sources:
        count = len(homes[name].channels)
        yield name, homes[layer.target].part(start, count)
        start += count


def _light_layers_early(network: Network) -> Iterator[Layer]:
    """A pool that comes last would be given memory that the convolutions beside it still use."""
    ready, left = set(network.inputs), list(network.layers)
    while left:
        light = (layer for layer in left if not isinstance(layer, Convolution))
        layer = next((layer for layer in light if ready.issuperset(layer.sources)), left[0])
        left.remove(layer)
        ready.add(layer.target)
        yield layer


def _tasks(layer: Layer, homes: Mapping[str, Slice], array: Array, on_stem: bool) -> Sequence[Task]:
    sources, target = tuple(homes[name] for name in layer.sources), homes[layer.target]
    match layer:
        case Convolution():
            unit = Unit.STEM if on_stem else Unit.CONVOLVE
            return list(_convolutions(layer, sources[0], target, array, unit))
        case Pool():
            instruction = Instruction(
                Unit.POOL,
                y=layer.y,
                x=layer.x,
                padding=0 if layer.reduction == Reduction.MAX else layer.term.zero,
                reduction=layer.reduction,
                source_term=layer.term,
                shift=layer.shift,
                clamp=layer.clamp,
            )
            return [Task(layer.target, sources, target, instruction)]
        case Sum():
            instruction = _sum(layer.terms, layer.shift, layer.clamp)
            return [Task(layer.target, sources, target, instruction)]
        case Concat():
            copy = _sum([Term(0, 2)], 1, Clamp())
            strays = [(homes[n], place) for n, place in _places(layer, homes) if homes[n] != place]
            return [Task(layer.target, (source,), place, copy) for source, place in strays]


def _sum(terms: Sequence[Term], shift: int, clamp: Clamp) -> Instruction:
    first, second, *_ = *terms, Term()
    return Instruction(
        Unit.ELEMENTWISE, source_term=first, other_term=second, shift=shift, clamp=clamp
    )


def _convolutions(
    layer: Convolution, source: Slice, target: Slice, array: Array, unit: Unit
) -> Iterator[Task]:
    instruction = Instruction(unit, y=layer.y, x=layer.x, padding=layer.zero, clamp=layer.clamp)
    inputs, window = layer.weights.shape[1], layer.weights.shape[2:]
    groups = len(source.channels) // inputs
    outputs, bundle = len(target.channels) // groups, bundle_size(layer, groups, array)
    for first in range(0, groups, bundle):
        count = min(bundle, groups - first)
        own = slice(first * outputs, (first + count) * outputs)
        weights = np.zeros((count, outputs, count, inputs, *window), np.int8)
        weights[range(count), :, range(count)] = layer.weights[own].reshape(
            count, outputs, inputs, *window
        )
        filters = replace(
            layer,
            weights=weights.reshape(count * outputs, count * inputs, *window),
            biases=layer.biases[own],
            multipliers=layer.multipliers[own],
            shifts=layer.shifts[own],
        )
        sources = (source.part(first * inputs, count * inputs),)
        place = target.part(own.start, count * outputs)
        yield Task(layer.target, sources, place, instruction, filters, layer.weights[own].size)
