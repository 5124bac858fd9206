"""Warming and timing instances, and comparing a plan with a session.

The runs go through the scheduler, so they cost no request its deadline.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from statistics import median
from time import monotonic_ns
from typing import NamedTuple

from duolane.backends.sequences import at_length
from duolane.models.errors import BadInput, DeviceFull, Overloaded, TooLarge
from duolane.models.spec import Tensors
from duolane.server.build.messages import Sequences
from duolane.server.deployments.instance import (
    DEFAULT_MAX_BATCH,
    MOST_SHARED_TOKENS,
    Instance,
    Profile,
    count_elements,
)
from duolane.server.execution.batching import repeated, size_of, tokens_by_cost
from duolane.server.execution.dispatcher import (
    Completion,
    Dispatcher,
    RunTarget,
    request_ids,
    was_disturbed,
)
from duolane.server.execution.workers.faults import Crowded, Interrupted, Unavailable
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.messages import Request

# Batches double while they are small or short, and then only while that makes a row cheaper.
SMALL_ROWS = 4
SHORT_NS = 50_000_000
LONG_NS = 250_000_000
WORTHWHILE_GAIN = 0.05

# A request with more rows than a batch runs in pieces. Pieces this quick are made much larger.
TRIVIAL_NS = 1_000_000
BULK_FACTOR = 32

# Sequences are timed at four times as many tokens each time: alone, and then several together.
FEWEST_TOKENS, LONGEST_ALONE = 4, 64
MIXED_LENGTHS = (44, 21, 97, 33, 61)

FEWEST_ROUNDS = 3
MOST_ROUNDS = 9
TIMING_BUDGET_NS = 200_000_000
LONGEST_TIMING_NS = 10_000_000_000


# Shorter runs are not checked for CPU contention: some of them always escape it.
WORTH_WATCHING_NS = 1_000_000

# Contention also evicts caches, which slows a run by up to this factor beyond its CPU waits.
CROWDED_CACHES = 1.5

MOST_INTERRUPTED_LOADS = 5


MOST_COMPARED_ROUNDS = 15
LONGEST_COMPARISON_NS = 3_000_000_000  # on a server so busy that each run waits for its turn

# A run this short is repeated at once, since the other engine has just evicted its caches.
CACHE_BOUND_NS = 2_000_000

CLEARLY_SLOWER = 1.25

# A busy machine excuses a plan's slowness by at most this factor.
MOST_EXCUSED = 3


class RunTiming(NamedTuple):
    run_ns: int
    delay_ns: int  # see `Ran`

    @property
    def is_disturbed(self) -> bool:
        return was_disturbed(self.run_ns, self.delay_ns)


class Profiler:
    """Times one instance on one sample, repeated to some number of rows."""

    def __init__(
        self, dispatcher: Dispatcher, model: int, instance: Instance, sample: Tensors, guess_ns: int
    ) -> None:
        self._dispatcher = dispatcher
        self._model = model
        self._instance = instance
        self._sample = sample
        self._guess_ns = guess_ns
        self._trips_ns: list[int] = []
        self.timings: dict[int, list[RunTiming]] = {}

    async def run(self, rows: int = 1, must_watch: bool = False) -> Tensors:
        """Run the sample, repeated to so many rows."""
        inputs = await self._inputs(rows)
        known_ns = {size: self._best_ns(size) for size in self.timings}
        expected_ns = Estimator(known_ns or {1: self._guess_ns}).profiled_ns(rows)
        costs = Estimator({1: expected_ns})
        target = self._target(costs, rows)
        is_watched = must_watch or not known_ns or expected_ns > WORTH_WATCHING_NS
        done = await probe(self._dispatcher, self._model, target, inputs, is_watched=is_watched)
        # A pause that began before the run or ended after it is not part of `run_ns`.
        run_ns = (
            max(done.run_ns, done.ended_ns - done.started_ns) if done.paused_ns else done.run_ns
        )
        timing = RunTiming(max(1, run_ns - done.paused_ns), (done.delay_ns or 0) + done.paused_ns)
        self.timings.setdefault(rows, []).append(timing)
        self._trips_ns.append(done.ended_ns - done.started_ns - done.run_ns)
        return done.outputs[0]

    async def _inputs(self, rows: int) -> Tensors:
        return await asyncio.to_thread(repeated, self._sample, rows) if rows > 1 else self._sample

    def _target(self, costs: Estimator, rows: int) -> RunTarget:
        instance = self._instance
        sizes = instance.sizes if instance.reach and rows > 1 else ()
        worker, device = instance.handle.worker, instance.device
        return RunTarget(worker, instance.runner, costs, device=device, sizes=sizes)

    async def find_sizes(self, max_batch: int | None) -> list[int]:
        """Choose the instance's batch sizes, and return the sizes to time."""
        instance, rows, limit = self._instance, 1, max_batch or DEFAULT_MAX_BATCH
        await self.run()
        await self.run()
        while rows < limit and (max_batch or self._should_grow(rows)):
            try:
                await self.run(min(2 * rows, limit))
            except (BadInput, TooLarge, DeviceFull):
                break
            rows = min(2 * rows, limit)
            if self._best_ns(rows) > SHORT_NS:
                await self.run(rows)  # the first run of a size is slow, and this one decides
        instance.max_batch, instance.max_rows = max_batch, rows
        sizes = sorted(self.timings)
        if instance.reach:
            return sizes
        if instance.device.kind == "gpu":
            instance.sizes = tuple(sizes)  # a GPU is slow on a size that it has not seen
            return sizes
        if not max_batch and self._best_ns(rows) < TRIVIAL_NS:
            sizes.append(rows * BULK_FACTOR)
        instance.sizes = (sizes[-1],)
        return sizes

    async def profile(self, sizes: list[int]) -> bool:
        """Give the instance its costs, and return whether some size never ran undisturbed.

        The sizes take turns, so that a disturbance does not pass for a gain or a loss.
        """
        for rounds in range(1, MOST_ROUNDS + 1):
            for rows in sizes:
                if len(self.timings.get(rows, ())) < rounds:
                    await self.run(rows)
            spent_ns = rounds * sum(map(self._best_ns, sizes))
            if spent_ns > (TIMING_BUDGET_NS if rounds >= FEWEST_ROUNDS else LONGEST_TIMING_NS):
                break
        # The lower quartile: a passing disturbance must not become the model's cost for good.
        typical = {rows: sorted(each)[len(each) // 4] for rows, each in self.timings.items()}
        runs_ns = {rows: timing.run_ns for rows, timing in typical.items()}
        for smaller, size in pairwise(sizes):
            # Noise must not rule a size out: one that is never run is never corrected.
            runs_ns[size] = min(runs_ns[size], runs_ns[smaller] * size // smaller)
        doubt = 1.0
        if typical[sizes[0]].is_disturbed:
            best = min(self.timings[sizes[0]])
            doubt = CROWDED_CACHES * typical[sizes[0]].run_ns / max(1, best.run_ns - best.delay_ns)
        self._record(runs_ns, min(self._trips_ns), doubt)
        return any(timing.is_disturbed for timing in typical.values())

    def _record(self, runs_ns: dict[int, int], trip_ns: int, doubt: float) -> None:
        for smaller, size in pairwise(self._instance.sizes):
            runs_ns[smaller + 1] = runs_ns[size]  # padded to that size
        elements = count_elements(tuple(tensor.shape for tensor in self._sample.values()))
        self._instance.set_profile(elements, Profile(runs_ns, trip_ns, doubt))

    def _best_ns(self, rows: int) -> int:
        return min(self.timings[rows]).run_ns

    def _should_grow(self, rows: int) -> bool:
        run_ns = self._best_ns(rows)
        if rows < SMALL_ROWS or run_ns < SHORT_NS:
            return run_ns < LONG_NS
        row_before_ns = min(self._best_ns(size) / size for size in self.timings if size < rows)
        return run_ns < LONG_NS and run_ns / rows < row_before_ns * (1 - WORTHWHILE_GAIN)


class TokenProfiler(Profiler):
    """Times an instance on sequences of mixed lengths. Its rows are tokens."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: int,
        instance: Instance,
        sample: Tensors,
        guess_ns: int,
        sequences: Sequences,
    ) -> None:
        self._packing, self._longest = sequences.packing, sequences.longest
        per_token_ns = guess_ns // self._packing.lengths(sample)[0]
        super().__init__(dispatcher, model, instance, sample, max(1, per_token_ns))

    async def find_sizes(self, max_batch: int | None = None) -> list[int]:
        tokens = FEWEST_TOKENS
        await self.run(tokens)
        while tokens < MOST_SHARED_TOKENS and (
            tokens < LONGEST_ALONE or self._best_ns(tokens) < SHORT_NS // 2
        ):
            try:
                await self.run(tokens := tokens * 4)
            except (BadInput, TooLarge, DeviceFull):
                break
        return sorted(self.timings)

    def _lengths(self, tokens: int) -> list[int]:
        lengths, mixed = [], cycle(MIXED_LENGTHS if tokens > LONGEST_ALONE else (tokens,))
        while tokens:
            lengths.append(min(tokens, next(mixed), self._longest))
            tokens -= lengths[-1]
        return lengths

    async def _inputs(self, rows: int) -> Tensors:
        names, lengths = self._packing.inputs, self._lengths(rows)
        return self._packing.join([at_length(self._sample, names, n) for n in lengths])

    def _target(self, costs: Estimator, rows: int) -> RunTarget:
        sizes = self._instance.sizes if self._instance.device.kind == "gpu" else ()
        return replace(super()._target(costs, 1), packing=self._packing, sizes=sizes)

    def _record(self, runs_ns: dict[int, int], trip_ns: int, doubt: float) -> None:
        padded_to = self._instance.reach.padded_to if self._instance.reach else ()
        by_cost = {
            sum(tokens_by_cost(self._lengths(tokens), self._packing, padded_to)): run_ns
            for tokens, run_ns in runs_ns.items()
        }
        self._instance.set_token_profile(Profile(by_cost, trip_ns, doubt))


async def probe(
    dispatcher: Dispatcher,
    model: int,
    target: RunTarget,
    inputs: Tensors,
    rows: int = 1,
    is_watched: bool = False,
) -> Completion:
    """Do one warm-up or timing run, retrying for as long as the queue is full.

    Raises Interrupted if the worker dies in it twice: one death may have had another cause.
    """
    process, deaths, own_deaths, evictions = dispatcher.process(target), 0, 0, 0
    while True:
        request = Request(
            id=next(request_ids),
            model=model,
            routes=[target],
            rows=rows,
            size_bytes=size_of(inputs),
            mode=target.worker.mode,
            alone=True,
            is_probe=True,
        )
        try:
            await process.until_ready(target.runner)
            return await dispatcher.run(request, inputs, monotonic_ns(), is_watched)
        except DeviceFull:
            raise
        except Crowded as trouble:
            await trouble.make_room(evictions)
            evictions += 1
        except Overloaded as refusal:
            await asyncio.sleep(refusal.details["retry_after_ms"] / 1000)
        except Interrupted as trouble:
            deaths += 1
            own_deaths += trouble.death.running == target.runner
            if own_deaths > 1 or deaths > MOST_INTERRUPTED_LOADS:
                raise
        except Unavailable:
            continue


@dataclass(frozen=True, slots=True)
class Comparison:
    plan_ns: int
    session_ns: int
    is_disturbed: bool  # so it is to be run again on a quiet machine

    @classmethod
    def of(cls, plan: Sequence[RunTiming], session: Sequence[RunTiming]) -> "Comparison":
        """Compare the best timings, without the time that the plan's threads waited for a CPU.

        Those threads wait for each other, so a busy machine slows a plan far more than a session.
        """
        best, baseline = min(plan), min(session)
        plan_ns = best.run_ns
        if best.is_disturbed:
            undisturbed_ns = median(timing.run_ns - timing.delay_ns for timing in plan)
            # Not below the session's: a guess must not draw relaxed requests to the plan.
            plan_ns = min(
                plan_ns, max(int(undisturbed_ns), baseline.run_ns, plan_ns // MOST_EXCUSED)
            )
        return cls(plan_ns, baseline.run_ns, best.is_disturbed or baseline.is_disturbed)

    @property
    def relative_cost(self) -> float:
        return self.plan_ns / self.session_ns

    @property
    def is_lost(self) -> bool:
        return self.relative_cost > CLEARLY_SLOWER

    @property
    def verdict(self) -> str:
        return (
            f"OpenCL is slower than ONNX Runtime on this device: {self.plan_ns / 1e6:.3g} ms "
            f"against {self.session_ns / 1e6:.3g} ms."
        )


async def compare(plan: Profiler, session: Profiler, rows: int = 1) -> Comparison:
    started_ns = monotonic_ns()
    for rounds in range(1, MOST_COMPARED_ROUNDS + 1):
        for profiler in (plan, session):
            await profiler.run(rows, must_watch=profiler is plan)
            if min(profiler.timings[rows]).run_ns < CACHE_BOUND_NS:
                await profiler.run(rows, must_watch=profiler is plan)
        spent_ns = rounds * (min(plan.timings[rows]).run_ns + min(session.timings[rows]).run_ns)
        is_enough = (
            spent_ns > TIMING_BUDGET_NS or monotonic_ns() - started_ns > LONGEST_COMPARISON_NS
        )
        if rounds >= FEWEST_ROUNDS and is_enough:
            break
    return Comparison.of(plan.timings[rows], session.timings[rows])
