"""Merges kernel calls that do not depend on each other, such as a network's branches, into one.

At a batch of one, a layer takes about as long as its launch, and has work for only part of a GPU.
"""

from collections.abc import Sequence
from dataclasses import replace

from duolane.backends.graph.arena import Buffer
from duolane.backends.opencl.compiler.lowering import KernelCall
from duolane.backends.opencl.compiler.source import join_routines

_REACH = 4  # launches that a call may move up by. Its result takes memory for that much longer
_MOST_CALLS = 6
_MOST_OPERANDS = 100  # every device takes 1,024 bytes of arguments
_MOST_ITEMS = 1 << 19  # a larger call fills any GPU, and hardly notices its launch


def merge_calls(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """Each call joins the first launch that it can, after all that write what it reads."""
    launches: list[list[KernelCall]] = []
    ready: dict[Buffer, int] = {}  # after so many launches
    for call in calls:
        first = max(0, len(launches) - _REACH, *(ready.get(view.buffer, 0) for view in call.reads))
        fitting = (i for i in range(first, len(launches)) if _may_join(launches[i], call))
        if (place := next(fitting, len(launches))) == len(launches):
            launches.append([])
        launches[place].append(call)
        for view in call.writes:  # calls that write one buffer write different parts of it
            ready[view.buffer] = max(ready.get(view.buffer, 0), place + 1)
    return [_merged(launch) if len(launch) > 1 else launch[0] for launch in launches]


def _may_join(launch: Sequence[KernelCall], call: KernelCall) -> bool:
    first, calls = launch[0], (*launch, call)
    if not (first.kernel.routines and call.kernel.routines) or len(calls) > _MOST_CALLS:
        return False
    if sum(len(each.operands) for each in calls) > _MOST_OPERANDS or first.group != call.group:
        return False
    if first.extent or call.extent:  # their groups take turns, so they must be equally many
        is_whole = call.extent and call.group and call.extent.times % call.group[0] == 0
        return bool(is_whole) and (first.extent, first.grid) == (call.extent, call.grid)
    return max(first.grid[0], call.grid[0]) <= _MOST_ITEMS


def _merged(calls: Sequence[KernelCall]) -> KernelCall:
    # Groups start in order, so the slowest go first.
    calls = sorted(calls, key=lambda call: -call.flops / call.grid[0])
    first = calls[0]
    assert first.group
    items, extent = first.group[0], first.extent
    routines = [routine for call in calls for routine in call.kernel.routines]
    groups = () if extent else [call.grid[0] // items for call in calls]
    return replace(
        first,
        kernel=join_routines("merged", routines, items, groups),
        reads=tuple(view for call in calls for view in call.reads),
        writes=tuple(view for call in calls for view in call.writes),
        grid=(sum(call.grid[0] for call in calls),),
        flops=sum(call.flops for call in calls),
        extent=extent and replace(extent, times=extent.times * len(calls)),
        parts=tuple(calls),
    )
