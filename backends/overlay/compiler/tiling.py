"""Cuts a task into tiles, when some of its feature maps are not on the chip.

Such a map passes through a staging area that has two halves, so that one tile is on its way in or
out while another is computed.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import TypeAlias

from msgspec import structs

from duolane.backends.overlay.compiler.tasks import Task, TaskList
from duolane.backends.overlay.isa import Sweep, pieces
from duolane.backends.overlay.layers import MapShape

Box: TypeAlias = tuple[range, range, range]


@dataclass(frozen=True, slots=True)
class TaskTile:
    source: Box
    target: Box
    y: Sweep
    x: Sweep


@dataclass(frozen=True, slots=True)
class Tiler:
    work: TaskList
    task: Task
    spilled: Collection[str]

    @property
    def whole(self) -> MapShape:
        return self.work.shape(self.task.target)

    def staging_bytes(self, wanted: int) -> int:
        """The staging size: as near `wanted` as is useful, or 0 if nothing is spilled."""
        smallest = (1, 1, self.whole[2] if self.task.filters else 1)
        return min(self._bytes(self.whole), max(wanted, 2 * self._bytes(smallest)))

    def tiles(self, staging_bytes: int) -> Iterator[TaskTile]:
        size = self.whole
        if self._bytes(size) > staging_bytes:
            while self._bytes(size) > staging_bytes // 2:
                size = _halved(size)
        cuts = (
            [range(start, min(start + step, end)) for start in range(0, end, step)]
            for step, end in zip(size, self.whole, strict=True)
        )
        height, width, depth = self.work.shape(self.task.sources[0])
        for ys, xs, channels in product(*cuts):
            source_ys, y = _under(ys, self.task.instruction.y, height)
            source_xs, x = _under(xs, self.task.instruction.x, width)
            read = range(depth) if self.task.filters else channels
            yield TaskTile((source_ys, source_xs, read), (ys, xs, channels), y, x)

    def _bytes(self, tile: MapShape) -> int:
        task, (height, width, depth) = self.task, self.work.shape(self.task.sources[0])
        source_bytes = (
            min(height, task.instruction.y.span(tile[0]))
            * min(width, task.instruction.x.span(tile[1]))
            * (depth if task.filters else tile[2])
        )
        staged = sum(source.root in self.spilled for source in task.sources)
        return staged * source_bytes + (task.target.root in self.spilled) * prod(tile)


def _halved(size: MapShape) -> MapShape:
    """Halve the longer side, as squares have the least halo. Channels are cut last of all."""
    height, width, channels = size
    if height == width == 1:
        return 1, 1, pieces(channels, 2)
    if height >= width:
        return pieces(height, 2), width, channels
    return height, pieces(width, 2), channels


def _under(outputs: range, sweep: Sweep, size: int) -> tuple[range, Sweep]:
    """The inputs that these outputs read (at least one), and the sweep over only those."""
    first = outputs.start * sweep.stride - sweep.before
    start = min(max(first, 0), size - 1)
    stop = max(min(first + sweep.span(len(outputs)), size), start + 1)
    return range(start, stop), structs.replace(sweep, before=start - first)
