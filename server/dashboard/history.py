"""The dashboard's record of recent requests and runs.

Under heavy traffic it stops recording while no page is open, since that would slow the server.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from duolane.server.dashboard.offer import Costs, costs_of
from duolane.server.dashboard.seconds import Seconds
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.execution.dispatcher import Dispatcher, EndedRun
from duolane.server.execution.refusals import as_ms
from duolane.server.telemetry.generated import GenerationServed
from duolane.server.telemetry.record import Record, Served
from duolane.server.telemetry.recorder import Recorder

# Fixed once, so that the history stays in order when the system's clock is set.
_OFFSET_NS = time.time_ns() - time.monotonic_ns()

KEPT_CASES = 500
PER_SECOND = 50
PER_HEAVY_SECOND = 10
LONGEST_MESSAGE = 500

KEPT_SPANS = 2000

# Runs of one model that end this soon after the first began could not be drawn apart.
SPAN_NS = 15_000_000

# With fewer requests a second than this, recording costs well under a hundredth of a core.
HEAVY = 1000
BUSY_SHARE = 0.9
WATCHED_NS = 10_000_000_000
REST_S = 60


def epoch_ms(monotonic_ns: int) -> float:
    return (monotonic_ns + _OFFSET_NS) // 1000 / 1000


def monotonic_ns_of(epoch_ms: float) -> int:
    return int(epoch_ms * 1e6) - _OFFSET_NS


class CaseRun(Struct, frozen=True):
    worker: int
    started_ms: float
    predicted_wait_ms: float


class Case(Struct, frozen=True, omit_defaults=True):
    """One request's details. It has `served`, `costs` and `run` unless it generated, or `error`."""

    number: int
    id: str
    model: str
    version: int | None  # None if it failed before one was chosen
    ended_ms: float
    served: Served | GenerationServed | None = None
    costs: Costs | None = None
    run: CaseRun | None = None
    error: dict[str, Any] | None = None


class CaseSample:
    """All requests up to a rate, and beyond that some that are evenly spread in time."""

    def __init__(self) -> None:
        self.cases: deque[Case] = deque(maxlen=KEPT_CASES)
        self.full_until_ns = 0
        self.per_second = PER_SECOND

    def add(self, case: Case, now_ns: int) -> None:
        self.cases.append(case)
        self.full_until_ns = max(self.full_until_ns, now_ns - 10**9) + 10**9 // self.per_second


class Cases:
    """Each outcome has a sample of its own, so that a flood of one kind does not hide another."""

    def __init__(self) -> None:
        self.on_time, self._late, self._failed = CaseSample(), CaseSample(), CaseSample()
        self._numbers = count()

    def add(self, record: Record) -> None:
        error, served, run = record.error, record.served or record.generated, record.run
        sample = (
            self._failed if error else self._late if served and served.miss_cause else self.on_time
        )
        if record.ended_ns < sample.full_until_ns:
            return
        facts: dict[str, Any] = {}
        if error:
            message = str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()
            facts["error"] = {"error": message, "code": error.code, **error.details}
        elif record.generated:
            facts["served"] = served
        elif run:
            started_ms, wait_ms = epoch_ms(run.started_ns), as_ms(run.admitted.wait_ns)
            facts["run"] = CaseRun(run.target.worker.id, started_ms, wait_ms)
            facts["served"] = served
            if not record.steps:
                facts["costs"] = costs_of(run.request.routes, run.request.tokens or record.rows)
        number, ended_ms = next(self._numbers), epoch_ms(record.ended_ns)
        case = Case(number, record.id, record.model, record.version, ended_ms, **facts)
        sample.add(case, record.ended_ns)

    def forget(self, model: str) -> None:
        for sample in (self.on_time, self._late, self._failed):
            others = (case for case in sample.cases if case.model != model)
            sample.cases = deque(others, maxlen=KEPT_CASES)

    def since(self, since_ms: float) -> list[Case]:
        """The oldest first."""
        found: list[Case] = []
        for sample in (self.on_time, self._late, self._failed):
            found += takewhile(lambda case: case.ended_ms > since_ms, reversed(sample.cases))
        return sorted(found, key=lambda case: case.number)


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


class History:
    def __init__(self, recorder: Recorder, dispatcher: Dispatcher, index: VersionIndex) -> None:
        self.seconds = Seconds()
        self.runs = Spans()
        self.cases = Cases()
        self.started_ms = epoch_ms(monotonic_ns())
        self._recorder = recorder
        self._dispatcher = dispatcher
        self._models = index.models
        self._loop = asyncio.get_running_loop()
        self._watched_until_ns = 0
        self._busy_until_ns = 0
        index.model_deleted.connect(self._forget)
        self._listen()

    @property
    def waiting(self) -> int:
        return self._dispatcher.waiting

    @property
    def is_busy(self) -> bool:
        return monotonic_ns() < self._busy_until_ns

    def look(self) -> None:
        """Note that a dashboard is open, so that recording goes on even under heavy load."""
        self._watched_until_ns = monotonic_ns() + WATCHED_NS
        if self._add_requests not in self._recorder.ended.listeners:
            self._timer.cancel()
            self._listen()

    def _add_requests(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.error:
                self.seconds.count_error(record.model, record.error.code)
            elif served := record.served or record.generated:
                self.seconds.count_answer(record.model, served)
            self.cases.add(record)

    def _add_run(self, run: EndedRun) -> None:
        self.seconds.count_run(run.target.worker.id, run.busy_ns)
        self.runs.add(run)

    def _forget(self, model: str) -> None:
        self.seconds.forget(model)
        self.cases.forget(model)

    def _listen(self) -> None:
        self._recorder.ended.connect(self._add_requests)
        self._dispatcher.run_ended.connect(self._add_run)
        self._open_second(epoch_ms(monotonic_ns()))

    def _open_second(self, now_ms: float) -> None:
        # It ends in the middle of the clock's next, so that jitter leaves no gap in a chart.
        wait_s = 1.5 - now_ms / 1000 % 1
        self._timer: asyncio.TimerHandle = self._loop.call_later(wait_s, self._close_second, now_ms)

    def _close_second(self, opened_ms: float) -> None:
        now_ns = monotonic_ns()
        second = self.seconds.close(opened_ms, epoch_ms(now_ns))
        for model in [name for name in second.models if name not in self._models]:
            self._forget(model)  # these requests ended after it was deleted
        is_heavy = second.requests >= HEAVY
        self.cases.on_time.per_second = PER_HEAVY_SECOND if is_heavy else PER_SECOND
        if is_heavy or sum(second.busy_ms.values()) > BUSY_SHARE * second.length_ms:
            self._busy_until_ns = now_ns + WATCHED_NS
        if now_ns < self._watched_until_ns or not is_heavy:
            self._open_second(second.ended_ms)
            return
        self._recorder.ended.disconnect(self._add_requests)
        self._dispatcher.run_ended.disconnect(self._add_run)
        self._timer = self._loop.call_later(REST_S, self._listen)
