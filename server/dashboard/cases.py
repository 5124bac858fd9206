"""A sample of single requests, with the facts that decided where each went."""

from collections import deque
from itertools import count, takewhile
from typing import Any

from msgspec import Struct

from duolane.models.errors import DuolaneError
from duolane.server.dashboard.clock import epoch_ms, ms
from duolane.server.dashboard.offer import Costs, costs_of
from duolane.server.execution.dispatcher import Completion
from duolane.server.inference.call import Call
from duolane.server.scheduling.messages import Request
from duolane.server.telemetry.recorder import Served

KEPT_CASES = 500
PER_SECOND = 50
PER_HEAVY_SECOND = 10
LONGEST_MESSAGE = 500


class Run(Struct, frozen=True):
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
    run: Run | None = None
    error: dict[str, Any] | None = None


class Sample:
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
        self.on_time, self._late, self._failed = Sample(), Sample(), Sample()
        self._numbers = count()

    def add_answer(self, call: Call, request: Request, done: Completion, served: Served) -> None:
        sample = self.on_time if served["deadline_met"] else self._late
        if done.ended_ns >= sample.full_until_ns:
            run = Run(done.target.worker.id, epoch_ms(done.started_ns), ms(done.admitted.wait_ns))
            costs = costs_of(request.routes, request.rows)
            ended_ms = epoch_ms(call.arrived_ns) + served["total_ms"]
            case = self._case(call, ended_ms, served=served, costs=costs, run=run)
            sample.add(case, done.ended_ns)

    def add_error(self, call: Call, error: DuolaneError, now_ns: int) -> None:
        if now_ns >= self._failed.full_until_ns:
            message = str(error)[:LONGEST_MESSAGE].encode(errors="replace").decode()
            facts = {"error": message, "code": error.code, **error.details}
            self._failed.add(self._case(call, epoch_ms(now_ns), error=facts), now_ns)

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

    def _case(self, call: Call, ended_ms: float, **facts: Any) -> Case:
        version = call.version
        return Case(next(self._numbers), call.id, version.name, version.number, ended_ms, **facts)
