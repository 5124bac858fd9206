"""Runs a plan on each tile of an image in turn, and puts the results together."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from duolane.backends.graph.tiling.stitching import run_tiles
from duolane.backends.opencl.runtime.runner import PlanRunner, check_input
from duolane.models.spec import Tensors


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
        shapes = {port.name: port.shape for port in plan.inputs}
        kept = {port.name for port in (*traced, *plan.outputs)}
        results = run_tiles(partial(run, self.tile), shapes, self.tiling, inputs, kept)
        if self.rest:
            results |= run(self.rest, {**inputs, **results})
        return {name: results[name] for name in (*self.tiling.outputs, *results.keys() & layers)}

    def close(self) -> None:
        self.tile.close()
        if self.rest:
            self.rest.close()
