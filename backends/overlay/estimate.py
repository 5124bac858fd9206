"""Estimates a network's latency and throughput on an FPGA, from its instruction stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from duolane.backends.overlay.compiler.pipeline import repeated
from duolane.backends.overlay.design import Board, Schedule
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.program import Program
from duolane.backends.overlay.timing import Timing, simulate


@dataclass(frozen=True, slots=True)
class LayerCost:
    layer: str
    unit: Unit
    instructions: int
    cycles: float  # for which its unit is busy. Units run at once, so these do not add up
    array_use: float | None  # the share of the cells' cycles that do the layer's multiply-adds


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


def _timings(program: Program, board: Board, images: int) -> list[Timing]:
    stream = repeated(program.stream[: len(program.steps)], program.frame_bytes, images)
    return simulate(stream, program.design, board.bytes_per_cycle)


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
