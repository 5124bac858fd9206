"""Runs the requests that may kill a worker in one that no other caller depends on."""

import asyncio
import hashlib
from dataclasses import dataclass, replace
from math import ceil
from time import monotonic_ns

import msgspec
from msgspec import structs

from duolane.models.errors import DeadlineTooTight, Overloaded, RateLimited, WorkerFailed
from duolane.models.spec import Tensors
from duolane.server.config import Settings
from duolane.server.engine.dispatcher import Completion, Dispatcher, Target, request_ids
from duolane.server.engine.instance import Instance
from duolane.server.engine.loaded_model import LoadedModel
from duolane.server.engine.refusals import as_ms
from duolane.server.engine.residency import Residency
from duolane.server.engine.watchdog import is_overlong
from duolane.server.engine.workers.faults import Death, Interrupted, Unavailable
from duolane.server.engine.workers.stations import Station
from duolane.server.scheduling.messages import Request
from duolane.server.scheduling.occupancy import Occupancy, QueueLimits

FALLBACK = (
    "A request from this caller to this model has lately crashed or held up a worker, so its "
    "requests run on ONNX Runtime, in a worker of their own."
)

IDLE_NS = 60_000_000_000  # after which a model leaves the worker, and an empty worker ends
RETRY_AFTER_MS = 1000


@dataclass(slots=True)
class _Session:
    loading: asyncio.Task[Instance]
    users: int = 0
    used_ns: int = 0


class Quarantine:
    def __init__(
        self,
        station: Station,
        dispatcher: Dispatcher,
        residency: Residency,
        limits: QueueLimits,
        settings: Settings,
    ) -> None:
        self._station = station
        self._dispatcher = dispatcher
        self._residency = residency
        self._settings = settings
        self._waiting = Occupancy(limits)
        self._sessions: dict[LoadedModel, _Session] = {}
        self.requests = 0

    async def run(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int
    ) -> Completion:
        """As `Dispatcher.run`, for a caller who is among the model's suspects."""
        try:
            return await self._run(model, request, inputs, arrived_ns)
        except (TimeoutError, DeadlineTooTight, Overloaded):
            self._dispatcher.screen(request, arrived_ns)  # a 422 only if the lanes would give it
            raise Overloaded(
                f"{FALLBACK} That one is busy, or cannot answer in time. Retry later.",
                predicted_ms=as_ms(monotonic_ns() - arrived_ns) + RETRY_AFTER_MS,
                retry_after_ms=RETRY_AFTER_MS,
            ) from None

    async def retry(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int, death: Death
    ) -> Completion:
        """For a request that `death` cut short.

        It runs even if its deadline passes or its caller leaves, to show if it was the cause.
        """

        async def run() -> Completion:
            late = structs.replace(request, run_late=True)
            done = await self._run(model, late, inputs, arrived_ns)
            model.suspects.acquit(request.caller, monotonic_ns())
            return done

        running = model.background.start(run())
        await asyncio.wait([running], timeout=seconds_left(request))
        if not running.done() or running.cancelled():
            raise WorkerFailed(f"{Interrupted(death)} The request could not be run again in time.")
        return running.result()

    def release_idle(self) -> None:
        for model, session in list(self._sessions.items()):
            is_idle = model.closed_for or monotonic_ns() - session.used_ns > IDLE_NS
            if is_idle and not session.users and session.loading.done():
                del self._sessions[model]
                if not _has_failed(session.loading):
                    session.loading.result().unload()
        if not self._sessions:
            self._station.process.stop_if_empty()

    async def _run(
        self, model: LoadedModel, request: Request, inputs: Tensors, arrived_ns: int
    ) -> Completion:
        if not self._waiting.has_room(request, tight=False):
            raise Overloaded("The queue is full.", retry_after_ms=RETRY_AFTER_MS)
        session = self._sessions.get(model)
        if session is None or _has_failed(session.loading):
            session = self._sessions[model] = _Session(model.background.start(self._load(model)))
        self.requests += 1
        self._waiting.add(request)
        session.users += 1
        try:
            digest = await asyncio.to_thread(_digest, inputs)
            while True:
                try:
                    async with asyncio.timeout(seconds_left(request)):
                        instance = await self._wait(model, session, request, digest)
                except Interrupted as trouble:
                    if trouble.death.running is None or _has_failed(session.loading):
                        raise WorkerFailed(str(trouble)) from None
                    continue  # another's request ended the worker
                try:
                    return await self._run_on(instance, model, request, inputs, arrived_ns)
                except Interrupted as trouble:
                    model.suspects.convict(request.caller, digest, monotonic_ns())
                    raise WorkerFailed(f"{trouble} It ran only this request.") from None
                except Unavailable:
                    continue
        finally:
            self._waiting.remove(request)
            session.users -= 1
            session.used_ns = monotonic_ns()

    async def _wait(
        self, model: LoadedModel, session: _Session, request: Request, digest: bytes
    ) -> Instance:
        """Until the caller may run, and the worker has the model."""
        while True:
            ban_ns = model.suspects.ban_ns(request.caller, digest, now_ns := monotonic_ns())
            pause_ns, left_s = (
                model.suspects.pause_ns(request.caller, now_ns),
                seconds_left(request),
            )
            if ban_ns or (left_s is not None and 0 < pause_ns / 1e9 > left_s):
                what = "These inputs, among others," if ban_ns else "Several requests"
                raise RateLimited(
                    f"{what} from this caller have crashed or hung a worker of this model, so the "
                    "caller is slowed down. Do not send such inputs again.",
                    retry_after_ms=ceil((ban_ns or pause_ns) / 1e6),
                )
            if not pause_ns:
                break
            await asyncio.sleep(pause_ns / 1e9)
        await asyncio.wait([session.loading])
        if model.closed_for:
            raise WorkerFailed(f"{model.label} cannot run. {model.closed_for}")
        instance = session.loading.result()
        await instance.process.until_ready(instance.runner)
        return instance

    async def _run_on(
        self,
        instance: Instance,
        model: LoadedModel,
        request: Request,
        inputs: Tensors,
        arrived_ns: int,
    ) -> Completion:
        routes, _ = model.route(inputs, model.max_batch)
        usual = routes.targets[0]
        target: Target = replace(
            model.target(instance, routes.signature, usual.is_divisible, fallback=FALLBACK),
            worker=structs.replace(instance.station.worker, mode=request.mode or "throughput"),
            max_rows=1,
        )
        alone = structs.replace(
            request, id=next(request_ids), routes=[target], mode=target.worker.mode, alone=True
        )
        done = await self._dispatcher.run(alone, inputs, arrived_ns)
        if is_overlong(done.run_ns, usual.costs.profiled_ns(request.rows), self._settings):
            model.suspects.note_long_run(request.caller, done.ended_ns)
        return done

    async def _load(self, model: LoadedModel) -> Instance:
        station = self._station
        assert station.onnx_runtime
        await self._residency.make_room(model.file.stat().st_size)
        runner = await station.process.load(station.onnx_runtime, model.file)
        instance = Instance(station, station.onnx_runtime, runner)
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
