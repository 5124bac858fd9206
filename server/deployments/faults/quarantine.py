"""Runs the requests that may kill a worker in workers that no other caller depends on."""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from math import ceil
from time import monotonic_ns

import msgspec
from msgspec import structs

from duolane.models.errors import DeadlineTooTight, Overloaded, RateLimited, WorkerFailed
from duolane.models.spec import Tensors
from duolane.server.config import Settings
from duolane.server.deployments.instance import Instance
from duolane.server.deployments.leases import Leases
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.residency import Residency
from duolane.server.execution.dispatcher import Completion, Dispatcher, RunTarget, request_ids
from duolane.server.execution.pool import WorkerHandle, WorkerPool
from duolane.server.execution.refusals import as_ms
from duolane.server.execution.watchdog import is_overlong
from duolane.server.execution.workers.faults import Death, Interrupted, Unavailable
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.occupancy import Occupancy, QueueLimits

FALLBACK = (
    "A request from this caller to this model has lately crashed or held up a worker, so its "
    "requests run in a worker of their own: on ONNX Runtime, unless the model is sharded."
)

IDLE_NS = 60_000_000_000  # after which a model leaves the worker, and an empty worker ends
RETRY_AFTER_MS = 1000
POLL_S = 0.02


@dataclass(slots=True)
class _Session:
    loading: asyncio.Task[Instance]
    leases: Leases = field(default_factory=Leases)
    used_ns: int = 0


@dataclass(frozen=True, slots=True)
class _Quarantined:
    model: LoadedModel
    request: Request
    inputs: Tensors
    arrived_ns: int
    digest: bytes  # of the inputs


class _Overran(WorkerFailed):
    pass


