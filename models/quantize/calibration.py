"""Collects the activations' statistics over the samples, in memory of a fixed size."""

from collections.abc import Collection
from math import isfinite

import numpy as np
import onnx

from duolane.models.errors import BadInput
from duolane.models.quantize.network import Network, with_nodes
from duolane.models.quantize.ranges import METHODS, Histogram, Range
from duolane.models.spec import Tensor, Tensors


def exposing(model: onnx.ModelProto, tensors: Collection[str]) -> onnx.ModelProto:
    """A copy of the model that also outputs these tensors."""
    exposed = with_nodes(model, model.graph.node)
    for name in sorted(set(tensors) - {value.name for value in model.graph.output}):
        exposed.graph.output.append(onnx.ValueInfoProto(name=name))
    return exposed


class Calibration:
    def __init__(self, network: Network) -> None:
        placement = network.place(network.layers)
        self.histograms = {name: Histogram() for name in placement.tensors}
        self._clamps = {step.output: step.bounds for step in placement.steps if step.clamp}
        self.values_seen = 0
        self._layers = network.layers.values()
        self._sums: dict[str, Tensor] = {}
        self._counts = dict.fromkeys(network.layers, 0)

    def add(self, tensors: Tensors) -> None:
        """Add one run's outputs, which must include every tensor that has a histogram."""
        for name, histogram in self.histograms.items():
            if not np.isfinite(tensors[name]).all():
                raise BadInput(f"It makes {name!r:.100} NaN or infinite, which no range can hold.")
            histogram.add(tensors[name])
            self.values_seen += tensors[name].size
        for layer in self._layers:
            values = tensors[layer.inputs[0]]
            channels = 1 if layer.node.op_type == "Conv" else values.ndim - 1
            sums = values.sum(tuple(axis for axis in range(values.ndim) if axis != channels))
            self._sums[layer.name] = self._sums.get(layer.name, 0) + sums
            self._counts[layer.name] += values.size // len(sums)

    def input_means(self, layer: str) -> Tensor:
        return self._sums[layer] / max(1, self._counts[layer])

    def ranges(self, method: str) -> dict[str, Range]:
        ranges = {name: METHODS[method](each) for name, each in self.histograms.items()}
        for name, (low, high) in self._clamps.items():
            if ranges.get(name) == (0, 0):  # the samples tell nothing, yet it must still clamp
                ranges[name] = (low if isfinite(low) else -1, high if isfinite(high) else 1)
        return ranges
