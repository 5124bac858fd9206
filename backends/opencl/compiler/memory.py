"""Addresses for buffers. Those that are never alive together share their bytes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from duolane.backends.opencl.compiler.lowering import Call
from duolane.backends.opencl.compiler.view import Buffer

ALIGNMENT = 128
# Lets a kernel load whole vectors at the end of the last buffer, and ignore the spare lanes.
SLACK = 1024


@dataclass(frozen=True, slots=True)
class Layout:
    offsets: Mapping[Buffer, int]
    size_bytes: int

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return -a.size_bytes < self.offsets[a] - self.offsets[b] < b.size_bytes


def lifetimes(
    calls: Sequence[Call], inputs: Iterable[Buffer], outputs: Iterable[Buffer]
) -> dict[Buffer, range]:
    """The calls during which each buffer of the arena must keep its contents."""
    uses = [
        [*inputs],
        *([view.buffer for view in (*call.reads, *call.writes)] for call in calls),
        [*outputs],
    ]
    alive: dict[Buffer, range] = {}
    for time, buffers in enumerate(uses, start=-1):
        for buffer in buffers:
            if not buffer.constant:
                alive[buffer] = range(alive[buffer].start if buffer in alive else time, time + 1)
    return alive


def share_arena(alive: Mapping[Buffer, range]) -> Layout:
    """Largest first, each in the lowest gap between the buffers that it must live beside."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(alive, key=lambda buffer: -buffer.size_bytes):
        life = alive[buffer]
        taken = sorted(
            (start, start + _padded(other))
            for other, start in offsets.items()
            if alive[other].start < life.stop and life.start < alive[other].stop
        )
        offset = 0
        for start, end in taken:
            if offset + buffer.size_bytes <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
    end = max((start + _padded(buffer) for buffer, start in offsets.items()), default=0)
    return Layout(offsets, end + SLACK)


def prerequisites(calls: Sequence[Call], arena: Layout) -> list[int]:
    """For each call, how many of the first calls must have finished before it may start."""
    written: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    counts = []
    for number, call in enumerate(calls, start=1):
        writes = [view.buffer for view in call.writes]
        producers = [written.get(view.buffer, 0) for view in call.reads]
        # Calls that write one buffer write different parts of it, so they need not take turns.
        tenants = [
            last
            for other, last in used.items()
            if any(other is not buffer and arena.overlap(other, buffer) for buffer in writes)
        ]
        counts.append(max((0, *producers, *tenants)))
        written |= dict.fromkeys(writes, number)
        used |= {v.buffer: number for v in (*call.reads, *call.writes) if not v.buffer.constant}
    return counts


def end_to_end(buffers: Iterable[Buffer]) -> Layout:
    offsets, end = {}, 0
    for buffer in dict.fromkeys(buffers):
        offsets[buffer] = end
        end += _padded(buffer)
    return Layout(offsets, end + SLACK)


def _padded(buffer: Buffer) -> int:
    return buffer.size_bytes + -buffer.size_bytes % ALIGNMENT
