import asyncio
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from duolane.models.errors import Overloaded
from duolane.models.processing.media import Options, Prepared
from duolane.server.execution.batching import Batching
from duolane.server.inference.preprocessing import SLICE_NS, Preparation, Preprocessors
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


class SlowReader:
    noun = "text"

    def read(self, item, options):
        started_ns = time.thread_time_ns()
        while time.thread_time_ns() - started_ns < SLICE_NS:
            pass
        return Prepared({"x": np.array([[len(item)]])})


def test_a_long_preparation_gives_its_thread_back_between_items():
    work = Preparation(SlowReader(), ["a", "bb", "ccc"], Options(), Batching(True, ""), None)
    assert work.advance() is None and work.advance() is None
    assert work.advance().inputs[0]["x"].tolist() == [[1], [2], [3]]
    assert work.spent_ns >= 3 * SLICE_NS
