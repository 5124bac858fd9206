"""Warming and timing an instance. The runs go through the scheduler, so they break no promise."""

import asyncio
import itertools
from time import monotonic_ns

import numpy as np

from duolane.models.errors import BadInput, Overloaded
from duolane.models.spec import Tensors
from duolane.server.engine.dispatcher import Completion, Dispatcher, Target, request_ids
from duolane.server.engine.instance import Instance, Profile, count_elements
from duolane.server.scheduling.estimator import WINDOW, Estimator
from duolane.server.scheduling.messages import Request

DEFAULT_MAX_BATCH = 32

# Batches double while they are short, and then only while that makes a row cheaper.
SHORT_NS = 50_000_000
LONG_NS = 250_000_000
WORTHWHILE_GAIN = 0.05

# A request with more rows than a batch runs in pieces. Pieces this quick are made much larger.
TRIVIAL_NS = 1_000_000
BULK_FACTOR = 32

TIMING_BUDGET_NS = 100_000_000  # for each size


class Profiler:
    def __init__(self, dispatcher: Dispatcher, model: int) -> None:
        self._dispatcher = dispatcher
        self._model = model

    async def run(self, instance: Instance, inputs: Tensors, guess_ns: int) -> Completion:
        costs = Estimator({1: guess_ns})
        target = Target(instance.station.worker, instance.runner, costs, device=instance.device)
        return await self._probe(target, inputs)

    async def profile(
        self, instance: Instance, sample: Tensors, guess_ns: int, sizes: list[int]
    ) -> None:
        """Time `sample`, repeated to each of these numbers of rows."""
        timings = {
            rows: await self._time(instance, sample, rows, guess_ns * rows) for rows in sizes
        }
        _record(instance, sample, timings)

    async def profile_batches(
        self, instance: Instance, sample: Tensors, guess_ns: int, max_batch: int | None
    ) -> None:
        """Time `sample` as `profile` does, finding the batch sizes that are worth having."""
        rows, limit = 1, max_batch or DEFAULT_MAX_BATCH
        timings = {1: await self._time(instance, sample, 1, guess_ns)}
        while rows < limit and (max_batch or _should_grow(timings)):
            larger = min(2 * rows, limit)
            try:
                timings[larger] = await self._time(instance, sample, larger, 2 * timings[rows][0])
            except BadInput:
                break  # as when the device's memory is full
            rows = larger
        instance.max_rows = rows
        if instance.device.kind == "gpu":
            instance.sizes = tuple(timings)  # a GPU is slow on a size that it has not seen
        else:
            if not max_batch and timings[rows][0] < TRIVIAL_NS:
                guess_ns, rows = timings[rows][0] * BULK_FACTOR, rows * BULK_FACTOR
                timings[rows] = await self._time(instance, sample, rows, guess_ns)
            instance.sizes = (rows,)
        _record(instance, sample, timings)

    async def refresh(self, target: Target, inputs: Tensors, rows: int) -> None:
        """Run often enough for the target's costs to follow the machine as it is now."""
        for _ in range(WINDOW // 2 + 1):
            await self._probe(target, inputs, rows)

    async def _time(
        self, instance: Instance, sample: Tensors, rows: int, guess_ns: int
    ) -> tuple[int, int]:
        """The run's time, and that of the trip to the worker and back."""
        inputs = sample if rows == 1 else {n: np.repeat(x, rows, axis=0) for n, x in sample.items()}
        await self.run(instance, inputs, guess_ns)
        runs_ns: list[int] = []
        trips_ns = []
        fewest = 3 if rows == 1 else 2
        while len(runs_ns) < fewest or (len(runs_ns) < 9 and sum(runs_ns) < TIMING_BUDGET_NS):
            done = await self.run(instance, inputs, guess_ns)
            runs_ns.append(max(done.run_ns - done.paused_ns, done.run_ns // 10))
            trips_ns.append(done.ended_ns - done.started_ns - done.run_ns)
        # The lower quartile: a passing disturbance must not become the model's cost for good.
        return sorted(runs_ns)[len(runs_ns) // 4], min(trips_ns)

    async def _probe(self, target: Target, inputs: Tensors, rows: int = 1) -> Completion:
        while True:
            mode = target.worker.mode
            request = Request(next(request_ids), self._model, [target], rows, mode=mode, alone=True)
            try:
                return await self._dispatcher.run(request, inputs, monotonic_ns())
            except Overloaded as refusal:
                await asyncio.sleep(refusal.details["retry_after_ms"] / 1000)


def _should_grow(timings: dict[int, tuple[int, int]]) -> bool:
    *earlier, (rows, (run_ns, _)) = timings.items()
    if run_ns < SHORT_NS or not earlier:
        return run_ns < LONG_NS
    best_before_ns = min(ns / size for size, (ns, _) in earlier)
    return run_ns < LONG_NS and run_ns / rows < best_before_ns * (1 - WORTHWHILE_GAIN)


def _record(instance: Instance, sample: Tensors, timings: dict[int, tuple[int, int]]) -> None:
    runs_ns = {rows: run_ns for rows, (run_ns, _) in timings.items()}
    for smaller, size in itertools.pairwise(instance.sizes):
        if size in runs_ns:
            runs_ns[smaller + 1] = runs_ns[size]  # it is filled up to that size
    elements = count_elements(tuple(tensor.shape for tensor in sample.values()))
    instance.profiles[elements] = Profile(runs_ns, trip_ns=timings[1][1])