class Quarantine:
    """Two spare workers. A run that holds up the first is restarted in the second.

    So an endless run does not block even the same caller's other requests.
    """

    def __init__(
        self,
        pool: WorkerPool,
        dispatcher: Dispatcher,
        residency: Residency,
        limits: QueueLimits,
        settings: Settings,
    ) -> None:
        self._pairs = pool.quarantines
        self._dispatcher = dispatcher
        self._residency = residency
        self._settings = settings
        self._waiting = Occupancy(limits)
        self._sessions: dict[tuple[WorkerHandle, LoadedModel], _Session] = {}
        self.requests = 0

    async def run(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int
    ) -> Completion:
        """As `Dispatcher.run`, for a caller who is among the model's suspects."""
        try:
            return await self._run(model, request, inputs, arrived_ns, is_long=False)
        except (TimeoutError, DeadlineTooTight, Overloaded):
            with suppress(Overloaded):
                self._dispatcher.screen(request, arrived_ns)  # may raise the lanes' 422
            raise Overloaded(
                f"{FALLBACK} That one is busy, or cannot answer in time. Retry later.",
                predicted_ms=as_ms(monotonic_ns() - arrived_ns) + RETRY_AFTER_MS,
                retry_after_ms=RETRY_AFTER_MS,
            ) from None

    async def retry(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int, death: Death
    ) -> Completion:
        """Rerun a request that a worker's death interrupted, to see if it was the cause.

        The run goes ahead even if the deadline passes or the caller disconnects.
        """

        async def run() -> Completion:
            late = structs.replace(request, run_late=True)
            # A request that may have shared its batch is not yet known to be the slow one.
            is_long = death.cause == "overran" and not request.routes[0].is_divisible
            done = await self._run(model, late, inputs, arrived_ns, is_long)
            model.suspects.acquit(request.callers[0], monotonic_ns())
            return done

        running = model.background.start(run())
        await asyncio.wait([running], timeout=seconds_left(request))
        if not running.done() or running.cancelled():
            raise WorkerFailed(f"{Interrupted(death)} The request could not be run again in time.")
        return running.result()

    def release_idle(self) -> None:
        for (handle, model), session in list(self._sessions.items()):
            is_idle = model.why_closed or monotonic_ns() - session.used_ns > IDLE_NS
            is_running = self._dispatcher.current_run(handle.worker)
            if is_idle and session.loading.done() and not (session.leases.count or is_running):
                del self._sessions[handle, model]
                if not _has_failed(session.loading):
                    session.loading.result().unload()
        for handle in {*chain(*self._pairs.values())} - {handle for handle, _ in self._sessions}:
            handle.process.stop_if_empty()

    async def _run(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int, is_long: bool
    ) -> Completion:
        if not self._waiting.has_room(request, tight=False):
            raise Overloaded("The queue is full.", retry_after_ms=RETRY_AFTER_MS)
        self.requests += 1
        self._waiting.add(request)
        try:
            case = _Quarantined(
                model, request, inputs, arrived_ns, await asyncio.to_thread(_digest, inputs)
            )
            first, second = self._pairs[model.facts.shards]
            if not is_long:
                with suppress(_Overran):
                    return await self._run_in(first, case)
            return await self._run_in(second, case)
        finally:
            self._waiting.remove(request)

    async def _run_in(self, handle: WorkerHandle, case: _Quarantined) -> Completion:
        session = self._sessions.get(key := (handle, case.model))
        if session is None or _has_failed(session.loading):
            session = self._sessions[key] = _Session(case.model.background.start(self._load(*key)))
        lease = session.leases.take()
        try:
            while True:
                try:
                    async with asyncio.timeout(seconds_left(case.request)):
                        await self._wait_out_pause(case)
                        instance = await self._wait_for_worker(handle, session, case.model)
                    return await self._run_on(instance, case)
                except Interrupted as trouble:  # while it waited for the model to load
                    if trouble.death.running is None or _has_failed(session.loading):
                        raise WorkerFailed(str(trouble)) from None
                except Unavailable:
                    continue
        finally:
            lease.release()
            session.used_ns = monotonic_ns()

    async def _wait_out_pause(self, case: _Quarantined) -> None:
        suspects, caller = case.model.suspects, case.request.callers[0]
        while True:
            ban_ns = suspects.ban_ns(caller, case.digest, now_ns := monotonic_ns())
            pause_ns, left_s = suspects.pause_ns(caller, now_ns), seconds_left(case.request)
            if ban_ns or (left_s is not None and 0 < pause_ns / 1e9 > left_s):
                what = "These inputs, among others," if ban_ns else "Several requests"
                raise RateLimited(
                    f"{what} from this caller have crashed or hung a worker of this model, so the "
                    "caller is slowed down. Do not send such inputs again.",
                    retry_after_ms=ceil((ban_ns or pause_ns) / 1e6),
                )
            if not pause_ns:
                return
            await asyncio.sleep(pause_ns / 1e9)

    async def _wait_for_worker(
        self, handle: WorkerHandle, session: _Session, model: LoadedModel
    ) -> Instance:
        process = handle.process
        while not (session.loading.done() and process.unstuck.is_set()):
            process.note_needed()
            await asyncio.sleep(POLL_S)
        if model.why_closed:
            raise WorkerFailed(f"{model.label} cannot run. {model.why_closed}")
        instance = session.loading.result()
        await process.until_ready(instance.runner)
        return instance

    async def _run_on(self, instance: Instance, case: _Quarantined) -> Completion:
        model, request, worker = case.model, case.request, instance.handle.worker
        routes, _ = model.routes.for_inputs(case.inputs, model.max_batch)
        usual = routes.targets[0]
        target: RunTarget = replace(
            model.routes.target(
                instance,
                routes.signature,
                usual.is_divisible,
                packing=routes.packing,
                fallback=FALLBACK,
            ),
            worker=structs.replace(worker, mode=request.mode or "throughput"),
            max_rows=1,
        )
        alone = structs.replace(request, id=next(request_ids), routes=[target], alone=True)

        async def run() -> Completion:
            try:
                return await self._dispatcher.run(alone, case.inputs, case.arrived_ns)
            except Interrupted as trouble:
                if trouble.death.cause == "overran":
                    raise _Overran(str(trouble)) from None
                model.suspects.convict(request.callers[0], case.digest, monotonic_ns())
                raise WorkerFailed(f"{trouble} It ran only this request.") from None

        running = model.background.start(run())
        try:
            done = await asyncio.shield(running)
        except asyncio.CancelledError:
            # A started run goes on after a disconnect, so that a crash is still attributed.
            current = self._dispatcher.current_run(worker)
            if not (current and current.tickets[0].request == alone):
                running.cancel()
            raise
        if is_overlong(done.run_ns, usual.costs.profiled_ns(request.size), self._settings):
            model.suspects.note_long_run(request.callers[0], done.ended_ns)
        return done

    async def _load(self, handle: WorkerHandle, model: LoadedModel) -> Instance:
        if model.parts:
            await self._residency.make_room_on(model.parts.bytes_by_device(handle))
            instance = await model.parts.load_in(handle)
            instance.take_costs_of(model.routes.batchers[0])
            return instance
        assert handle.session_device
        await self._residency.make_room(model.facts.file.stat().st_size)
        runner = await handle.process.load(handle.session_device, model.facts.file)
        instance = Instance(handle, handle.session_device, runner)
        instance.take_costs_of(model.throughput[0])
        return instance


def _has_failed(task: asyncio.Task[Instance]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


def seconds_left(request: Request) -> float | None:
    if request.deadline_ns is None or request.run_late:
        return None
    return (request.deadline_ns - monotonic_ns()) / 1e9


def _digest(inputs: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(msgspec.msgpack.encode((name, tensor.shape)))
        if tensor.dtype.hasobject:
            for text in tensor.flat:
                digest.update(msgspec.msgpack.encode(text))
        else:
            digest.update(tensor.ravel().data)
    return digest.digest()
