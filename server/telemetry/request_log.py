"""A request's line in the log. Its facts are also `extra`, which JSON logs show as fields."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from duolane.models.errors import DuolaneError
from duolane.server.inference.call import Call

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")

log = logging.getLogger(__name__)


class Subject(Struct, frozen=True):
    """The request that a log line or a span is about."""

    id: str
    arrived_ns: int
    model: str
    version: int | None  # None if it was turned away before it could be scheduled
    traceparent: bytes | None

    @classmethod
    def of(cls, call: Call) -> "Subject":
        version = call.version
        return cls(call.id, call.arrived_ns, version.name, version.number, call.traceparent)

    @property
    def facts(self) -> dict[str, Any]:
        facts = {"request_id": self.id, "model": self.model}
        return facts if self.version is None else facts | {"version": self.version}


def log_answer(subject: Subject, served: Mapping[str, Any]) -> None:
    keys = ("mode", "reason", "batch_size", *(key for key in served if key.endswith("_ms")))
    text = " ".join(f"{key}={served[key]}" for key in keys)
    if served["deadline_met"]:
        _log(subject, "on_time", text, served)
    else:
        _log(subject, "late", f"{served['miss_cause']}: {text}", served)


def log_failure(subject: Subject, error: DuolaneError) -> None:
    _log(subject, error.code, str(error), error.details)


def _log(subject: Subject, outcome: str, text: str, facts: Mapping[str, Any]) -> None:
    fields = {**subject.facts, "outcome": outcome, **facts}
    if subject.traceparent and (parent := _TRACEPARENT.match(subject.traceparent)):
        fields["trace_id"] = parent[1].decode()
    to = subject.model if subject.version is None else f"{subject.model} version {subject.version}"
    log.info("Request %s to %s: %s: %s", subject.id, to, outcome, text, extra=fields)
