"""Estimates a network's latency and throughput on an FPGA, from its instruction stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from duolane.backends.graph.ir import Graph
from duolane.backends.overlay.compiler.pipeline import compile_part, repeated
from duolane.backends.overlay.compiler.shares import Share
from duolane.backends.overlay.design import Board, Design, Schedule
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.program import Program
from duolane.backends.overlay.timing import RingModel, Timing, simulate


@dataclass(frozen=True, slots=True)
class LayerCost:
    layer: str
    unit: Unit
    instructions: int
    cycles: float  # for which its unit is busy. Units run at once, so these do not add up
    array_use: float | None  # the share of the cells' cycles that do the layer's multiply-adds


@dataclass(frozen=True, slots=True)
class RingCost:
    """What one image costs each engine of a ring."""

    engines: int
    split_layers: int
    link_bytes: float
    cycles: float  # for which the array waits for the ring


@dataclass(frozen=True, slots=True)
class Estimate:
    board: Board
    layers: tuple[LayerCost, ...]
    latency_cycles: float  # of one image, on an idle engine
    period_cycles: float  # from one image to the next, in a steady stream
    array_use: float  # of the main array, in that stream

    @property
    def latency_ms(self) -> float:
        return self.latency_cycles / self.board.clock_mhz / 1000

    @property
    def images_per_s(self) -> float:
        return 1e6 * self.board.clock_mhz / self.period_cycles


def estimate(programs: Sequence[Program], schedule: Schedule, board: Board) -> Estimate:
    """Estimate a model whose parts are `programs`. Time on the host is not counted."""
    layers: list[LayerCost] = []
    latency = period = full_cycles = 0.0
    for program in programs:
        timings = _timings(program, board, images=1)
        layers += _layer_costs(program, timings)
        latency += (cycles := max(timing.end for timing in timings))
        # For the lowest latency, an image has the engine to itself.
        period += cycles if schedule == "latency" else _steady_period(program, board)
        steps = zip(program.steps, program.stream, strict=False)
        products = sum(step.products for step, each in steps if each.unit == Unit.CONVOLVE)
        full_cycles += products / (program.design.rows * program.design.columns)
    return Estimate(board, tuple(layers), latency, period, full_cycles / period)


def ring_program(
    part: Graph, design: Design, schedule: Schedule, engines: int, board: Board
) -> Program:
    """The program of a ring's first engine, which has the largest shares.

    A layer is left whole if this board's links would cost it more than the split saves.
    """

    def array_cycles(share: Share) -> dict[str, float]:
        program = compile_part(part, design, schedule, share).program
        costs = _layer_costs(program, _timings(program, board, images=1))
        return {cost.layer: cost.cycles for cost in costs if cost.unit == Unit.CONVOLVE}

    whole, split = array_cycles(Share()), array_cycles(Share(0, engines))
    slower = frozenset(layer for layer in whole if split[layer] >= whole[layer])
    return compile_part(part, design, schedule, Share(0, engines, slower)).program


def ring_cost(programs: Sequence[Program], board: Board) -> RingCost:
    """The ring's part in the `estimate` of the same programs, which are its first engine's."""
    ring = RingModel(programs[0].design, programs[0].engines, board)
    split = [
        (step.layer, instruction)
        for program in programs
        for step, instruction in zip(program.steps, program.stream, strict=False)
        if instruction.is_split
    ]
    return RingCost(
        ring.engines,
        len({layer for layer, _ in split}),
        sum(ring.link_bytes(instruction) for _, instruction in split),
        sum(ring.delay(instruction) for _, instruction in split),
    )


def _timings(program: Program, board: Board, images: int) -> list[Timing]:
    stream = repeated(program.stream[: len(program.steps)], program.frame_bytes, images)
    ring = RingModel(program.design, program.engines, board)
    return simulate(stream, program.design, board.bytes_per_cycle, ring)


def _steady_period(program: Program, board: Board) -> float:
    """The cycles for each image in a steady stream: from the second's end to the third's."""
    ends, each = [timing.end for timing in _timings(program, board, images=4)], len(program.steps)
    return max(ends[: 3 * each]) - max(ends[: 2 * each])


def _layer_costs(program: Program, timings: Sequence[Timing]) -> list[LayerCost]:
    groups: dict[tuple[str, Unit], list[int]] = {}
    for number, step in enumerate(program.steps):
        groups.setdefault((step.layer, program.stream[number].unit), []).append(number)
    costs = []
    for (layer, unit), numbers in groups.items():
        cycles, use = sum(timings[number].busy for number in numbers), None
        if array := program.stream[numbers[0]].array(program.design):
            products = sum(program.steps[number].products for number in numbers)
            use = products / (cycles * array.rows * array.columns)
        costs.append(LayerCost(layer, unit, len(numbers), cycles, use))
    return costs
