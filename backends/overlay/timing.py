"""The cycle model: when each instruction of a stream would start and end on a chip.

It counts the turns of the loops in kernels/, at one turn a cycle, and obeys the wait flags. All
units share the bandwidth of the card's memory. Nothing here was measured on hardware.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from duolane.backends.overlay import isa
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import HEADER_ROWS, Instruction, Unit, pieces

_NOTHING = 1e-6


@dataclass(slots=True)
class Phase:
    """A stage of an instruction. It ends once its cycles have passed and its bytes have moved."""

    cycles: float
    card_bytes: float = 0
    needs_flags: bool = True


@dataclass(frozen=True, slots=True)
class Timing:
    start: float  # when it has its flags and, on an array, its first weights
    end: float
    busy: float  # the cycles in which its unit was not just waiting for flags


def phases(instruction: Instruction, design: Design) -> Iterator[Phase]:
    target = instruction.target
    pixels = target.height * target.width
    if array := instruction.array(design):
        passes = instruction.words_per_window(array.rows)
        loads, beats = HEADER_ROWS + passes * array.rows, pixels * passes + array.drain
        yield Phase(loads, loads * array.columns, needs_flags=False)
        for _ in range(pieces(target.channels, array.columns) - 1):
            yield Phase(max(loads, beats), loads * array.columns)
        yield Phase(beats)
    else:
        words = pixels * instruction.words_per_window(design.lanes)
        is_transfer = instruction.unit in (Unit.DOWNLOAD, Unit.UPLOAD)
        yield Phase(words * (2 if instruction.other.size else 1), target.size * is_transfer)


def simulate(stream: Sequence[Instruction], design: Design, bytes_per_cycle: float) -> list[Timing]:
    needed = isa.prerequisites(stream)
    queues: dict[Unit, deque[tuple[int, Phase]]] = {unit: deque() for unit in Unit}
    for number, instruction in enumerate(stream):
        queues[instruction.unit].extend((number, phase) for phase in phases(instruction, design))
    starts, ends, busy = [inf] * len(stream), [inf] * len(stream), [0.0] * len(stream)

    def may_run(number: int, phase: Phase) -> bool:
        return not phase.needs_flags or all(ends[other] < inf for other in needed[number])

    now = 0.0
    while running := [queue[0] for queue in queues.values() if queue and may_run(*queue[0])]:
        share = bytes_per_cycle / max(1, sum(phase.card_bytes > _NOTHING for _, phase in running))
        step = min(_next_change(phase, share) for _, phase in running)
        for number, phase in running:
            if phase.needs_flags:
                starts[number] = min(starts[number], now)
            phase.cycles -= step
            phase.card_bytes -= step * share
            busy[number] += step
            if max(phase.cycles, phase.card_bytes) <= _NOTHING:
                queue = queues[stream[number].unit]
                queue.popleft()
                if not queue or queue[0][0] != number:
                    ends[number] = now + step
        now += step
    return [Timing(*times) for times in zip(starts, ends, busy, strict=True)]


def _next_change(phase: Phase, share: float) -> float:
    return phase.card_bytes / share if phase.card_bytes > _NOTHING else phase.cycles
