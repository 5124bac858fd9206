"""Runs a plan on each tile of an image in turn, and puts the results together."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from duolane.backends.graph.tiling.layout import TiledTensor
from duolane.backends.opencl.plan import Port
from duolane.backends.opencl.runtime.runner import PlanRunner, check_input
from duolane.models.spec import Tensor, Tensors


class TiledRunner:
    def __init__(self, tile: PlanRunner, rest: PlanRunner | None) -> None:
        assert tile.plan.tiling
        self.tile = tile
        self.rest = rest
        self.tiling = tile.plan.tiling

    def run(self, inputs: Tensors) -> Tensors:
        return self.run_with(PlanRunner.run, inputs)

    @property
    def layers(self) -> list[str]:
        return [*self.tile.layers, *(self.rest.layers if self.rest else ())]

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        return self.run_with(lambda runner, given: runner.trace(given, names), inputs, names)

    def run_with(
        self,
        run: Callable[[PlanRunner, Tensors], Tensors],
        inputs: Tensors,
        layers: Collection[str] = (),
    ) -> Tensors:
        """Run all tiles, calling `run` for each, so that a profiler or a tracer can be passed in.

        Any of `layers` that `run` returns are stitched together as the outputs are.
        """
        plan, tensors = self.tile.plan, self.tiling.tensors
        for port in plan.inputs:
            check_input(replace(port, shape=tensors[port.name].shape), inputs)
        traced = (layer.port for layer in plan.layers if layer.port.name in layers)
        ports = {port.name: port for port in (*traced, *plan.outputs)}.values()
        results = {p.name: np.empty(tensors[p.name].shape, p.dtype) for p in ports}
        for position in product(*map(range, self.tiling.counts)):
            tile = {
                p.name: _part(inputs[p.name], p, tensors[p.name], position) for p in plan.inputs
            }
            self._keep(ports, run(self.tile, tile), results, position)
        if self.rest:
            results |= run(self.rest, {**inputs, **results})
        return {name: results[name] for name in (*self.tiling.outputs, *results.keys() & layers)}

    def close(self) -> None:
        self.tile.close()
        if self.rest:
            self.rest.close()

    def _keep(
        self, ports: Collection[Port], outputs: Tensors, results: Tensors, position: Sequence[int]
    ) -> None:
        """Copy a tile's results in, without leading halos. Later tiles overwrite trailing ones."""
        for port in ports:
            whole, valid = self.tiling.tensors[port.name], [slice(None)] * len(port.shape)
            for cut, number in zip(whole.cuts, position, strict=True):
                if cut and number:
                    valid[cut.axis] = slice(cut.halo, None)
            place = _part(results[port.name], port, whole, position)
            place[tuple(valid)] = outputs[port.name][tuple(valid)]


def _part(tensor: Tensor, port: Port, whole: TiledTensor, position: Sequence[int]) -> Tensor:
    """A view of what the tile at `position` covers."""
    spans = [slice(None)] * len(port.shape)
    for cut, number in zip(whole.cuts, position, strict=True):
        if cut:
            spans[cut.axis] = slice(cut.starts[number], cut.starts[number] + port.shape[cut.axis])
    return tensor[tuple(spans)] if spans else tensor  # indexing a scalar would copy it
