"""The hardware under the lanes, and how much of its memory is in use."""

import asyncio
from contextlib import suppress
from time import monotonic

import psutil
from msgspec import Struct

from duolane.backends.base import HOST, is_host
from duolane.backends.catalog import BOARDS, gpu_memory
from duolane.server.config.engine import available_mib
from duolane.server.execution.pool import QUARANTINES, WorkerHandle, WorkerPool
from duolane.server.scheduling.messages import Mode

FRESH_S = 5


class Memory(Struct, frozen=True):
    used_bytes: int
    total_bytes: int


class WorkerInfo(Struct, frozen=True):
    id: int
    mode: Mode
    generates: bool


class Hardware(Struct, frozen=True):
    name: str
    kind: str
    workers: list[WorkerInfo]
    memory: Memory | None  # None if the device does not tell


class Machine:
    """Measures only when it is asked, and then at most every FRESH_S."""

    def __init__(self, pool: WorkerPool) -> None:
        self._handles = pool.handles
        self._generating = pool.generating
        self._on_demand = {*pool.handles} - {*pool.latency, *pool.throughput, *pool.boards}
        self._measuring: asyncio.Task[list[Hardware]] | None = None
        self._measured_s = 0.0

    async def hardware(self) -> list[Hardware]:
        if self._measuring is None or monotonic() - self._measured_s > FRESH_S:
            self._measured_s = monotonic()
            self._measuring = asyncio.create_task(asyncio.to_thread(self._measure))
        return await asyncio.shield(self._measuring)

    def _measure(self) -> list[Hardware]:
        places: dict[str, list[WorkerHandle]] = {}
        for handle in self._handles:
            if handle not in self._on_demand or handle.process.pid:
                places.setdefault(handle.worker.device, []).append(handle)
        has_gpu = any(place.startswith("pci:") for place in places)
        memory = {k: Memory(*sizes) for k, sizes in (gpu_memory() if has_gpu else {}).items()}
        memory[HOST] = memory[f"{HOST}:0"] = self._host_memory()
        found = []
        for place, handles in places.items():
            device = handles[-1].session_device or handles[-1].plan_device
            assert device
            kind = BOARDS if device.backend == BOARDS else device.kind
            name = device.name
            if place in QUARANTINES:
                name = f"{place.capitalize()} worker"
            elif held := handles[-1].worker.devices:
                name = f"Shards on {', '.join(held)}"
            elif is_host(place) and place != HOST:
                name = f"{name} ({place})"
            workers = [
                WorkerInfo(handle.worker.id, handle.worker.mode, handle in self._generating)
                for handle in handles
            ]
            found.append(Hardware(name, kind, workers, memory.get(place)))
        return found

    def _host_memory(self) -> Memory:
        """What the server and its workers hold, of what the machine or the container allows."""
        used = psutil.Process().memory_info().rss
        for process in (each for handle in self._handles for each in handle.process.processes()):
            with suppress(psutil.Error):  # it has just been replaced
                used += process.memory_info().rss
        return Memory(used, available_mib() << 20)
