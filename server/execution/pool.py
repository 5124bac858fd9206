"""Which workers there are: one for each lane and piece of hardware."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace

from duolane.backends.base import HOST, Device, Survey
from duolane.backends.catalog import BOARDS, KERNELS, NO_DEVICE, SESSIONS, Catalog, Inventory
from duolane.models.errors import SetupError, WorkerFailed
from duolane.server.config import Settings
from duolane.server.execution.workers.child import BACKGROUND_NICENESS
from duolane.server.execution.workers.process import WorkerProcess
from duolane.server.scheduling.messages import Worker

QUARANTINE, LONG_QUARANTINE = QUARANTINES = "quarantine", "long-quarantine"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class WorkerHandle:
    """A worker as the scheduler knows it, its process, and the engines on its hardware."""

    worker: Worker
    process: WorkerProcess
    session_device: Device | None  # where ONNX Runtime sessions run
    plan_device: Device | None = None  # what plans are compiled for
    compiler: str = ""  # that compiler's fingerprint


@dataclass(frozen=True, slots=True)
class WorkerPool:
    latency: tuple[WorkerHandle, ...]
    throughput: tuple[WorkerHandle, ...]
    # Language models have workers of their own, so that a step can pause a long batch, and no other
    # model's crash ends their streams. Each starts when it is needed.
    generation: tuple[WorkerHandle, ...]
    boards: tuple[WorkerHandle, ...]  # latency workers too, for the models that are sent there
    # For the requests that may kill a worker, and for those of them that have run far too long.
    # Each starts when it is needed.
    quarantine: WorkerHandle
    long_quarantine: WorkerHandle
    inventory: Inventory
    gpu_budgets: Mapping[str, int]  # in bytes, by `Device.hardware`

    @property
    def handles(self) -> tuple[WorkerHandle, ...]:
        lanes = *self.latency, *self.throughput, *self.generation
        return *lanes, *self.boards, self.quarantine, self.long_quarantine

    @property
    def workers(self) -> list[Worker]:
        return [handle.worker for handle in self.handles]


@asynccontextmanager
async def open_pool(catalog: Catalog, settings: Settings) -> AsyncIterator[WorkerPool]:
    catalog = replace(catalog, gpu_budget_mib=settings.gpu_memory_budget_mib)
    with ExitStack() as stack:

        def spawn(role: str, niceness: int = 0) -> WorkerProcess:
            process = WorkerProcess(catalog, settings.run_memory_mib, role, niceness)
            return stack.enter_context(closing(process))

        # Each role's first worker looks for devices, so that no driver is loaded in the server.
        first = {role: spawn(role) for role in ("latency", "throughput", BOARDS)}
        for_kernels, for_sessions = await asyncio.gather(
            _survey(first["latency"], KERNELS, settings.opencl_device),
            first["throughput"].survey(SESSIONS, settings.cuda),
        )
        if sum(device.kind == "gpu" for device in for_sessions.found) > 1:
            first["throughput"].stop_if_empty()  # it has opened them all, and will use one
        for_boards = await _survey_boards(first[BOARDS], first["latency"], settings)
        for note in (*for_sessions.notes, *for_kernels.notes):
            log.warning("%s", note)

        def take(role: str) -> WorkerProcess:
            return first.pop(role) if role in first else spawn(role)

        ids = itertools.count()
        sessions = {device.hardware: device for device in for_sessions.chosen}
        compilers = _by_hardware(for_kernels)
        latency = tuple(
            WorkerHandle(
                Worker(next(ids), "latency", hardware),
                take("latency"),
                sessions.get(hardware),
                *compilers.get(hardware, (None, "")),
            )
            for hardware in compilers | sessions
        )
        throughput, generation = (
            tuple(
                WorkerHandle(
                    Worker(next(ids), "throughput", hardware, pausable=hardware == HOST),
                    take(role),
                    sessions.get(hardware),
                    *compilers.get(hardware, (None, "")),
                )
                for hardware in sessions | compilers
            )
            for role in ("throughput", "generation")
        )
        # A board has a timeline of its own even where it is emulated on the lanes' hardware.
        boards = tuple(
            WorkerHandle(
                Worker(next(ids), "latency", f"{BOARDS}:{hardware}"),
                take(BOARDS),
                None,
                *compiler,
            )
            for hardware, compiler in _by_hardware(for_boards).items()
        )
        # The quarantine workers have their own timelines too, so an endless run delays no lane.
        cpu = next(device for device in for_sessions.found if device.hardware == HOST)
        quarantine, long_quarantine = (
            WorkerHandle(
                Worker(next(ids), "throughput", name, pausable=True),
                spawn(name, BACKGROUND_NICENESS),
                cpu,
            )
            for name in QUARANTINES
        )
        gpus = (d for d in (*for_kernels.chosen, *for_sessions.chosen) if d.kind == "gpu")
        yield WorkerPool(
            latency,
            throughput,
            generation,
            boards,
            quarantine,
            long_quarantine,
            Inventory(for_sessions, for_kernels, for_boards),
            {gpu.hardware: size for gpu in gpus if (size := catalog.gpu_budget_bytes(gpu))},
        )


async def _survey(process: WorkerProcess, backend: str, wanted: str | None) -> Survey:
    try:
        return await process.survey(backend, wanted)
    except WorkerFailed as error:
        return Survey(notes=(f"OpenCL failed to start. {error}",))


async def _survey_boards(own: WorkerProcess, spare: WorkerProcess, settings: Settings) -> Survey:
    wanted = settings.overlay_device
    if binary := settings.overlay_binary:  # loading it takes the board, which has one owner
        try:
            return await own.survey(BOARDS, wanted)
        except WorkerFailed as error:
            raise SetupError(f"The driver could not load {binary}. {error}") from error
    if wanted is None and settings.opencl_device == NO_DEVICE:
        wanted = NO_DEVICE
    return await _survey(spare, BOARDS, wanted)  # the boards' worker starts on demand


def _by_hardware(survey: Survey) -> dict[str, tuple[Device, str]]:
    pairs = zip(survey.chosen, survey.fingerprints, strict=True)
    return {device.hardware: (device, fingerprint) for device, fingerprint in pairs}
