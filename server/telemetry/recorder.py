"""Hands each ended request's record to all that read it: statistics, metrics, log and traces."""

import logging
import re
from collections.abc import Sequence

from duolane.models.errors import DeadlineTooTight, Forbidden, Unauthenticated
from duolane.server.background import Signal
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.telemetry.metrics import MISSES, Metrics
from duolane.server.telemetry.record import Record, fields_of

_ALWAYS_LOGGED = {*MISSES, DeadlineTooTight.code}
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")

log = logging.getLogger("duolane.server.request_log")  # log collectors may filter by this name


class Recorder:
    def __init__(self, index: VersionIndex, metrics: Metrics, logs_all: bool) -> None:
        """Unless it `logs_all`, only late and refused requests are logged."""
        self._index = index
        self._metrics = metrics
        self._logs_all = logs_all
        # For traces and the dashboard. Listeners run on the event loop, and must be quick.
        self.ended: Signal[[Sequence[Record]]] = Signal()

    def log_answers(self, records: Sequence[Record], has_deadline: bool) -> None:
        """Log answers before they are sent, so that a client can always find its line."""
        for record in records if self._logs_all or has_deadline else ():
            if self._logs_all or (record.served and record.served.miss_cause):
                _log(record)

    def answered(self, records: Sequence[Record]) -> None:
        """Record the answers of a group: requests to one version, admitted as one."""
        last = records[-1]
        run, deployment = last.run, last.deployment
        assert run and deployment
        count, arrived_ns, ready_ns = len(records), 0, 0
        for record in records:
            arrived_ns += record.arrived_ns
            ready_ns += record.ready_ns
        deployment.usage.count_answers(
            run, count, count * last.rows, arrived_ns, ready_ns, count * last.ended_ns
        )
        self._metrics.count_answers(run, records)
        if last.steps:
            self._metrics.count_steps(last)
        self.ended.emit(records)

    def generated(self, record: Record) -> None:
        """Record a generation that has ended without an error."""
        assert record.generated
        if self._logs_all or record.generated.miss_cause:
            _log(record)
        self._metrics.count_generation(record.model, record.generated)
        self.ended.emit([record])

    def failed(self, record: Record) -> None:
        assert record.error
        if record.deployment:
            record.deployment.usage.count_failure(record.ended_ns - record.arrived_ns)
        elif isinstance(record.error, Unauthenticated | Forbidden) or (
            record.model not in self._index.models
        ):
            return  # a stranger, or a name that is no model's, must not fill the log or the metrics
        self._metrics.count_steps(record)
        self._metrics.count_error(record.model, record.error.code)
        if self._logs_all or record.error.code in _ALWAYS_LOGGED:
            _log(record)
        self.ended.emit([record])


def _log(record: Record) -> None:
    """The record's fields are also `extra`, which JSON logs show."""
    fields = fields_of(record)
    if error := record.error:
        outcome, text = error.code, str(error)
    else:
        why = "ended_by" if record.generated else "reason"
        keys = ("mode", why, "batch_size", *(k for k in fields if k.endswith(("_tokens", "_ms"))))
        outcome, text = "on_time", " ".join(f"{key}={fields[key]}" for key in keys)
        if cause := fields.get("miss_cause"):
            outcome, text = "late", f"{cause}: {text}"
    fields["outcome"] = outcome
    if record.traceparent and (parent := _TRACEPARENT.match(record.traceparent)):
        fields["trace_id"] = parent[1].decode()
    to = record.model if record.version is None else f"{record.model} version {record.version}"
    log.info("Request %s to %s: %s: %s", record.id, to, outcome, text, extra=fields)
