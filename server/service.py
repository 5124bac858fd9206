"""The one door for inference, whatever the protocol: preprocess, submit, postprocess, report."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from time import monotonic_ns, thread_time_ns
from typing import Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from duolane.models.errors import (
    BadInput,
    DeadlineExceeded,
    DeadlineTooTight,
    DuolaneError,
    Overloaded,
)
from duolane.models.processing.images import ImageReader
from duolane.models.registry import Version
from duolane.models.spec import Tensors
from duolane.server.engine.deployment import Deployment, Routes
from duolane.server.engine.dispatcher import Completion, Dispatcher, request_ids
from duolane.server.engine.lifecycle import Lifecycle
from duolane.server.engine.planner import Planner
from duolane.server.engine.profiling import Profiler
from duolane.server.metrics import Metrics
from duolane.server.scheduling.messages import Mode, Request

Answer = TypeVar("Answer")
Served: TypeAlias = dict[str, Any]

RETIME_AFTER_NS = 30_000_000_000
RETIME_GUESS_AFTER_NS = 1_000_000_000

log = logging.getLogger(__name__)


class Sla(Struct, frozen=True):
    deadline_ms: float | None = None  # None takes the model's default, and 0 is no deadline
    mode: Mode | None = None
    run_late: bool = False
    priority: int = 0
    precision: str | None = None


class Call(Struct, frozen=True):
    """A request, as far as it is known when its last byte has come."""

    id: str
    arrived_ns: int
    received_ns: int
    received_cpu_ns: int  # the event loop's own clock, which a busy machine does not inflate
    version: Version
    deployment: Deployment


class Images(Struct, frozen=True):
    files: Sequence[bytes]


class Service:
    def __init__(
        self,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        planner: Planner,
        metrics: Metrics,
        decoders: Executor,
    ) -> None:
        self._lifecycle = lifecycle
        self._dispatcher = dispatcher
        self._planner = planner
        self._metrics = metrics
        self._decoders = decoders
        self._replica = socket.gethostname()

    def begin(self, id: str, arrived_ns: int, model: str, version: str | None) -> Call:
        """Pass the call to `infer` without awaiting in between, or its version may be gone."""
        found, deployment = self._lifecycle.ready(model, version)
        return Call(id, arrived_ns, monotonic_ns(), thread_time_ns(), found, deployment)

    async def infer(
        self,
        call: Call,
        sla: Sla,
        inputs: Tensors | Images,
        present: Callable[[Tensors], Answer],
    ) -> tuple[Answer, Served]:
        """`present` encodes the outputs. It is called here because the deadline covers it."""
        deployment = call.deployment
        deployment.users += 1
        try:
            _check_precision(sla, deployment)
            decode_ns = thread_time_ns() - call.received_cpu_ns
            if isinstance(inputs, Images):
                inputs, decode_ns = await self._decode(call, sla, inputs)
            ready_ns = monotonic_ns()
            request, routes = self._request(call, sla, inputs, decode_ns)
            done = await self._run(call, request, routes, inputs)
            answer = present(done.outputs)
        except DuolaneError as error:
            self._metrics.failed(call.version.name, error.code)
            deployment.usage.count_failure(monotonic_ns() - call.arrived_ns)
            if isinstance(error, DeadlineTooTight | Overloaded | DeadlineExceeded):
                log.info("Request %s to %s: %s: %s", call.id, deployment.label, error.code, error)
            raise
        finally:
            deployment.users -= 1
        return answer, self._report(call, request, done, ready_ns)

    async def _decode(self, call: Call, sla: Sla, images: Images) -> tuple[Tensors, int]:
        reader, handling = call.deployment.interpreter.images, call.deployment.handling
        size_bytes = max(1, sum(map(len, images.files)))
        # Decoding a picture only to refuse it would take time from those that were admitted.
        if expected_ns := handling.decode_ns(size_bytes, call.received_ns):
            shape = (len(images.files), *reader.shape[1:])
            blank = {reader.input.name: np.broadcast_to(reader.input.dtype.type(0), shape)}
            request, _ = self._request(call, sla, blank, expected_ns, still_ns=expected_ns)
            self._dispatcher.screen(request, call.arrived_ns)
        loop = asyncio.get_running_loop()
        inputs, decode_ns = await loop.run_in_executor(self._decoders, _read, reader, images)
        handling.note_decode(size_bytes, decode_ns, monotonic_ns())
        return inputs, decode_ns

    def _request(
        self, call: Call, sla: Sla, inputs: Tensors, decode_ns: int, still_ns: int = 0
    ) -> tuple[Request, Routes]:
        """`still_ns` is the part of decoding that is yet to be done."""
        deployment = call.deployment
        routes, rows = deployment.route(inputs)
        if sla.mode and all(target.worker.mode != sla.mode for target in routes.targets):
            raise BadInput(f"The {sla.mode} lane cannot run these shapes. Leave `mode` out.")
        deadline_ms = deployment.config.deadline_ms if sla.deadline_ms is None else sla.deadline_ms
        allowed_ns, after_ns = int(deadline_ms * 1e6), deployment.handling.after_ns
        request = Request(
            id=next(request_ids),
            model=deployment.id,
            routes=routes.targets,
            rows=rows,
            size_bytes=sum([tensor.nbytes for tensor in inputs.values()]),
            deadline_ns=call.arrived_ns + allowed_ns - after_ns - still_ns if deadline_ms else None,
            allowed_ns=allowed_ns,
            handling_ns=decode_ns + after_ns,
            mode=sla.mode,
            run_late=sla.run_late,
            priority=sla.priority,
        )
        return request, routes

    async def _run(
        self, call: Call, request: Request, routes: Routes, inputs: Tensors
    ) -> Completion:
        plan = routes.plan
        if plan:
            plan.users += 1
        try:
            done = await self._dispatcher.run(request, inputs, call.arrived_ns)
        except DeadlineTooTight as refusal:
            if refusal.details["fastest_ms"] * 1e6 < 2 * request.allowed_ns:
                self._retime(call.deployment, request, routes, inputs)
            raise
        finally:
            if plan:
                plan.users -= 1
        if done.target.worker.mode == "latency":
            if plan:
                plan.used_ns = done.ended_ns
            elif routes.lacks_plan and done.admitted.reason in ("tight", "pinned"):
                self._planner.want(call.deployment, routes.signature)
        return done

    def _retime(
        self, deployment: Deployment, request: Request, routes: Routes, inputs: Tensors
    ) -> None:
        """After a near miss. If the costs are too high, refused requests will never show it."""
        is_guess = routes.signature not in deployment.samples
        after_ns = RETIME_GUESS_AFTER_NS if is_guess else RETIME_AFTER_NS
        if self._dispatcher.waiting or monotonic_ns() - deployment.timed_ns < after_ns:
            return
        deployment.timed_ns = monotonic_ns()
        targets = [t for t in routes.targets if request.mode in (None, t.worker.mode)]
        fastest = min(targets, key=lambda target: target.costs.fastest_ns(request.rows))

        async def retime() -> None:
            with suppress(DuolaneError):  # the inputs are a caller's, and its plan may be gone
                await Profiler(self._dispatcher, deployment.id).refresh(
                    fastest, inputs, request.rows
                )

        deployment.in_background(retime())

    def _report(self, call: Call, request: Request, done: Completion, ready_ns: int) -> Served:
        now_ns = monotonic_ns()
        total_ns = now_ns - call.arrived_ns
        call.deployment.handling.note_after(now_ns - done.ended_ns)
        call.deployment.usage.count_answer(done, request.rows, call.arrived_ns, ready_ns, now_ns)
        target = done.target
        mode, backend = target.worker.mode, target.device.backend
        on_time = request.deadline_ns is None or total_ns <= request.allowed_ns
        served = {
            "mode": mode,
            "backend": backend,
            "device": target.device.name,
            "precision": call.deployment.spec.precision,
            "batch_size": done.batch_rows,
            "reason": done.admitted.reason,
            "deadline_ms": request.allowed_ns / 1e6,
            "predicted_ms": (done.admitted.finish_ns - call.arrived_ns) // 1000 / 1000,
            "deadline_met": on_time,
            "replica": self._replica,
            "receive_ms": (call.received_ns - call.arrived_ns) // 1000 / 1000,
            "preprocess_ms": (ready_ns - call.received_ns) // 1000 / 1000,
            "queue_ms": (done.started_ns - ready_ns) // 1000 / 1000,
            "run_ms": (done.ended_ns - done.started_ns - done.paused_ns) // 1000 / 1000,
            "preempted_ms": done.paused_ns // 1000 / 1000,
            "postprocess_ms": (now_ns - done.ended_ns) // 1000 / 1000,
            "total_ms": total_ns // 1000 / 1000,
        }
        if target.fallback:
            served["fallback"] = target.fallback
        if not on_time:
            served["miss_cause"] = _miss_cause(served, done)
            _log_miss(call, served)
        name = call.version.name
        self._metrics.answered(name, mode, backend, on_time, total_ns / 1e9, done.batch_rows)
        return served


def _read(reader: ImageReader, images: Images) -> tuple[Tensors, int]:
    started_ns = thread_time_ns()
    return reader.read(images.files), thread_time_ns() - started_ns


def _check_precision(sla: Sla, deployment: Deployment) -> None:
    precision = deployment.spec.precision
    if sla.precision not in (None, "auto", precision):
        raise BadInput(f"This version has no {sla.precision} variant: it runs in {precision}.")


def _miss_cause(served: Served, done: Completion) -> str:
    """The stage that took the most time beyond what it needs."""
    if done.admitted.reason == "late":
        return "admitted_late"
    usual_ms = done.target.costs.fastest_ns(done.batch_rows) / 1e6
    excess_ms = {
        "slow_receive": served["receive_ms"],
        "slow_preprocess": served["preprocess_ms"],
        "long_queue": served["queue_ms"] - done.admitted.wait_ns / 1e6,
        "slow_run": served["run_ms"] - usual_ms,
        "preempted": served["preempted_ms"],
        "slow_postprocess": served["postprocess_ms"],
    }
    return max(excess_ms, key=excess_ms.__getitem__)


def _log_miss(call: Call, served: Served) -> None:
    keys = ("mode", "reason", "batch_size", *(key for key in served if key.endswith("_ms")))
    facts = " ".join(f"{key}={served[key]}" for key in keys)
    label = call.deployment.label
    log.info("Request %s to %s: late: %s: %s", call.id, label, served["miss_cause"], facts)
