"""Runs a part of a model in NumPy, with exactly the overlay's results and without a board."""

from collections.abc import Collection
from dataclasses import replace

from duolane.backends.graph.ir import Graph
from duolane.backends.overlay.compiler.lowering import lower
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.reference import evaluate
from duolane.backends.overlay.runtime.runner import from_map, to_map
from duolane.models.spec import Tensors


class Simulator:
    def __init__(self, part: Graph, design: Design) -> None:
        self._part, self._lowered = part, lower(part, design)

    @property
    def layers(self) -> list[str]:
        return [name for name in self._lowered.network.shapes if name in self._part.types]

    def run(self, inputs: Tensors) -> Tensors:
        return self.trace(inputs, ())

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        lowered, wanted = self._lowered, [name for name in self.layers if name in names]
        network = replace(lowered.network, outputs=(*lowered.network.outputs, *wanted))
        maps = evaluate(network, {e.feature_map: to_map(e, inputs) for e in lowered.inputs})
        layers = {n: maps[n].transpose(0, 3, 1, 2).reshape(self._part.shape(n)) for n in wanted}
        return layers | {e.tensor: from_map(e, maps[e.feature_map]) for e in lowered.outputs}

    def close(self) -> None:
        pass
