"""The cycle model: when each instruction of a stream would start and end on a chip.

It counts the turns of the loops in kernels/, at one turn a cycle, and obeys the wait flags. All
units share the bandwidth of the card's memory. Nothing here was measured on hardware.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from duolane.backends.overlay import isa
from duolane.backends.overlay.design import RING_WORDS, Board, Design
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


@dataclass(frozen=True, slots=True)
class RingModel:
    """The cost of kernels/all_reduce.cl, if all engines keep pace with the busiest."""

    design: Design
    engines: int
    board: Board

    def link_bytes(self, instruction: Instruction) -> float:
        """What an average link carries: for each value, a 32-bit sum and then a byte."""
        values = self._words(instruction) * self.design.columns
        return 5 * values * (self.engines - 1) / self.engines

    def delay(self, instruction: Instruction) -> float:
        """Cycles from the array's last sum to the last result. Earlier batches overlap its work."""
        words = self._words(instruction)
        array_cycles = sum(p.cycles for p in phases(instruction, self.design) if p.needs_flags)
        done = 0.0
        for start in range(0, words, RING_WORDS):
            batch = min(RING_WORDS, words - start)
            computed = array_cycles * (start + batch) / words
            done = max(computed, done + batch) + self._exchange(batch) + batch
        return done - array_cycles

    def _exchange(self, batch: int) -> float:
        board, segment = self.board, pieces(batch, self.engines)
        latency = board.link_latency_us * board.clock_mhz
        per_word = (size * self.design.columns / board.link_bytes_per_cycle for size in (4, 1))
        both_halves = sum(latency + segment * max(1, cycles) for cycles in per_word)
        return (self.engines - 1) * both_halves + segment  # and a cycle to round each own word

    def _words(self, instruction: Instruction) -> int:
        target = instruction.target
        return target.height * target.width * pieces(target.channels, self.design.columns)


def simulate(
    stream: Sequence[Instruction],
    design: Design,
    bytes_per_cycle: float,
    ring: RingModel | None = None,
) -> list[Timing]:
    needed = isa.prerequisites(stream)
    queues: dict[Unit, deque[tuple[int, Phase]]] = {unit: deque() for unit in Unit}
    for number, instruction in enumerate(stream):
        queues[instruction.unit].extend((number, phase) for phase in phases(instruction, design))
        if ring and instruction.is_split:
            queues[instruction.unit].append((number, Phase(ring.delay(instruction))))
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
