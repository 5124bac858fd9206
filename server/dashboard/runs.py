"""What each worker ran lately, for the timeline."""

from collections import deque
from collections.abc import Iterator
from itertools import count

from msgspec import Struct

from duolane.server.execution.dispatcher import EndedRun

KEPT_SPANS = 2000

# Runs of one model that end this soon after the first began could not be drawn apart.
SPAN_NS = 15_000_000


class Span(Struct):
    """One run, or several short ones."""

    id: int
    worker: int
    deployment: int
    is_probe: bool  # a warm-up or a timing of the server's own
    started_ns: int
    ended_ns: int = 0
    runs: int = 0
    requests: int = 0
    busy_ns: int = 0
    paused_ns: int = 0
    failed: bool = False


class Spans:
    def __init__(self) -> None:
        self._spans: deque[Span] = deque(maxlen=KEPT_SPANS)
        self._latest: dict[int, Span] = {}  # by worker
        self._ids = count()

    def add(self, run: EndedRun) -> None:
        worker, first = run.target.worker.id, run.requests[0]
        span = self._latest.get(worker)
        if not (
            span and span.deployment == first.model and run.ended_ns - span.started_ns < SPAN_NS
        ):
            span = Span(next(self._ids), worker, first.model, first.is_probe, run.started_ns)
            self._latest[worker] = span
            self._spans.append(span)
        span.ended_ns = run.ended_ns
        span.runs += 1
        span.requests += sum([len(request.callers) for request in run.requests])
        span.busy_ns += run.busy_ns
        span.paused_ns += run.paused_ns
        span.failed |= run.failed

    def __iter__(self) -> Iterator[Span]:
        return iter(self._spans)
