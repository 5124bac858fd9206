"""Turning a request's pictures or texts into runs, in threads that go by earliest deadline."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import thread_time_ns
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from duolane.backends.sequences import Packing
from duolane.models.errors import BadInput, Overloaded, TooLarge
from duolane.models.processing.media import Options, Prepared, Reader
from duolane.models.processing.tasks.base import Result as TaskResult
from duolane.models.spec import Tensors
from duolane.server.execution.batching import Batching, merge, split
from duolane.server.scheduling.occupancy import QueueLimits

Result = TypeVar("Result")

SLICE_NS = 20_000_000


class ItemOutputs(Struct, frozen=True):
    items: Sequence[Prepared]
    outputs: Sequence[Tensors]  # for each item, as if it had come alone
    results: Sequence[TaskResult] | None = None  # of a pipeline, if no one task makes them

    def joined(self) -> Tensors:
        if len(self.outputs) == 1:
            return self.outputs[0]
        joined = {}
        for name in self.outputs[0]:
            parts = [np.atleast_1d(outputs[name]) for outputs in self.outputs]
            if len({part.shape for part in parts}) > 1:
                raise BadInput(
                    f"Output {name!r} has another shape for each input. Send one at a time."
                )
            joined[name] = np.concatenate(parts)
        return joined


class ItemRuns(Struct, frozen=True):
    items: Sequence[Prepared]
    inputs: Sequence[Tensors]  # one batch of all items, or one for each
    packing: Packing | None = None
    order: Sequence[int] = ()  # of the items in a packed batch

    def apart(self) -> "ItemRuns":
        return ItemRuns(self.items, [item.inputs for item in self.items])

    def split(self, outputs: Sequence[Tensors]) -> ItemOutputs:
        if len(outputs) < len(self.items):
            order = self.order or range(len(self.items))
            answers = split(outputs[0], [self.items[i].inputs for i in order], self.packing)
            outputs = [answers[place] for place in np.argsort(order)]
        return ItemOutputs(self.items, outputs)


class Preparation:
    """One request's preprocessing. It goes in slices, so that a long one lets others pass."""

    def __init__(
        self,
        reader: Reader,
        sent: Sequence[Any],
        options: Options,
        batching: Batching,
        packing: Packing | None,
    ) -> None:
        self._reader = reader
        self._sent = sent
        self._options = options
        self._batching = batching
        self._packing = packing
        self._items: list[Prepared] = []
        self.spent_ns = 0

    def advance(self) -> ItemRuns | None:
        """Work for one slice. Gives the runs once every item is read."""
        started_ns, count = thread_time_ns(), len(self._sent)
        while len(self._items) < count and thread_time_ns() - started_ns < SLICE_NS:
            self._items.append(self._read(len(self._items)))
        runs = self._runs() if len(self._items) == count else None
        self.spent_ns += thread_time_ns() - started_ns
        return runs

    def _read(self, index: int) -> Prepared:
        items = self._sent
        try:
            return self._reader.read(items[index], self._options)
        except (BadInput, TooLarge) as error:
            if len(items) == 1:
                raise
            place = f"{self._reader.noun.capitalize()} {index + 1} of {len(items)}"
            raise type(error)(f"{place}: {error}") from error

    def _runs(self) -> ItemRuns:
        """Items share a run only where that is proven to change nothing."""
        items, packing = self._items, self._packing
        inputs = [item.inputs for item in items]
        if packing and len(items) > 1:
            # By length, so that each piece of a long request needs little padding on a session.
            order = sorted(range(len(items)), key=lambda i: items[i].tokens or 0)
            return ItemRuns(items, [merge([inputs[i] for i in order], packing)], packing, order)
        is_alike = len({tuple(x.shape for x in each.values()) for each in inputs}) == 1
        return ItemRuns(items, [merge(inputs)] if self._batching.enabled and is_alike else inputs)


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
