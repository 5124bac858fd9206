"""One record for each request. The answer, metrics, logs, traces and dashboard all read it."""

import socket
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from duolane.models.errors import DuolaneError
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.execution.dispatcher import Completion
from duolane.server.scheduling.messages import Reason
from duolane.server.telemetry.generated import GenerationServed
from duolane.server.telemetry.steps import ServedStep

REPLICA = socket.gethostname()


class Served(Struct, omit_defaults=True, gc=False):
    """How a request was served, as its answer tells it."""

    mode: Annotated[
        str,
        Meta(
            description="The lane: `latency` runs one request at a time, and `throughput` runs "
            "batches."
        ),
    ]
    backend: Annotated[
        str, Meta(description="The engine that ran it: `opencl`, `onnxruntime` or `overlay`.")
    ]
    device: Annotated[str, Meta(description="The name of the device.")]
    precision: Annotated[
        str, Meta(description="That of the model or variant that ran, such as `fp32` or `int8`.")
    ]
    batch_size: Annotated[
        int, Meta(description="The rows in its run, those of other requests included.")
    ]
    reason: Annotated[
        Reason,
        Meta(
            description="Why this lane. `tight`: the deadline left no time for a batch. `slack`: "
            "it "
            "did. `spill`: the throughput lane had a backlog. `pinned`: the request named "
            "the lane. `late`: it fitted neither, and had `on_miss=run`."
        ),
    ]
    deadline_ms: Annotated[float, Meta(description="The deadline that applied, or 0 for none.")]
    predicted_ms: Annotated[
        float, Meta(description="The time that the server expected when it admitted the request.")
    ]
    deadline_met: Annotated[
        bool, Meta(description="Whether the answer was ready in time. True without a deadline.")
    ]
    replica: Annotated[str, Meta(description="The host name of the server that answered.")]
    receive_ms: Annotated[float, Meta(description="From the request's first byte to its last.")]
    preprocess_ms: Annotated[
        float, Meta(description="Parsing the body, and decoding pictures or tokenizing texts.")
    ]
    queue_ms: Annotated[
        float, Meta(description="Waiting for its run, and for any loading of the model.")
    ]
    run_ms: Annotated[float, Meta(description="Running the model.")]
    preempted_ms: Annotated[
        float, Meta(description="How long its run was paused for more urgent requests.")
    ]
    postprocess_ms: Annotated[float, Meta(description="Making the results, and encoding them.")]
    total_ms: Annotated[float, Meta(description="From the request's first byte to the answer.")]
    fallback: Annotated[
        str | None,
        Meta(
            description="Why ONNX Runtime stood in for the lane's usual engine or worker, if it "
            "did."
        ),
    ] = None
    steps: Annotated[
        list[ServedStep] | None,
        Meta(
            description="Only for a pipeline: each step's own record. The other times are then "
            "those of the path that ended last, and the lane is that of its longest step. In "
            "the Open Inference Protocol, whose parameters are flat, this is a string of JSON."
        ),
    ] = None
    miss_cause: Annotated[
        str | None,
        Meta(
            description="Only if it was late: the stage that overran most. `slow_receive`, "
            "`slow_preprocess`, `long_queue`, `slow_run`, `preempted`, "
            "`slow_postprocess`, or `admitted_late` with `on_miss=run`."
        ),
    ] = None


class Record(Struct, eq=False):
    """One request's times and outcome. It ends with `run` and `served`, `generated` or `error`."""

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
    generated: GenerationServed | None = None
    error: DuolaneError | None = None
    steps: list[ServedStep] | None = None  # of a pipeline: those that ended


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
            REPLICA,
            (received_ns - arrived_ns) // 1000 / 1000,
            (ready_ns - received_ns) // 1000 / 1000,
            (started_ns - ready_ns) // 1000 / 1000,
            run_ms,
            paused_ms,
            after_ms,
            (now_ns - arrived_ns) // 1000 / 1000,
            target.fallback,
            record.steps,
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
    served = record.served or record.generated
    return fields | (record.error.details if record.error else to_builtins(served))
