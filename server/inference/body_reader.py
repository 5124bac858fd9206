"""Reading bodies without stalling other requests."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic_ns
from typing import Any

from duolane.server.config import Settings
from duolane.server.inference.body_limits import BodyLimits
from duolane.server.inference.body_process import Inputs, Parse, ReadingProcess, read_checked
from duolane.server.inference.call import Call, Place
from duolane.server.scheduling.messages import Sla
from duolane.server.transport.budget import overloaded

LARGE_BYTES = 256 << 10  # past this, parsing would hold the event loop for milliseconds
HUGE_BYTES = 16 << 20  # and past this, it would hold the large bodies behind it for seconds
QUICK_BYTES = 32 << 10  # up to this, no body takes that long, however it is written
QUICK_VALUES = 16 << 10
COPIED_BYTES = 2 << 20  # past this, merely copying it does


def is_slow_json(body: bytes, size_bytes: int | None = None) -> bool:
    """Whether JSON is too long, or has too many values, to parse on the event loop."""
    size_bytes = len(body) if size_bytes is None else size_bytes
    if size_bytes > LARGE_BYTES:
        return True
    return body.count(b",", 0, size_bytes) + 2 * body.count(b"[", 0, size_bytes) > QUICK_VALUES


def place_for(body: bytes, is_slow_to_parse: bool) -> Place:
    return "process" if is_slow_to_parse else "thread" if len(body) > COPIED_BYTES else "here"


class BodyReader:
    def __init__(self, settings: Settings, modules: Sequence[str]) -> None:
        """`modules` are those of the protocols' `read` functions."""
        self.limits = limits = BodyLimits(
            settings.max_body_mib << 20,
            (settings.max_tensor_mib or settings.max_body_mib) << 20,
            settings.max_json_depth,
            settings.max_json_values,
        )
        self._large = _ReaderQueue(ReadingProcess(limits, settings.run_timeout_s, modules))
        self._huge = _ReaderQueue(ReadingProcess(limits, settings.run_timeout_s, modules))
        self._large.start()  # for a huge body, starting one is a small part of the time

    async def read(self, call: Call, parse: Parse, place: Place, body: bytes) -> tuple[Any, Inputs]:
        if place == "here":
            return read_checked(self.limits, parse, body)
        if place == "thread":  # NumPy copies without the GIL
            return await asyncio.to_thread(read_checked, self.limits, parse, body)
        line = self._huge if len(body) > HUGE_BYTES else self._large
        return await line.read(call, parse, body, call.codec.sla(call, None))

    def close(self) -> None:
        self._large.close()
        self._huge.close()


class _ReaderQueue:
    """The bodies that wait for one reading process."""

    def __init__(self, process: ReadingProcess) -> None:
        self._process = process
        self._thread = ThreadPoolExecutor(1, "bodies")
        # They wait here, since the executor's queue would keep those whose callers have left.
        self._turn = asyncio.Lock()

    def start(self) -> None:
        self._thread.submit(self._process.start)

    async def read(self, call: Call, parse: Parse, body: bytes, sla: Sla) -> tuple[Any, Inputs]:
        await self._wait_for_a_turn(call, sla)
        reading = asyncio.get_running_loop().run_in_executor(
            self._thread, self._process.read, parse, body
        )
        reading.add_done_callback(self._pass_turn)
        rest, inputs, took_ns = await asyncio.shield(reading)
        # Record the parse time alone, so that the wait for a turn is not learnt as a cost.
        if call.deployment:
            call.deployment.handling.usual_parse_ns(took_ns)
        return rest, inputs

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._process.close()

    async def _wait_for_a_turn(self, call: Call, sla: Sla) -> None:
        left_s = None
        if sla.deadline_ms and not sla.run_late:
            left_s = sla.deadline_ms / 1000 - (monotonic_ns() - call.record.arrived_ns) / 1e9
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                await self._turn.acquire()
                return
        raise overloaded(
            "Its deadline passed while other large bodies were being read. Binary tensors do not "
            "wait for those."
        )

    def _pass_turn(self, reading: asyncio.Future[Any]) -> None:
        self._turn.release()
        if not reading.cancelled():
            reading.exception()  # its caller may have left, and asyncio would then log it
