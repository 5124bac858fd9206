"""A sample of single requests, with the facts that decided where each went."""

from collections import deque
from itertools import count, takewhile
from typing import Any

from msgspec import Struct

from duolane.server.dashboard.clock import epoch_ms, ms
from duolane.server.dashboard.offer import Costs, costs_of
from duolane.server.telemetry.record import Record, Served

KEPT_CASES = 500
PER_SECOND = 50
PER_HEAVY_SECOND = 10
LONGEST_MESSAGE = 500


class CaseRun(Struct, frozen=True):
    worker: int
    started_ms: float
    predicted_wait_ms: float


class Case(Struct, frozen=True, omit_defaults=True):
    """It has `served`, `costs` and `run`, or else `error`."""

    number: int
    id: str
    model: str
    version: int
    ended_ms: float
    served: Served | None = None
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
        error, served, run = record.error, record.served, record.run
        sample = (
            self._failed if error else self._late if served and served.miss_cause else self.on_time
        )
        if record.ended_ns < sample.full_until_ns:
            return
        facts: dict[str, Any] = {}
        if error:
            message = str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()
            facts["error"] = {"error": message, "code": error.code, **error.details}
        elif run:
            started_ms, wait_ms = epoch_ms(run.started_ns), ms(run.admitted.wait_ns)
            facts["run"] = CaseRun(run.target.worker.id, started_ms, wait_ms)
            facts["served"], facts["costs"] = served, costs_of(run.request.routes, record.rows)
        number, version, ended_ms = (
            next(self._numbers),
            record.version or 0,
            epoch_ms(record.ended_ns),
        )
        sample.add(
            Case(number, record.id, record.model, version, ended_ms, **facts), record.ended_ns
        )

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
