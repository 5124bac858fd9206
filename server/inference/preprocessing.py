"""The threads that prepare pictures and texts, shared out by earliest deadline."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from duolane.models.errors import Overloaded
from duolane.server.scheduling.occupancy import QueueLimits

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True, eq=False)
class _Waiter:
    due_ns: int
    expected_ns: int
    size_bytes: int
    turn: asyncio.Future[None]


class Preprocessors:
    def __init__(self, threads: int, limits: QueueLimits) -> None:
        self._threads = self._idle = threads
        self._limits = limits
        self._pool = ThreadPoolExecutor(threads, "decode")
        self._waiting: list[_Waiter] = []

    def wait_ns(self, due_ns: int) -> int:
        """How long work with this deadline is expected to wait for a thread."""
        ahead_ns = sum(waiter.expected_ns for waiter in self._waiting if waiter.due_ns <= due_ns)
        return ahead_ns // self._threads

    async def run(
        self, work: Callable[[], Result], due_ns: int, expected_ns: int, size_bytes: int
    ) -> Result:
        loop = asyncio.get_running_loop()
        if self._idle:
            self._idle -= 1
        else:
            await self._wait(_Waiter(due_ns, expected_ns, size_bytes, loop.create_future()))
        try:
            return await loop.run_in_executor(self._pool, work)
        finally:
            self._pass_turn()

    def close(self) -> None:
        self._pool.shutdown()

    async def _wait(self, waiter: _Waiter) -> None:
        size_bytes = waiter.size_bytes + sum(other.size_bytes for other in self._waiting)
        if len(self._waiting) >= self._limits.requests or size_bytes > self._limits.size_bytes:
            wait_ms = max(1, round(self.wait_ns(waiter.due_ns) / 1e6))
            raise Overloaded(
                "Too much is waiting to be decoded (--max-queue, --max-queue-mib). Retry later.",
                predicted_ms=wait_ms,
                retry_after_ms=wait_ms,
            )
        self._waiting.append(waiter)
        try:
            await waiter.turn
        except asyncio.CancelledError:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.turn.cancelled():
                self._pass_turn()  # it was given a thread just as its caller left
            raise

    def _pass_turn(self) -> None:
        while self._waiting:
            first = min(self._waiting, key=lambda waiter: waiter.due_ns)
            self._waiting.remove(first)
            if not first.turn.cancelled():
                first.turn.set_result(None)
                return
        self._idle += 1
