"""Periodic work on loaded models: evicting idle versions, timing again when quiet, and tuning."""

import asyncio
import logging
import os
from dataclasses import dataclass, field
from time import monotonic, monotonic_ns
from weakref import WeakKeyDictionary

import psutil

from duolane.models.errors import DuolaneError
from duolane.server.background import Backoff
from duolane.server.build.builder import Builder, Urgency
from duolane.server.build.cache import BuildCache
from duolane.server.config import Settings
from duolane.server.deployments.faults.quarantine import Quarantine
from duolane.server.deployments.generators import Generators
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.planner import Planner
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.sessions import SessionLoader
from duolane.server.deployments.sharding import ShardLoader
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.execution.dispatcher import Dispatcher

TICK_S = 0.5
SWEEP_S = 600

# Every model is timed again after this long, since noise from outside the machine is undetectable.
# Tuning follows. It takes too much time and memory to spend on a short-lived version.
SETTLED_S = 60

# A session that plans have replaced leaves memory once no request has needed it for this long.
STANDBY_NS = 60_000_000_000

# The machine is quiet when this part of the cores that a lane uses stands idle.
QUIET_SHARE = 0.7

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Schedule:
    settled_s: float = field(default_factory=lambda: monotonic() + SETTLED_S)
    had_second_timing: bool = False
    review: Backoff = field(default_factory=lambda: Backoff(2, 600))
    tuning: asyncio.Task[None] | None = None
    is_tuned: bool = False

    def end_tuning(self, task: asyncio.Task[None]) -> None:
        if self.tuning is task:  # a cancelled one's traceback would keep the model in memory
            self.tuning = None


class Maintenance:
    def __init__(
        self,
        index: VersionIndex,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        sessions: SessionLoader,
        planner: Planner,
        generators: Generators,
        shards: ShardLoader,
        residency: Residency,
        quarantine: Quarantine,
        settings: Settings,
    ) -> None:
        self._index = index
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._sessions = sessions
        self._planner = planner
        self._generators = generators
        self._shards = shards
        self._residency = residency
        self._quarantine = quarantine
        self._settings = settings
        self._schedules: WeakKeyDictionary[LoadedModel, _Schedule] = WeakKeyDictionary()
        self._reviewing: asyncio.Task[None] | None = None
        self.reviews = 0

    async def run(self) -> None:
        swept_s = None
        while True:
            if swept_s is None or monotonic() - swept_s > SWEEP_S:
                swept_s = monotonic()
                await self._cache.sweep(spared=self._index.files_of_dormant_versions())
            is_quiet = await self._watch_machine()
            if self._reviewing and self._dispatcher.waiting > 1:
                self._reviewing.cancel()  # requests need the time more
            self._quarantine.release_idle()
            await self._evict_idle_versions()
            models = [model for model in self._residency.in_memory if model.is_in_memory]
            for model in sorted(models, key=lambda model: -model.used_ns):
                self._maintain(model, is_quiet)

    async def tune_now(self, model: LoadedModel) -> None:
        await asyncio.wait([self._tune(model, Urgency.SHAPE)])

    async def _watch_machine(self) -> bool:
        """Sleep for one tick, and return whether the machine was quiet meanwhile."""
        idle_before_s, started_s = _idle_s(), monotonic()
        await asyncio.sleep(TICK_S)
        if self._dispatcher.waiting or self._builder.is_busy:
            return False
        if idle_before_s is None or (idle_s := _idle_s()) is None:
            return not self._dispatcher.running
        cores = min(self._settings.threads, len(os.sched_getaffinity(0)))
        return idle_s - idle_before_s > QUIET_SHARE * cores * (monotonic() - started_s)

    async def _evict_idle_versions(self) -> None:
        if not (idle_ns := int(self._settings.idle_version_s * 1e9)):
            return
        needed = self._index.models_with_traffic()
        for model in self._residency.in_memory:
            if model not in needed:
                await self._residency.evict_if_idle(model, idle_ns)

    def _maintain(self, model: LoadedModel, is_quiet: bool) -> None:
        for signature, declined in model.plans.declined.items():
            if declined.retry and signature in model.facts.samples:
                self._planner.want(model, signature)
                break
        if monotonic_ns() - model.session_used_ns > STANDBY_NS and not model.pins.count:
            model.rest_sessions(self._dispatcher.queued_runners())
        schedule = self._schedule(model)
        is_settled = monotonic() > schedule.settled_s
        is_second_timing = is_settled and not schedule.had_second_timing
        is_due = (is_second_timing or model.is_in_doubt) and schedule.review.is_over
        if is_due and is_quiet and not self._reviewing:
            self._reviewing = model.background.start(self._review(model, is_second_timing))
            self._reviewing.add_done_callback(self._end_review)
        elif is_settled and not (schedule.is_tuned or self._reviewing):
            self._tune(model, Urgency.IDLE)

    def _end_review(self, _: object) -> None:
        self._reviewing = None

    async def _review(self, model: LoadedModel, is_second_timing: bool) -> None:
        schedule = self._schedule(model)
        model.doubt_costs(False)
        try:
            with model.pins.take():
                await self._sessions.time_again(model)
                if model.generators:
                    await self._generators.time_again(model)
                elif model.parts:
                    await self._shards.time_again(model)
                else:
                    await self._planner.review(model, builds_too=is_second_timing)
        except asyncio.CancelledError:
            model.doubt_costs()
            raise
        except DuolaneError as error:
            log.warning("%s could not be timed again: %s", model.label, error)
            model.doubt_costs()
        finally:
            model.routes.clear()
            schedule.review.begin()
        self.reviews += 1
        schedule.had_second_timing |= is_second_timing

    def _tune(self, model: LoadedModel, urgency: Urgency) -> asyncio.Task[None]:
        schedule = self._schedule(model)
        if schedule.tuning:
            schedule.tuning.cancel()
        task = model.background.start(self._planner.tune(model, urgency))
        schedule.tuning, schedule.is_tuned = task, True
        task.add_done_callback(schedule.end_tuning)
        return task

    def _schedule(self, model: LoadedModel) -> _Schedule:
        if model not in self._schedules:
            self._schedules[model] = _Schedule()
        return self._schedules[model]


def _idle_s() -> float | None:
    """Total idle time of the server's cores. None on Android, which hides it."""
    try:
        times = psutil.cpu_times(percpu=True)
    except PermissionError:
        return None
    # In a container that renumbers the cores, all that it lists are ours.
    ours = [times[core] for core in os.sched_getaffinity(0) if core < len(times)] or times
    return sum(core.idle + core.iowait for core in ours)
