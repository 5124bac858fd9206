"""Memory planning: an offset for each buffer. Buffers that are never live together share bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

ALIGNMENT = 128
# Lets a kernel load whole vectors at the end of the last buffer, and ignore the spare lanes.
SLACK = 1024


@dataclass(frozen=True, slots=True)
class Rows:
    """A buffer has room for `capacity` rows, and the run-time count `kind` of them are in use."""

    kind: int
    capacity: int


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    size_bytes: int
    constant: bool = False
    rows: Rows | None = None


@dataclass(frozen=True, slots=True)
class Layout:
    offsets: Mapping[Buffer, int]
    size_bytes: int

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return -a.size_bytes < self.offsets[a] - self.offsets[b] < b.size_bytes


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


def ends_first(ends: Iterable[Buffer], alive: Mapping[Buffer, range]) -> Layout:
    """As `share_arena`, but `ends` lie before all the others, side by side, and share nothing."""
    first = end_to_end(ends)
    rest = share_arena({b: life for b, life in alive.items() if b not in first.offsets})
    moved = {buffer: first.size_bytes + offset for buffer, offset in rest.offsets.items()}
    return Layout({**first.offsets, **moved}, first.size_bytes + rest.size_bytes)


def end_to_end(buffers: Iterable[Buffer]) -> Layout:
    offsets, end = {}, 0
    for buffer in dict.fromkeys(buffers):
        offsets[buffer] = end
        end += _padded(buffer)
    return Layout(offsets, end + SLACK)


def _padded(buffer: Buffer) -> int:
    return buffer.size_bytes + -buffer.size_bytes % ALIGNMENT
