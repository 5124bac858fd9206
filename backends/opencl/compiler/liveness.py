"""Liveness and dependencies of kernel calls: when a buffer is in use, and what a call waits for."""

from collections.abc import Iterable, Sequence

from duolane.backends.graph.arena import Buffer, Layout
from duolane.backends.opencl.compiler.lowering import KernelCall


def lifetimes(
    calls: Sequence[KernelCall], inputs: Iterable[Buffer], outputs: Iterable[Buffer]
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


def prerequisites(calls: Sequence[KernelCall], arena: Layout) -> list[int]:
    """For each call, how many of the first calls must have finished before it may start."""
    written: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    counts = []
    for number, call in enumerate(calls, start=1):
        writes = [view.buffer for view in call.writes]
        producers = [written.get(view.buffer, 0) for view in call.reads]
        # Calls that write one buffer write different parts of it, so they need not take turns.
        earlier_users = [
            last
            for other, last in used.items()
            if any(other is not buffer and arena.overlap(other, buffer) for buffer in writes)
        ]
        counts.append(max((0, *producers, *earlier_users)))
        written |= dict.fromkeys(writes, number)
        used |= {v.buffer: number for v in (*call.reads, *call.writes) if not v.buffer.constant}
    return counts
