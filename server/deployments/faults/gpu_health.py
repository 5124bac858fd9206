"""Keeps the server unready for as long as a GPU that it was given cannot be used."""

import asyncio
from collections.abc import Callable
from functools import partial

from duolane.backends.base import Device
from duolane.backends.catalog import SESSIONS
from duolane.models.errors import WorkerFailed
from duolane.server.background import Background, Backoff
from duolane.server.execution.pool import WorkerPool
from duolane.server.execution.workers.faults import Death
from duolane.server.execution.workers.process import WorkerProcess

FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 30


class GpuHealth:
    """After a worker loses its context, tries the GPU until CUDA runs on it again."""

    def __init__(self, pool: WorkerPool, report: Callable[[str | None], None]) -> None:
        self._report = report
        self._at_start = pool.inventory.sessions.problem
        self._problems: dict[WorkerProcess, str | None] = {}  # of the workers being tried
        self.background = Background()
        report(self._at_start)
        for handle in pool.handles:
            if (device := handle.session_device) and device.kind == "gpu":
                handle.process.died.connect(partial(self._on_death, handle.process, device))

    def _on_death(self, process: WorkerProcess, device: Device, death: Death) -> None:
        if death.cause == "lost" and process not in self._problems:
            self._problems[process] = None
            self.background.start(self._until_usable(process, device))

    async def _until_usable(self, process: WorkerProcess, device: Device) -> None:
        pauses = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        while problem := await _problem(process, device):
            self._problems[process] = problem
            self._tell()
            await asyncio.sleep(pauses.begin())
            # A process in which CUDA has failed to start never tries again.
            process.kill("lost", "could not open its GPU")
        del self._problems[process]
        self._tell()

    def _tell(self) -> None:
        self._report(next(filter(None, (self._at_start, *self._problems.values())), None))


async def _problem(process: WorkerProcess, device: Device) -> str | None:
    try:
        return (await process.survey(SESSIONS, device.hardware)).problem
    except WorkerFailed as error:
        return f"The {device.name} cannot be used. {error}"
