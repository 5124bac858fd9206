"""Which feature maps live on the chip, and where. The others live in the card's memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from duolane.backends.graph.arena import Buffer, share_arena
from duolane.backends.overlay.compiler.tasks import Task, TaskList
from duolane.backends.overlay.compiler.tiling import Tiler
from duolane.backends.overlay.isa import Unit
from duolane.models.errors import UnsupportedModel


@dataclass(frozen=True, slots=True)
class ChipPlan:
    addresses: Mapping[str, int]
    spilled: frozenset[str]
    staging: Mapping[Task, range]  # for each task that touches a spilled map
    size_bytes: int


def plan_chip(work: TaskList, memory_bytes: int) -> ChipPlan:
    """Move the largest map off the chip wherever it is fullest, until the rest fit."""
    lives = _lifetimes(work)
    maps = {root: Buffer(prod(work.shapes[root])) for root in lives}
    while True:
        spilled = frozenset(lives.keys() - maps.keys())
        areas = {
            task: Buffer(size)
            for task in work.tasks
            if (size := Tiler(work, task, spilled).staging_bytes(memory_bytes // 2))
        }
        alive = {buffer: lives[root] for root, buffer in maps.items()}
        alive |= {
            areas[task]: range(t, t + 1) for t, task in enumerate(work.tasks) if task in areas
        }
        starts = share_arena(alive).offsets
        taken = {
            buffer: range(start, start + buffer.size_bytes) for buffer, start in starts.items()
        }
        size_bytes = max(place.stop for place in taken.values())
        if size_bytes <= memory_bytes:
            addresses = {root: starts[buffer] for root, buffer in maps.items()}
            staging = {task: taken[buffer] for task, buffer in areas.items()}
            return ChipPlan(addresses, spilled, staging, size_bytes)
        if not maps:
            layer = work.label(max(areas, key=lambda task: areas[task].size_bytes).layer)
            raise UnsupportedModel(
                f"Even in its smallest tiles, {layer!r} needs {size_bytes / 1024:.1f} KiB on "
                f"the overlay's chip, which has {memory_bytes // 1024}. List it in host_nodes."
            )
        del maps[_map_to_spill(maps, alive)]


def _lifetimes(work: TaskList) -> dict[str, range]:
    lives: dict[str, range] = {}
    for time, task in enumerate(work.tasks):
        for root in (piece.root for piece in (*task.sources, task.target)):
            lives[root] = range(lives[root].start if root in lives else time, time + 1)
    # The stem works on the next image meanwhile, so nothing else may borrow its memory.
    for task in work.tasks:
        if task.instruction.unit == Unit.STEM:
            lives |= {piece.root: range(len(work.tasks)) for piece in (*task.sources, task.target)}
    return lives


def _map_to_spill(maps: Mapping[str, Buffer], alive: Mapping[Buffer, range]) -> str:
    loads: dict[int, int] = {}
    for buffer, life in alive.items():
        for time in life:
            loads[time] = loads.get(time, 0) + buffer.size_bytes

    def pressure(root: str) -> tuple[int, int]:
        return max(loads[time] for time in alive[maps[root]]), maps[root].size_bytes

    return max(maps, key=pressure)
