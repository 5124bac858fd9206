"""A language model's generator in one worker, and the timing of its steps."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic_ns

import numpy as np

from duolane.backends.steps import (
    BLOCK_TOKENS,
    MOST_CHUNK_TOKENS,
    MOST_SEQUENCES,
    TOKEN,
    GeneratorReport,
    Step,
)
from duolane.server.deployments.instance import Instance
from duolane.server.deployments.profiling import probe
from duolane.server.execution.dispatcher import Dispatcher, RunTarget
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.sequences import StepProfile, StepRoute, unit_costs

# Steps are timed at larger sizes for as long as they are shorter than this.
LONGEST_PROBE_NS = 150_000_000
FIRST_GUESS_NS = 1_000_000_000
ROUNDS = 3
TIMED_CONTEXT = 768  # attention is timed on a sequence this long, if that takes under
LONGEST_PROMPT_NS = 1_500_000_000
SHORTEST_CHUNK = 8
TIGHTENED = 0.75  # timing starts again when a step may take under this share of what it might


@dataclass(slots=True, eq=False)
class Generator:
    instance: Instance
    report: GeneratorReport
    context: int
    precision: str
    fallback: str | None  # why it is not on our own engine
    cache: KvCache
    route: StepRoute | None = None  # once it has been timed
    load: int = 0  # which of the instance's loads filled the cache

    @property
    def streams(self) -> int:
        return len(self.route.sequences) if self.route else 0

    @property
    def cache_tokens(self) -> int:
        return self.cache.blocks * BLOCK_TOKENS

    @property
    def held_tokens(self) -> int:
        return self.cache.held_blocks * BLOCK_TOKENS

    def open_route(self) -> StepRoute | None:
        """Its route, if it can run now."""
        process, runner = self.instance.process, self.instance.runner
        if not process.can_run(runner):
            return None
        if self.load != process.loads(runner):
            self.load = process.loads(runner)
            self.cache.forget_contents()
        return self.route

    def set_profile(self, profile: StepProfile, trip_ns: int) -> None:
        """Only while it has no sequences."""
        decoding, prefilling = (self.target(unit_costs(trip_ns)) for _ in range(2))
        self.route = StepRoute(
            decoding, prefilling, profile, self.cache, MOST_SEQUENCES, MOST_CHUNK_TOKENS
        )

    def target(self, costs: Estimator) -> RunTarget:
        instance = self.instance
        return RunTarget(
            instance.handle.worker,
            instance.runner,
            costs,
            device=instance.device,
            precision=self.precision,
            fallback=self.fallback,
        )


class _PaceTightened(Exception):
    """A generation has been promised gaps that the steps being timed are too long for."""


class StepProfiler:
    """Times steps on made-up tokens, in blocks of the cache that it holds meanwhile."""

    def __init__(self, dispatcher: Dispatcher, model: int, generator: Generator) -> None:
        self._dispatcher = dispatcher
        self._model = model
        self._generator = generator
        self._blocks: list[int] = []
        route = generator.route
        self._guess_ns = route.profile.ns_by_rows[1] if route else FIRST_GUESS_NS
        self._trip_ns, self._shortest_ns = FIRST_GUESS_NS, self._guess_ns
        self._longest_ns = 0  # what the sizes in this attempt are chosen by

    async def run(self) -> bool:
        """Give the generator its costs. False if it has sequences, and so keeps those it has."""
        generator, cache = self._generator, self._generator.cache
        if cache.held_blocks:
            return False
        self._blocks = cache.take((), min(cache.blocks, MOST_SEQUENCES))
        try:
            profile = await self._profile()
        finally:
            cache.release(self._blocks)
        if cache.held_blocks:
            return False
        generator.set_profile(profile, self._trip_ns)
        return True

    async def _profile(self) -> StepProfile:
        while True:
            self._longest_ns = self._allowed_ns()
            with suppress(_PaceTightened):
                ns_by_rows = await self._time_rows()
                return StepProfile(ns_by_rows, *await self._time_prompt(ns_by_rows[1]))
            self._guess_ns = self._shortest_ns  # at the last step's cost, the next might be refused

    def _allowed_ns(self) -> int:
        """Twice this, which the next size may take, must fit between other generations' steps."""
        slack_ns = self._dispatcher.slack_ns(self._generator.instance.handle.worker)
        return min(LONGEST_PROBE_NS, max(0, slack_ns) // 3)

    async def _time_rows(self) -> dict[int, int]:
        ns_by_rows, rows = {}, 1
        await self._step([0], [1])  # the first one reads the weights from disk
        while rows <= len(self._blocks):
            ns_by_rows[rows] = await self._best_ns([0] * rows, [1] * rows)
            if ns_by_rows[rows] > self._longest_ns and rows > 1:
                break
            rows *= 2
        return ns_by_rows

    async def _time_prompt(self, row_ns: int) -> tuple[float, float, float]:
        """StepProfile's `read_ns`, `token_ns` and `pair_ns`."""
        room = min(TIMED_CONTEXT, self._generator.context, len(self._blocks) * BLOCK_TOKENS)
        chunk = min(SHORTEST_CHUNK, room // 2)
        while await self._step([0], [chunk]) < self._longest_ns / 2 and 8 * chunk <= room:
            chunk *= 2
        first_ns = await self._best_ns([0], [chunk])
        start, until_ns = 0, monotonic_ns() + LONGEST_PROMPT_NS
        while not start or (start + 2 * chunk <= room and monotonic_ns() < until_ns):
            start += chunk
            last_ns = await self._step([start], [chunk])
        last_ns = min(last_ns, await self._best_ns([start], [chunk]))
        late_row_ns = await self._best_ns([start + chunk - 1], [1], rounds=2 * ROUNDS)
        pair_ns = max(0, last_ns - first_ns) / (chunk * start)
        # In a chunk, arithmetic hides much of the time for reading the weights.
        token_ns = max(first_ns - row_ns, first_ns / 2) / chunk
        return max(pair_ns, (late_row_ns - row_ns) / (start + chunk)), token_ns, pair_ns

    async def _best_ns(
        self, starts: Sequence[int], counts: Sequence[int], rounds: int = ROUNDS
    ) -> int:
        return min([await self._step(starts, counts) for _ in range(rounds)])

    async def _step(self, starts: Sequence[int], counts: Sequence[int]) -> int:
        if self._allowed_ns() < TIGHTENED * self._longest_ns:
            raise _PaceTightened
        rows, vocabulary = len(starts), self._generator.report.vocabulary
        blocks = np.array(self._blocks, np.int32)
        step = Step(
            np.arange(sum(counts), dtype=np.int32) % vocabulary,
            np.array(counts, np.int32),
            np.array(starts, np.int32),
            blocks[None] if rows == 1 else blocks[:rows, None],
            np.full(rows, TOKEN, np.int32),
            np.tile((0.0, 1.0, 0.0), (rows, 1)),
        )
        target = self._generator.target(Estimator({1: 2 * self._guess_ns}))
        done = await probe(self._dispatcher, self._model, target, step._asdict())
        self._trip_ns = min(self._trip_ns, max(0, done.ended_ns - done.started_ns - done.run_ns))
        self._guess_ns = max(done.run_ns - done.paused_ns, done.run_ns // 4, 1)
        self._shortest_ns = min(self._shortest_ns, self._guess_ns)
        return self._guess_ns
