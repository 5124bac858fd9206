"""Runs jobs in a process that gives way to requests, and has a cap on time and memory."""

import asyncio
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path
from time import monotonic, monotonic_ns
from typing import TypeAlias, TypeVar

import msgspec
import psutil

from duolane.backends.base import Device
from duolane.backends.catalog import Catalog
from duolane.models.errors import BuildFailed, DeviceFull
from duolane.models.registry.store.disk import check_room, reporting_a_full_disk
from duolane.server.build.cache import discard_if_damaged
from duolane.server.build.messages import FAILURE_FILE, JOB_FILE, RESULT_FILE, Job, devices_of
from duolane.server.config import Settings
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.integrity import seal
from duolane.server.execution.workers.child import BACKGROUND_NICENESS, Child, Failure, as_argument
from duolane.server.execution.workers.faults import Crowded, describe_ending

Result = TypeVar("Result")
Watch: TypeAlias = Callable[[Path], None]  # is shown the job's folder while it is being filled
# Evicts models from devices that were full at a time. False if it can free nothing.
MakeRoom: TypeAlias = Callable[[Sequence[Device], int], Awaitable[bool]]

TICK_S = 0.02
QUIET_NS = 100_000_000
LONGEST_PAUSED_SHARE = 0.75
LONGEST_PAUSED_SHARE_OF_VARIANT = 0.9

# A job copies the weights several times, and would spend a fifth of its time on page faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Urgency(Enum):
    """One job of each urgency runs at a time."""

    UPLOAD = "a caller waits for it"
    SHAPE = "requests would be faster with it"
    VARIANT = "it takes minutes, and must cost no request its deadline"
    IDLE = "it runs only while nothing else does"


@dataclass(slots=True)
class _Running:
    child: Child
    started_s: float = field(default_factory=monotonic)
    paused_s: float = 0

    @property
    def paused_share(self) -> float:
        return self.paused_s / max(TICK_S, monotonic() - self.started_s)


class Builder:
    def __init__(
        self,
        catalog: Catalog,
        dispatcher: Dispatcher,
        settings: Settings,
        staging: Path,
        make_room: MakeRoom,
    ) -> None:
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._settings = settings
        self._staging = staging
        self._make_room = make_room
        self._turns = {urgency: asyncio.Lock() for urgency in Urgency}
        self._running: dict[Urgency, _Running] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    async def is_whole(self, folder: Path) -> bool:
        """Whether `folder` holds an undamaged result. A damaged one is removed."""
        await asyncio.to_thread(discard_if_damaged, folder)
        return folder.exists()

    async def run(
        self,
        job: Job,
        folder: Path,
        kind: type[Result],
        urgency: Urgency = Urgency.UPLOAD,
        watch: Watch | None = None,
    ) -> Result:
        """The job's result. If `folder` holds one already, the job is not run again."""
        if await self.is_whole(folder) and (result := read_result(folder, kind)) is not None:
            return result
        async with self._turns[urgency]:
            if (result := read_result(folder, kind)) is not None:
                return result
            rounds = 0
            while True:
                try:
                    return await self._fill(job, folder, kind, urgency, watch)
                except DeviceFull as error:
                    if urgency is not Urgency.UPLOAD:  # no model leaves for work that can wait
                        raise
                    relief = partial(self._make_room, devices_of(job), monotonic_ns())
                    await Crowded(error, relief).make_room(rounds)
                    rounds += 1

    async def _fill(
        self, job: Job, folder: Path, kind: type[Result], urgency: Urgency, watch: Watch | None
    ) -> Result:
        with reporting_a_full_disk(), tempfile.TemporaryDirectory(dir=self._staging) as scratch:
            work = Path(scratch, "work")
            work.mkdir()
            (work / JOB_FILE).write_bytes(msgspec.json.encode(job))
            result = await self._run_in(work, kind, urgency, watch)
            await asyncio.to_thread(seal, work)
            if read_result(folder, kind) is None:
                shutil.rmtree(folder, ignore_errors=True)
                folder.parent.mkdir(parents=True, exist_ok=True)
                work.rename(folder)
            return result

    async def _run_in(
        self, work: Path, kind: type[Result], urgency: Urgency, watch: Watch | None
    ) -> Result:
        arguments = work, as_argument(self._catalog), BACKGROUND_NICENESS
        running = _Running(Child("duolane.server.build.jobs.main", *arguments, env=_HUGE_PAGES))
        self._running[urgency] = running
        self._dispatcher.run_started.connect(self._give_way)
        try:
            await self._supervise(running, work, watch)
        finally:
            ending = describe_ending(running.child.end())
            del self._running[urgency]
            if not self._running:
                self._dispatcher.run_started.disconnect(self._give_way)
        if (result := read_result(work, kind)) is not None:
            return result
        check_room(work)  # a compiler that cannot write blames the model
        with suppress(OSError, msgspec.DecodeError):
            raise msgspec.json.decode((work / FAILURE_FILE).read_bytes(), type=Failure).as_error()
        raise BuildFailed(f"The model crashed the process that was preparing it ({ending}).")

    async def _supervise(self, running: _Running, work: Path, watch: Watch | None) -> None:
        process = psutil.Process(running.child.pid)
        settings = self._settings
        while not running.child.has_ended():
            self._give_way()
            if watch:
                watch(work)
            if monotonic() - running.started_s - running.paused_s > settings.build_timeout_s:
                limit = f"{settings.build_timeout_s:g} s (--build-timeout-s)"
                raise BuildFailed(f"Preparing the model took more than {limit}.")
            if process.memory_info().rss >> 20 > settings.build_memory_mib:
                limit = f"{settings.build_memory_mib} MiB (--build-memory-mib)"
                raise BuildFailed(f"Preparing the model took more than {limit}.")
            before_s = monotonic()
            await asyncio.sleep(TICK_S)
            running.paused_s += monotonic() - before_s if running.child.is_paused else 0

    def _give_way(self) -> None:
        dispatcher = self._dispatcher
        for urgency, running in self._running.items():
            if urgency is Urgency.IDLE:
                paused = (
                    len(self._running) > 1
                    or any(dispatcher.runs_on_host.values())
                    or monotonic_ns() - dispatcher.last_run_ns < QUIET_NS
                )
            elif urgency is Urgency.VARIANT:
                paused = dispatcher.runs_on_host["latency"] > 0 or (
                    dispatcher.runs_on_host["throughput"] > 0
                    and running.paused_share < LONGEST_PAUSED_SHARE_OF_VARIANT
                )
            else:
                is_in_the_way = dispatcher.runs_on_host["latency"] > 0
                paused = is_in_the_way and running.paused_share < LONGEST_PAUSED_SHARE
            running.child.set_paused(paused)


def read_result(folder: Path, kind: type[Result]) -> Result | None:
    try:
        return msgspec.json.decode((folder / RESULT_FILE).read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
