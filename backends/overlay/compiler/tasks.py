"""Splits layers into tasks. A task is one unit's work on whole feature maps, without addresses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.overlay.design import Array
from duolane.backends.overlay.isa import Clamp, Instruction, Reduction, Term, Unit
from duolane.backends.overlay.layers import (
    ConcatLayer,
    ConvLayer,
    Layer,
    LayerList,
    MapShape,
    PoolLayer,
    SumLayer,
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
    filters: ConvLayer | None = None  # as one group
    products_per_pixel: int = 0


@dataclass(frozen=True, slots=True)
class TaskList:
    tasks: tuple[Task, ...]
    inputs: Mapping[str, Slice]
    outputs: Mapping[str, Slice]
    shapes: Mapping[str, MapShape]
    labels: Mapping[str, str]

    def label(self, feature_map: str) -> str:
        return self.labels.get(feature_map, feature_map)

    def shape(self, piece: Slice) -> MapShape:
        return (*self.shapes[piece.root][:2], len(piece.channels))


def plan_work(network: LayerList, array: Array, on_stem: ConvLayer | None) -> TaskList:
    placement = _placement(network)
    tasks = [
        task
        for layer in _light_layers_early(network)
        for task in _tasks(layer, placement, array, layer is on_stem)
    ]
    inputs = {name: placement[name] for name in network.inputs}
    outputs = {name: placement[name] for name in network.outputs}
    return TaskList(tuple(tasks), inputs, outputs, network.shapes, network.labels)


def bundle_size(layer: ConvLayer, groups: int, array: Array) -> int:
    """How many groups run side by side, with zeros for the weights between them."""
    outputs, inputs = layer.weights.shape[:2]
    return int(max(1, min(groups, array.columns // (outputs // groups), array.rows // inputs)))


def _placement(network: LayerList) -> dict[str, Slice]:
    """Where each feature map is stored: in the first Concat that claims it, or else by itself."""
    placement = {name: Slice(name, range(shape[2])) for name, shape in network.shapes.items()}
    for layer in reversed(network.layers):
        if isinstance(layer, ConcatLayer):
            for name, place in _places(layer, placement):
                if placement[name].root == name and name not in network.inputs:
                    placement[name] = place
    return placement


def _places(layer: ConcatLayer, placement: Mapping[str, Slice]) -> Iterator[tuple[str, Slice]]:
    start = 0
    for name in layer.sources:
        count = len(placement[name].channels)
        yield name, placement[layer.target].part(start, count)
        start += count


def _light_layers_early(network: LayerList) -> Iterator[Layer]:
    """The layers, with pools and sums as early as possible.

    A pool that came last would be given memory that the convolutions beside it still use.
    """
    ready, left = set(network.inputs), list(network.layers)
    while left:
        light = (layer for layer in left if not isinstance(layer, ConvLayer))
        layer = next((layer for layer in light if ready.issuperset(layer.sources)), left[0])
        left.remove(layer)
        ready.add(layer.target)
        yield layer


def _tasks(
    layer: Layer, placement: Mapping[str, Slice], array: Array, on_stem: bool
) -> Sequence[Task]:
    sources, target = tuple(placement[name] for name in layer.sources), placement[layer.target]
    match layer:
        case ConvLayer():
            unit = Unit.STEM if on_stem else Unit.CONVOLVE
            return list(_convolutions(layer, sources[0], target, array, unit))
        case PoolLayer():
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
        case SumLayer():
            instruction = _sum(layer.terms, layer.shift, layer.clamp)
            return [Task(layer.target, sources, target, instruction)]
        case ConcatLayer():
            copy = _sum([Term(0, 2)], 1, Clamp())
            misplaced = [
                (placement[n], place)
                for n, place in _places(layer, placement)
                if placement[n] != place
            ]
            return [Task(layer.target, (source,), place, copy) for source, place in misplaced]


def _sum(terms: Sequence[Term], shift: int, clamp: Clamp) -> Instruction:
    first, second, *_ = *terms, Term()
    return Instruction(
        Unit.ELEMENTWISE, source_term=first, other_term=second, shift=shift, clamp=clamp
    )


def _convolutions(
    layer: ConvLayer, source: Slice, target: Slice, array: Array, unit: Unit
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
