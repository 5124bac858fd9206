"""Keeps the models within the host's and each device's memory budget, by evicting and reloading."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from duolane.backends.base import HOST, Device
from duolane.models.errors import DeviceFull, DuolaneError
from duolane.server.background import Signal
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import WorkerPool
from duolane.server.execution.workers.faults import Crowded, Interrupted, Unavailable
from duolane.server.execution.workers.messages import Done
from duolane.server.execution.workers.process import WorkerProcess

Wakes: TypeAlias = dict[WorkerProcess, asyncio.Task[None]]

POLL_S = 0.005
GRACE_S = 0.05  # protects a reloaded model from eviction until its waiters are admitted
CHECK_S = 1  # runs and new plans add to a model's memory, too
MOST_DEATHS = 5  # of workers while they load one model
# When a GPU is full within its budget, as beside another program, this share of its models leaves.
EVICTED_SHARE = 0.25

log = logging.getLogger(__name__)


class Residency:
    """Evicts and reloads models. An evicted one keeps its costs and compiled plans."""

    def __init__(self, pool: WorkerPool, dispatcher: Dispatcher, budget_bytes: int) -> None:
        self._processes = [handle.process for handle in pool.handles]
        self._handles = pool.handles
        self._dispatcher = dispatcher
        self._models: set[LoadedModel] = set()
        self._evicted: WeakSet[LoadedModel] = WeakSet()
        self._arriving: list[LoadedModel] = []
        self._waking: WeakKeyDictionary[LoadedModel, Wakes] = WeakKeyDictionary()
        self._turn = asyncio.Lock()  # room is made, and taken, in the order of asking
        self.budget_bytes = budget_bytes
        self.gpu_budgets = pool.gpu_budgets
        # Devices that are made of cores share the host's budget evenly. Another host gets as much.
        share_bytes = budget_bytes // max(1, len(pool.cpu_devices))
        shares = dict.fromkeys((*pool.cpu_devices, *pool.other_hosts), share_bytes)
        self.device_budgets = {**shares, **pool.gpu_budgets}
        self._relieved_ns: dict[str, int] = {}  # when a full GPU last had models evicted
        self.evictions = 0
        self.gpu_exhaustions = 0
        self.wakes = 0
        self.reload_failed: Signal[[LoadedModel, DuolaneError]] = Signal()
        for process in self._processes:
            process.make_room = self._relieve

    @property
    def held_bytes(self) -> int:
        return sum(process.held_bytes for process in self._processes)

    def held_on(self, device: str) -> int:
        return sum(
            each.process.device_bytes(device) for each in self._handles if device in each.places
        )

    @property
    def in_memory(self) -> list[LoadedModel]:
        return [model for model in self._models if _is_held(model)]

    def forget(self, model: LoadedModel) -> None:
        self._models.discard(model)
        self._waking.pop(model, None)

    def owner(self, runner: int) -> LoadedModel | None:
        owners = (m for m in self._models if any(i.runner == runner for i in m.instances))
        return next(owners, None)

    def held_by(self, process: WorkerProcess) -> list[LoadedModel]:
        """The models in this worker, most recently used first."""
        held = [m for m in self._models if any(process.holds(i.runner) for i in m.instances)]
        return sorted(held, key=lambda model: -model.used_ns)

    async def make_room(self, size_bytes: int = 0) -> None:
        async with self._turn:
            await self._make_room(size_bytes, None)

    async def make_room_on(self, bytes_by_device: Mapping[str, int]) -> None:
        async with self._turn:
            await self._make_room(bytes_by_device.get(HOST, 0), None)
            await self._make_room_on(bytes_by_device, None)

    async def relieve_for_build(self, devices: Sequence[Device], failed_ns: int) -> bool:
        """A build does not say which of its GPUs was full, so models leave each."""
        return any([await self._relieve(device, None, failed_ns) for device in devices])

    async def admit(self, model: LoadedModel) -> None:
        """Start tracking a newly loaded model, evicting others if over budget."""
        async with self._turn:
            await self._make_room(0, model)
            self._models.add(model)

    async def keep_budget(self) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            is_over = (self.held_on(each) > most for each, most in self.device_budgets.items())
            if self.held_bytes > self.budget_bytes or any(is_over):
                async with self._turn:
                    latest = max(self._models, key=lambda m: m.used_ns, default=None)
                    await self._make_room(0, latest)

    def wake(self, model: LoadedModel) -> Wakes:
        """Start reloading the model in each worker that cannot run it, and return the tasks.

        Others may wait for the same tasks: do not cancel them.
        """
        if model.why_closed:
            return {}
        waking = self._waking.setdefault(model, {})
        for process in [process for process, task in waking.items() if task.done()]:
            del waking[process]
        for process in {instance.process for instance in model.instances} - waking.keys():
            if _missing(model, process):
                waking[process] = model.background.start(self._wake(model, process))
        return waking

    async def bring_back(self, model: LoadedModel) -> None:
        """Reload the model and wait for the outcome, except in workers that are stuck."""
        if tasks := [
            task for process, task in self.wake(model).items() if process.unstuck.is_set()
        ]:
            await asyncio.wait(tasks)

    async def evict_if_idle(self, model: LoadedModel, idle_ns: int) -> None:
        async with self._turn:
            is_idle = not model.is_in_use and monotonic_ns() - model.used_ns > idle_ns
            if is_idle and model in self._models and _is_held(model):
                await self._evict(model)

    def is_kept_out(self, model: LoadedModel) -> bool:
        """Whether it could come back only in place of models whose generations are under way."""
        busy = [other for other in self._models if other.is_generating and other is not model]
        instances = [each for other in (model, *busy) for each in other.instances]
        size_bytes = sum(each.process.size_bytes([each.runner]) for each in instances)
        return bool(busy) and not model.is_in_memory and size_bytes > self.budget_bytes

    def wait_ns(self, model: LoadedModel, process: WorkerProcess) -> int:
        """How long until this worker should be able to run the model."""
        return process.wait_ns(_missing(model, process))

    async def _wake(self, model: LoadedModel, process: WorkerProcess) -> None:
        deaths, evictions = set(), 0
        while not model.why_closed and _missing(model, process):
            await process.unstuck.wait()
            for answer in await self._load(model, process):
                if isinstance(answer, Crowded):
                    try:
                        await answer.make_room(evictions)
                        evictions += 1
                    except DeviceFull as error:
                        answer = error
                if isinstance(answer, Interrupted):
                    deaths.add(answer.death)
                can_retry = isinstance(answer, Unavailable) and len(deaths) < MOST_DEATHS
                if isinstance(answer, DuolaneError) and not can_retry:
                    self.reload_failed.emit(model, answer)
                    return

    async def _load(self, model: LoadedModel, process: WorkerProcess) -> list[Done | DuolaneError]:
        async with self._turn:
            absent = [r for r in _missing(model, process) if not process.holds(r)]
            places = next(each.places for each in self._handles if each.process is process)
            wanted = {place: process.device_bytes(place, absent) for place in places}
            await self._make_room(process.size_bytes(absent), model)
            await self._make_room_on(wanted, model)
            if model.why_closed or not process.unstuck.is_set():
                return []
            loads = [process.warm(runner) for runner in _missing(model, process)]
            self._arriving.append(model)
        if model in self._evicted:
            self._evicted.remove(model)
            self.wakes += 1
        try:
            return [await asyncio.shield(load) for load in loads]
        finally:
            asyncio.get_running_loop().call_later(GRACE_S, self._arriving.remove, model)

    async def _make_room(self, size_bytes: int, spared: LoadedModel | None) -> None:
        """Evict until `size_bytes` fit on the host, and every device is within its budget."""
        await self._evict_while(lambda: self.held_bytes + size_bytes > self.budget_bytes, spared)
        await self._make_room_on(dict.fromkeys(self.device_budgets, 0), spared)

    async def _make_room_on(self, wanted: Mapping[str, int], spared: LoadedModel | None) -> None:
        for device in wanted.keys() & self.device_budgets:
            await self._shrink(device, self.device_budgets[device] - wanted[device], spared)

    async def _shrink(self, device: str, most_bytes: int, spared: LoadedModel | None) -> None:
        await self._evict_while(lambda: self.held_on(device) > most_bytes, spared, device)

    async def _relieve(self, device: Device, runner: int | None, failed_ns: int) -> bool:
        """Evict from a GPU that was found full. False if nothing has left it since."""
        gpu = device.hardware
        self.gpu_exhaustions += 1
        async with self._turn:
            if self._relieved_ns.get(gpu, 0) < failed_ns:  # once for all that failed together
                evictions, most_bytes = self.evictions, self.held_on(gpu)
                most_bytes -= int(EVICTED_SHARE * most_bytes) + 1
                await self._shrink(gpu, most_bytes, None if runner is None else self.owner(runner))
                if self.evictions == evictions:
                    return False
                await asyncio.sleep(GRACE_S)  # the other lane's worker frees its part meanwhile
                self._relieved_ns[gpu] = monotonic_ns()
        return True

    async def _evict_while(
        self, is_over: Callable[[], bool], spared: LoadedModel | None, device: str | None = None
    ) -> None:
        """Evict the least recently used, of all or of those on a device, while there are any."""
        while is_over():
            held = [m for m in self._models if m is not spared and _is_held(m, device)]
            held = [model for model in held if not (model.pins.count or model.is_generating)]
            if not held:
                return
            if settled := [m for m in held if m not in self._arriving]:
                await self._evict(min(settled, key=lambda m: (m.is_in_use, m.used_ns)))
            else:
                await asyncio.sleep(POLL_S)

    async def _evict(self, model: LoadedModel) -> None:
        """Let the admitted requests run, then free the model's memory."""
        instances = model.instances
        try:
            for instance in instances:
                instance.process.hold_off(instance.runner)
            while self._dispatcher.queued_runners() & {i.runner for i in instances}:
                await asyncio.sleep(POLL_S)
        finally:
            runners = {instance.runner for instance in instances}
            self._dispatcher.withdraw(lambda route: route.runner in runners, "It was evicted.")
            for instance in instances:
                instance.process.cool(instance.runner)
        self.evictions += 1
        self._evicted.add(model)
        log.debug("%s left memory.", model.label)


def _is_held(model: LoadedModel, device: str | None = None) -> bool:
    instances = (each for each in model.instances if device in (None, *each.handle.places))
    return any(instance.process.holds(instance.runner) for instance in instances)


def _missing(model: LoadedModel, process: WorkerProcess) -> list[int]:
    runners = [instance.runner for instance in model.instances if instance.process is process]
    return [runner for runner in dict.fromkeys(runners) if not process.can_run(runner)]
