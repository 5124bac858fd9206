"""Long work done on the event loop, a slice at a time, with other requests in between.

A thread would not do for work that holds the GIL: the loop would wait for it after every system
call.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache
from time import monotonic_ns
from typing import TypeVar

Step = TypeVar("Step")

SLICE_NS = 500_000
STEP_BYTES = 256 << 10  # copying this much to fresh memory takes about a slice


async def in_slices(steps: Iterable[Step]) -> AsyncIterator[Step]:
    """Each step must be short, with what is done with it. The first slice starts at once."""
    ends_ns = monotonic_ns() + SLICE_NS
    for step in steps:
        yield step
        if monotonic_ns() > ends_ns:
            await next_turn()
            ends_ns = monotonic_ns() + SLICE_NS


async def next_turn() -> None:
    """However many wait here, only one goes on in each turn of the loop."""
    async with _line(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _line(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
