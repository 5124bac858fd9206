"""Adds the fewest wait flags that order the instructions which touch the same bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from duolane.backends.overlay.isa import Instruction, MapView, Unit


class _Access(NamedTuple):
    on_chip: bool
    writes: bool
    start: int
    end: int
    view: MapView


def with_flags(stream: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Set the flags so that any order they allow gives the result of running `stream` in order."""
    accesses = [_accesses(instruction) for instruction in stream]
    waits, signals = [0] * len(stream), [0] * len(stream)
    issued: list[list[int]] = [[] for _ in Unit]
    # For each instruction, the latest of each unit that is known to have ended when it has.
    ended: list[list[int]] = []
    for number, instruction in enumerate(stream):
        unit = instruction.unit
        known = list(ended[issued[unit][-1]]) if issued[unit] else [-1] * len(Unit)
        conflicts = [_latest_conflict(number, issued[u], known[u], accesses) for u in Unit]
        for conflict in sorted(conflicts, reverse=True):
            if conflict >= 0 and conflict > known[stream[conflict].unit]:
                waits[number] |= 1 << stream[conflict].unit
                signals[conflict] |= 1 << unit
                known = list(map(max, known, ended[conflict]))
        known[unit] = number
        ended.append(known)
        issued[unit].append(number)
    return tuple(
        structs.replace(instruction, waits=wait, signals=signal)
        for instruction, wait, signal in zip(stream, waits, signals, strict=True)
    )


def _latest_conflict(
    number: int, candidates: Sequence[int], known: int, accesses: Sequence[Sequence[_Access]]
) -> int:
    for earlier in reversed(candidates):
        if earlier <= known:
            break
        if any(_conflict(a, b) for a in accesses[number] for b in accesses[earlier]):
            return earlier
    return -1


def _accesses(instruction: Instruction) -> list[_Access]:
    uses = (
        (instruction.unit != Unit.DOWNLOAD, False, instruction.source),
        (True, False, instruction.other),
        (instruction.unit != Unit.UPLOAD, True, instruction.target),
    )
    return [_Access(chip, writes, v.address, v.end, v) for chip, writes, v in uses if v.size]


def _conflict(a: _Access, b: _Access) -> bool:
    return (
        a.start < b.end
        and b.start < a.end
        and a.on_chip == b.on_chip
        and (a.writes or b.writes)
        and not _interleaved(a.view, b.view)
    )


def _interleaved(a: MapView, b: MapView) -> bool:
    """Whether they are different channels of the same pixels, as the parts of a Concat are."""
    if a.pixel != b.pixel or a.line % a.pixel or b.line % b.pixel:
        return False
    distance = (b.address - a.address) % a.pixel
    return a.channels <= distance <= a.pixel - b.channels
