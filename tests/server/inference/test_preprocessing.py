import asyncio
import threading
from contextlib import closing
from functools import partial

import pytest

from duolane.models.errors import Overloaded
from duolane.server.inference.preprocessing import Preprocessors
from duolane.server.scheduling.occupancy import QueueLimits


def test_decoding_goes_by_deadline_is_bounded_and_skips_those_who_left():
    async def scene(decoders):
        gate, order = threading.Event(), []
        tasks = [asyncio.create_task(decoders.run(gate.wait, 0, 0, 1))]
        for due_ns in (30, 10, 20):
            work = partial(order.append, due_ns)
            tasks.append(asyncio.create_task(decoders.run(work, due_ns, 7, 1)))
        await asyncio.sleep(0)
        try:
            assert decoders.wait_ns(due_ns=25) == 14
            with pytest.raises(Overloaded):
                await decoders.run(list, 0, 0, 1)
            tasks.pop().cancel()
        finally:
            gate.set()
        await asyncio.gather(*tasks)
        await decoders.run(partial(order.append, "later"), 0, 0, 1)
        return order

    with closing(Preprocessors(1, QueueLimits(requests=3))) as decoders:
        assert asyncio.run(scene(decoders)) == [10, 30, "later"]
