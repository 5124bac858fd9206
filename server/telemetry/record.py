"""One record for each request. The answer, metrics, logs, traces and dashboard all read it."""

import socket
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, to_builtins

from duolane.models.errors import DuolaneError
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.execution.dispatcher import Completion

_REPLICA = socket.gethostname()


class Served(Struct, omit_defaults=True, gc=False):
    """How a request was served, as its answer tells it."""

    mode: str
    backend: str
    device: str
    precision: str
    batch_size: int
    reason: str
    deadline_ms: float
    predicted_ms: float
    deadline_met: bool
    replica: str
    receive_ms: float
    preprocess_ms: float
    queue_ms: float
    run_ms: float
    preempted_ms: float
    postprocess_ms: float
    total_ms: float
    fallback: str | None = None
    miss_cause: str | None = None


class Record(Struct, eq=False):
    """One request's times and outcome. It ends with `run` and `served`, or with `error`."""

    id: str
    model: str
    arrived_ns: int  # its first byte
    traceparent: bytes | None = None
    received_ns: int = 0  # its last byte
    ready_ns: int = 0  # its tensors were ready to run
    ended_ns: int = 0
    version: int | None = None  # set once it is chosen, before the body is decoded
    # These two are set once it has been decoded and handed to its model.
    deployment: Deployment | None = None
    rows: int = 0
    run: Completion | None = None
    served: Served | None = None
    error: DuolaneError | None = None


def note_answers(records: Sequence[Record], run: Completion, now_ns: int) -> list[Served]:
    """End the records of requests that ran together. What they share is worked out once."""
    target, allowed_ns, finish_ns = run.target, run.request.allowed_ns, run.admitted.finish_ns
    mode, device, reason = target.worker.mode, target.device, run.admitted.reason
    started_ns, paused_ns, deadline_ms = run.started_ns, run.paused_ns, allowed_ns / 1e6
    run_ms, paused_ms = (
        (run.ended_ns - started_ns - paused_ns) // 1000 / 1000,
        paused_ns // 1000 / 1000,
    )
    after_ms = (now_ns - run.ended_ns) // 1000 / 1000
    earliest_ns = now_ns - allowed_ns if allowed_ns else 0  # one that came before this is late
    all_served = []
    for record in records:
        arrived_ns, received_ns, ready_ns = record.arrived_ns, record.received_ns, record.ready_ns
        served = Served(  # by position, which is much faster than by name
            mode,
            device.backend,
            device.name,
            target.precision,
            run.batch_rows,
            reason,
            deadline_ms,
            (finish_ns - arrived_ns) // 1000 / 1000,
            arrived_ns >= earliest_ns,
            _REPLICA,
            (received_ns - arrived_ns) // 1000 / 1000,
            (ready_ns - received_ns) // 1000 / 1000,
            (started_ns - ready_ns) // 1000 / 1000,
            run_ms,
            paused_ms,
            after_ms,
            (now_ns - arrived_ns) // 1000 / 1000,
            target.fallback,
        )
        if arrived_ns < earliest_ns:
            served.miss_cause = _miss_cause(served, run)
        record.run, record.served, record.ended_ns = run, served, now_ns
        all_served.append(served)
    return all_served


def _miss_cause(served: Served, run: Completion) -> str:
    """The stage that took the most time beyond what it needs."""
    if served.reason == "late":
        return "admitted_late"
    excess_ms = {
        "slow_receive": served.receive_ms,
        "slow_preprocess": served.preprocess_ms,
        "long_queue": served.queue_ms - run.admitted.wait_ns / 1e6,
        "slow_run": served.run_ms
        - run.target.costs.fastest_ns(run.batch_tokens or run.batch_rows) / 1e6,
        "preempted": served.preempted_ms,
        "slow_postprocess": served.postprocess_ms,
    }
    return max(excess_ms, key=excess_ms.__getitem__)


def fields_of(record: Record) -> dict[str, Any]:
    """What a log line or a span says about a request that has ended."""
    fields: dict[str, Any] = {"request_id": record.id, "model": record.model}
    if record.version is not None:
        fields["version"] = record.version
    return fields | (record.error.details if record.error else to_builtins(record.served))
