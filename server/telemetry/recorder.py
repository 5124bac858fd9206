"""How a request was served: for its answer, the metrics and the log."""

import socket
from time import monotonic_ns
from typing import Any, Protocol, TypeAlias
from weakref import WeakSet

from duolane.models.errors import DeadlineTooTight, DuolaneError, Forbidden, Unauthenticated
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call
from duolane.server.scheduling.messages import Request
from duolane.server.telemetry.metrics import MISSES, Metrics
from duolane.server.telemetry.request_log import Subject, log_answer, log_failure

Served: TypeAlias = dict[str, Any]

_LOGGED = {*MISSES, DeadlineTooTight.code}


class Watcher(Protocol):
    """Hears of every request's end, on the event loop, and so must be quick."""

    def answered(self, call: Call, request: Request, done: Completion, served: Served) -> None: ...
    def failed(self, call: Call, error: DuolaneError) -> None: ...


class Tracer(Protocol):
    def answered(self, subject: Subject, call: Call, done: Completion, served: Served) -> None: ...
    def failed(self, subject: Subject, error: DuolaneError) -> None: ...


class Reporter:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._lanes = metrics.lanes
        self._replica = socket.gethostname()
        self._reported: WeakSet[DuolaneError] = WeakSet()
        self.watchers: list[Watcher] = []
        self.tracer: Tracer | None = None
        self.logs_all = False  # and not only the misses

    def failed(self, call: Call, error: DuolaneError) -> None:
        self._reported.add(error)
        self._report_failure(Subject.of(call), error)
        call.deployment.usage.count_failure(monotonic_ns() - call.arrived_ns)
        for watcher in self.watchers:
            watcher.failed(call, error)

    def turned_away(
        self, id: str, arrived_ns: int, model: str, traceparent: bytes | None, error: DuolaneError
    ) -> None:
        """For a protocol to call with any error of inference, as many never reach `failed`.

        A stranger, or a name that is no model's, must not fill the log or a model's figures.
        """
        is_stranger = isinstance(error, Unauthenticated | Forbidden)
        if error not in self._reported and not is_stranger and model in self._metrics.models():
            self._report_failure(Subject(id, arrived_ns, model, None, traceparent), error)
        # Its frames hold the error itself, so the request's body and its model would stay in
        # memory until the garbage collector came.
        error.__traceback__ = error.__cause__ = error.__context__ = None

    def _report_failure(self, subject: Subject, error: DuolaneError) -> None:
        self._metrics.failed(subject.model, error.code)
        if self.logs_all or error.code in _LOGGED:
            log_failure(subject, error)
        if self.tracer:
            self.tracer.failed(subject, error)

    def answered(self, call: Call, request: Request, done: Completion, ready_ns: int) -> Served:
        now_ns, arrived_ns, deployment = monotonic_ns(), call.arrived_ns, call.deployment
        target, admitted, ended_ns, paused_ns = (
            done.target,
            done.admitted,
            done.ended_ns,
            done.paused_ns,
        )
        deployment.handling.answering.note(request.size_bytes, now_ns - ended_ns, now_ns)
        deployment.usage.count_answer(done, request.rows, arrived_ns, ready_ns, now_ns)
        total_ns = now_ns - arrived_ns
        queue_ns = done.started_ns - ready_ns
        run_ns = ended_ns - done.started_ns - paused_ns
        lane = _, mode, backend = call.version.name, target.worker.mode, target.device.backend
        on_time = request.deadline_ns is None or total_ns <= request.allowed_ns
        served = {
            "mode": mode,
            "backend": backend,
            "device": target.device.name,
            "precision": target.precision,
            "batch_size": done.batch_rows,
            "reason": admitted.reason,
            "deadline_ms": request.allowed_ns / 1e6,
            "predicted_ms": (admitted.finish_ns - arrived_ns) // 1000 / 1000,
            "deadline_met": on_time,
            "replica": self._replica,
            "receive_ms": (call.received_ns - arrived_ns) // 1000 / 1000,
            "preprocess_ms": (ready_ns - call.received_ns) // 1000 / 1000,
            "queue_ms": queue_ns // 1000 / 1000,
            "run_ms": run_ns // 1000 / 1000,
            "preempted_ms": paused_ns // 1000 / 1000,
            "postprocess_ms": (now_ns - ended_ns) // 1000 / 1000,
            "total_ms": total_ns // 1000 / 1000,
        }
        if target.fallback:
            served["fallback"] = target.fallback
        ratio = (ended_ns - ready_ns) / (admitted.finish_ns - ready_ns or 1)
        counts = self._lanes[lane]
        counts.observe(total_ns, queue_ns, run_ns, done.batch_rows, ratio)
        counts.precisions[target.precision] += 1
        if not on_time:
            served["miss_cause"] = cause = _miss_cause(served, done)
            self._metrics.late(lane, cause, total_ns - queue_ns - paused_ns <= request.allowed_ns)
        if self.logs_all or not on_time:
            log_answer(Subject.of(call), served)
        if self.tracer:
            self.tracer.answered(Subject.of(call), call, done, served)
        for watcher in self.watchers:
            watcher.answered(call, request, done, served)
        return served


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
