"""Which workers there are: one for each lane and device, and groups that span several devices."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace

from msgspec import structs

from duolane.backends.base import HOST, Device, Survey, is_host
from duolane.backends.catalog import BOARDS, KERNELS, NO_DEVICE, SESSIONS, Catalog, Inventory
from duolane.models.errors import SetupError, WorkerFailed
from duolane.server.config import Settings
from duolane.server.config.engine import divide_cores
from duolane.server.execution.workers.child import BACKGROUND_NICENESS
from duolane.server.execution.workers.group import GroupProcess
from duolane.server.execution.workers.messages import Rank
from duolane.server.execution.workers.process import WorkerProcess
from duolane.server.scheduling.messages import Worker

QUARANTINE, LONG_QUARANTINE = QUARANTINES = "quarantine", "long-quarantine"
MOST_SHARDS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class WorkerHandle:
    """A worker as the scheduler knows it, its process, and the engines on its hardware."""

    worker: Worker
    process: WorkerProcess
    session_device: Device | None  # where ONNX Runtime sessions run
    plan_device: Device | None = None  # what plans are compiled for
    compiler: str = ""  # that compiler's fingerprint

    @property
    def places(self) -> Sequence[str]:
        """The devices whose memory it uses."""
        if isinstance(self.process, GroupProcess):
            return [rank.place for rank in self.process.ranks]
        return (self.worker.device,)


@dataclass(frozen=True, slots=True)
class Group:
    """Some devices, and their workers for sharded models. Each starts when it is needed."""

    ranks: Sequence[Rank]
    compilers: tuple[str, ...]
    tensors: WorkerHandle  # for both lanes
    generation: WorkerHandle


@dataclass(frozen=True, slots=True)
class WorkerPool:
    latency: tuple[WorkerHandle, ...]
    throughput: tuple[WorkerHandle, ...]
    # Language models have workers of their own, so that a step can pause a long batch, and no other
    # model's crash ends their streams. Each starts when it is needed.
    generation: tuple[WorkerHandle, ...]
    boards: tuple[WorkerHandle, ...]  # latency workers too, for the models that are sent there
    # For the requests that may kill a worker, and for those of them that have run far too long.
    # There is a pair for each number of shards, and each starts when it is needed.
    quarantines: Mapping[int, tuple[WorkerHandle, ...]]
    groups: tuple[Group, ...]
    cpu_devices: tuple[str, ...]  # none unless the cores are divided
    other_hosts: tuple[str, ...]
    inventory: Inventory
    gpu_budgets: Mapping[str, int]  # in bytes, by `Device.hardware`

    @property
    def handles(self) -> tuple[WorkerHandle, ...]:
        lanes = *self.latency, *self.throughput, *self.generating
        groups = (group.tensors for group in self.groups)
        return *lanes, *self.boards, *groups, *itertools.chain(*self.quarantines.values())

    @property
    def generating(self) -> tuple[WorkerHandle, ...]:
        return *self.generation, *(group.generation for group in self.groups)

    @property
    def workers(self) -> list[Worker]:
        return [handle.worker for handle in self.handles]


@asynccontextmanager
async def open_pool(catalog: Catalog, settings: Settings) -> AsyncIterator[WorkerPool]:
    catalog = replace(catalog, gpu_budget_mib=settings.gpu_memory_budget_mib)
    cores = _cpu_devices(settings)
    with ExitStack() as stack:

        def spawn(role: str, niceness: int = 0, place: str = "") -> WorkerProcess:
            own = replace(catalog, cores=cores.get(place, ()))
            process = WorkerProcess(own, settings.run_memory_mib, role, niceness)
            return stack.enter_context(closing(process))

        # Each role's first worker looks for devices, so that no driver is loaded in the server.
        first = {role: spawn(role, place=f"{HOST}:0") for role in ("latency", "throughput")}
        first[BOARDS] = spawn(BOARDS)
        for_kernels, for_sessions = await asyncio.gather(
            _survey(first["latency"], KERNELS, settings.opencl_device),
            first["throughput"].survey(SESSIONS, settings.cuda),
        )
        if sum(device.kind == "gpu" for device in for_sessions.found) > 1:
            first["throughput"].stop_if_empty()  # it has opened them all, and will use one
        for_boards = await _survey_boards(first[BOARDS], first["latency"], settings)
        for note in (*for_sessions.notes, *for_kernels.notes):
            log.warning("%s", note)

        def take(role: str, place: str = "") -> WorkerProcess:
            return first.pop(role) if role in first else spawn(role, place=place)

        def places(hardware: Iterable[str]) -> list[tuple[str, str]]:
            """Each device as the scheduler names it, with its hardware."""
            return [(p, h) for h in hardware for p in (cores if cores and h == HOST else [h])]

        ids = itertools.count()
        sessions = {device.hardware: device for device in for_sessions.chosen}
        compilers = _by_hardware(for_kernels)
        latency = tuple(
            WorkerHandle(
                Worker(next(ids), "latency", place),
                take("latency", place),
                sessions.get(hardware),
                *compilers.get(hardware, (None, "")),
            )
            for place, hardware in places(compilers | sessions)
        )
        throughput, generation = (
            tuple(
                WorkerHandle(
                    Worker(next(ids), "throughput", place, pausable=hardware == HOST),
                    take(role, place),
                    sessions.get(hardware),
                    *compilers.get(hardware, (None, "")),
                )
                for place, hardware in places(sessions | compilers)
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
        quarantine = tuple(
            WorkerHandle(
                Worker(next(ids), "throughput", name, pausable=True),
                spawn(name, BACKGROUND_NICENESS),
                cpu,
            )
            for name in QUARANTINES
        )

        def group_handle(ranks: Sequence[Rank], role: str) -> WorkerHandle:
            held = tuple(rank.place for rank in ranks)
            # A signal does not reach another host, and does not stop a GPU.
            worker = Worker(next(ids), "throughput", "+".join(held), all(map(is_host, held)), held)
            niceness = BACKGROUND_NICENESS if role in QUARANTINES else 0
            if role in QUARANTINES:
                worker = structs.replace(worker, device=role, devices=())
            process = GroupProcess(catalog, settings.run_memory_mib, role, ranks, niceness)
            return WorkerHandle(
                worker, stack.enter_context(closing(process)), None, ranks[0].device
            )

        ranks = [Rank(p, compilers[h][0], cores.get(p, ())) for p, h in places(compilers)]
        ranks += [Rank(f"host:{h}", r.device, host=h) for r in ranks[:1] for h in settings.hosts]
        groups, quarantines = [], {1: quarantine}
        for members in _possible_groups(ranks):
            fingerprints = tuple(compilers[rank.device.hardware][1] for rank in members)
            handles = (group_handle(members, role) for role in ("shards", "generation"))
            groups.append(Group(members, fingerprints, *handles))
            if len(members) not in quarantines:
                quarantines[len(members)] = tuple(group_handle(members, q) for q in QUARANTINES)
        gpus = (d for d in (*for_kernels.chosen, *for_sessions.chosen) if d.kind == "gpu")
        yield WorkerPool(
            latency,
            throughput,
            generation,
            boards,
            quarantines,
            tuple(groups),
            tuple(cores),
            tuple(rank.place for rank in ranks if rank.host),
            Inventory(for_sessions, for_kernels, for_boards),
            {gpu.hardware: size for gpu in gpus if (size := catalog.gpu_budget_bytes(gpu))},
        )


def _cpu_devices(settings: Settings) -> dict[str, tuple[int, ...]]:
    """Their cores, by their names."""
    if settings.cpu_devices == 1:
        return {}
    shares = divide_cores(settings.cpu_devices)
    if len({*shares}) < len(shares):
        log.warning("--cpu-devices is more than there are cores, so devices share them, slowly.")
    return {f"{HOST}:{number}": share for number, share in enumerate(shares)}


def _possible_groups(ranks: Sequence[Rank]) -> Iterator[Sequence[Rank]]:
    """For each size, as many groups as the devices make up. Each is led from this host."""
    for size in range(2, min(len(ranks), MOST_SHARDS) + 1):
        for start in range(0, len(ranks) - size + 1, size):
            if not ranks[start].host:
                yield ranks[start : start + size]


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
