"""Compares a ring of engines with one engine and with the NumPy reference, byte for byte."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from duolane.backends.overlay.compiler.pipeline import compile_network, compile_ring
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Clamp, Sweep
from duolane.backends.overlay.layers import ConvLayer, LayerList
from duolane.backends.overlay.program import Program
from duolane.backends.overlay.reference import evaluate
from duolane.backends.overlay.runtime.engine import OverlayEngine
from duolane.backends.overlay.runtime.ring import OverlayRing
from duolane.backends.overlay.runtime.runner import LoadedProgram
from duolane.models.spec import Tensors


@dataclass(frozen=True, slots=True)
class Comparison:
    """The differences are counted over all the ring's engines, each of which has every result."""

    compared_bytes: int
    unlike_reference: int
    unlike_one_engine: int | None


class RingCheck:
    """A network, compiled for a ring. Every convolution is an output, so no pool hides an error."""

    def __init__(self, network: LayerList, design: Design, engines: int) -> None:
        convolved = (layer.target for layer in network.layers if isinstance(layer, ConvLayer))
        outputs = tuple(dict.fromkeys((*network.outputs, *convolved)))
        self._network, self._design = replace(network, outputs=outputs), design
        self.programs = compile_ring(self._network, design, "latency", 1, engines)

    def shares(self) -> dict[str, list[int]]:
        """For each layer that is split, how many input channels each engine takes."""
        first = self.programs[0]
        return {
            step.layer: [program.stream[number].source.channels for program in self.programs]
            for number, step in enumerate(first.steps)
            if first.stream[number].is_split
        }

    def run(self, ring: OverlayRing, alone: OverlayEngine | None) -> Comparison:
        network, random = self._network, np.random.default_rng(0)
        inputs = {
            name: random.integers(0, 256, (1, *network.shapes[name]), np.uint8)
            for name in network.inputs
        }
        results = ring.run(self.programs, inputs)

        def unlike(expected: Tensors) -> int:
            return sum(int((got[n] != expected[n]).sum()) for got in results for n in expected)

        program = compile_network(network, self._design, "latency", 1)
        return Comparison(
            sum(values.size for got in results for values in got.values()),
            unlike(evaluate(network, inputs)),
            unlike(_run_alone(alone, program, inputs)) if alone else None,
        )


def sample_layer(design: Design, engines: int) -> LayerList:
    """A random 3x3 convolution, whose input channels do not divide evenly."""
    random, window = np.random.default_rng(0), Sweep(3, before=1)
    inputs, outputs = engines * design.rows - 1, design.columns + 1
    weights = random.integers(-128, 128, (outputs, inputs, 3, 3), np.int8)
    biases = random.integers(-5000, 5000, outputs)
    # Sums grow as the root of their length. This keeps most results off the ends of a byte.
    multipliers = np.full(outputs, int(2**24 / weights[0].size ** 0.5))
    numbers = (weights, biases, multipliers, np.full(outputs, 31), Clamp(zero=128))
    layer = ConvLayer(("input",), "sample", window, window, 120, *numbers)
    shapes = {"input": (5, 7, inputs), "sample": (5, 7, outputs)}
    return LayerList(("input",), ("sample",), (layer,), shapes)


def _run_alone(engine: OverlayEngine, program: Program, inputs: Tensors) -> Tensors:
    with closing(LoadedProgram(engine, program)) as loaded:
        for _ in loaded.fill(program.weights):
            pass
        return loaded.run(inputs)
