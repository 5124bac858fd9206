"""The scheduler on a virtual clock, with workers that do nothing but take time."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from duolane.server.scheduling.messages import (
    Action,
    Admitted,
    Displace,
    Expire,
    Pause,
    Reason,
    Request,
    Resume,
    Route,
    Start,
    TooTight,
    Worker,
)
from duolane.server.scheduling.occupancy import QueueLimits
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.sequences import StartStep, StepRoute, TokenSequence, Unpromised
from duolane.server.scheduling.timeline import NEVER

Ending = Literal["answered", "too_tight", "overloaded", "evicted", "expired"]
RunTime = Callable[[Route, int, int], int]  # of a route, for so many rows, starting at this time


@dataclass(frozen=True, slots=True)
class Outcome:
    request: Request
    arrived_ns: int
    ended_ns: int
    ending: Ending
    worker: Worker | None = None
    reason: Reason | None = None
    batch_rows: int = 0
    paused_ns: int = 0

    @property
    def on_time(self) -> bool:
        deadline_ns = self.request.deadline_ns
        return self.ending == "answered" and (deadline_ns is None or self.ended_ns <= deadline_ns)


@dataclass(slots=True)
class Generated:
    """A generation to be simulated, and then what became of it."""

    sequence: TokenSequence
    routes: Sequence[StepRoute]
    refusal: Unpromised | None = None
    tokens_ns: list[int] = field(default_factory=list)  # when each was made


@dataclass(slots=True)
class _Run:
    requests: Sequence[int]
    rows: int
    started_ns: int
    ends_ns: int  # NEVER while paused
    left_ns: int = 0
    step: StartStep | None = None


def as_profiled(route: Route, rows: int, now_ns: int) -> int:
    return route.costs.profiled_ns(rows)


def simulate(
    workers: Sequence[Worker],
    arrivals: Iterable[tuple[int, Request | Generated]],
    run_time: RunTime = as_profiled,
    limits: QueueLimits | None = None,
) -> list[Outcome]:
    """Play `arrivals`, given in order of time, to the end.

    Returns the requests' outcomes, in order of ending. Generations are filled in.
    """
    world = _World(Scheduler(workers, limits), run_time)
    for arrived_ns, request in arrivals:
        world.run_until(arrived_ns)
        if isinstance(request, Generated):
            world.generate(request, arrived_ns)
        else:
            world.arrive(request, arrived_ns)
    world.run_until(NEVER - 1)
    return world.outcomes


class _World:
    def __init__(self, scheduler: Scheduler, run_time: RunTime) -> None:
        self._scheduler = scheduler
        self._run_time = run_time
        self._runs: dict[Worker, _Run] = {}
        self._admitted: dict[int, tuple[Request, int, Reason]] = {}
        self._started_rows: Counter[int] = Counter()  # of the requests that run in pieces
        self._generations: dict[TokenSequence, Generated] = {}
        self._token_ids = count(-1, -1)  # which no prompt has
        self.outcomes: list[Outcome] = []

    def arrive(self, request: Request, now_ns: int) -> None:
        verdict = self._scheduler.submit(request, now_ns)
        if isinstance(verdict, Admitted):
            self._admitted[request.id] = request, now_ns, verdict.reason
        else:
            ending: Ending = "too_tight" if isinstance(verdict, TooTight) else "overloaded"
            self.outcomes.append(Outcome(request, now_ns, now_ns, ending))
        self._poll(now_ns)

    def generate(self, generated: Generated, now_ns: int) -> None:
        generated.refusal = self._scheduler.admit(generated.sequence, generated.routes, now_ns)
        self._generations[generated.sequence] = generated
        self._poll(now_ns)

    def run_until(self, until_ns: int) -> None:
        while True:
            now_ns = min([self._scheduler.wake_ns, *(run.ends_ns for run in self._runs.values())])
            if now_ns > until_ns:
                return
            for worker in [worker for worker, run in self._runs.items() if run.ends_ns == now_ns]:
                self._finish(worker, now_ns)
            self._poll(now_ns)

    def _finish(self, worker: Worker, now_ns: int) -> None:
        run = self._runs.pop(worker)
        if step := run.step:
            self._scheduler.advance(step, [next(self._token_ids) for _ in step.counts], now_ns)
            for sequence in step.sequences:
                if sequence.made_tokens:
                    self._generations[sequence].tokens_ns.append(now_ns)
        paused_ns = self._scheduler.finish(worker, now_ns - run.started_ns, now_ns)
        for id in run.requests:
            request, arrived_ns, reason = self._admitted.pop(id)
            self.outcomes.append(
                Outcome(
                    request, arrived_ns, now_ns, "answered", worker, reason, run.rows, paused_ns
                )
            )

    def _poll(self, now_ns: int) -> None:
        for action in self._scheduler.poll(now_ns):
            self._apply(action, now_ns)

    def _apply(self, action: Action | StartStep, now_ns: int) -> None:
        match action:
            case Start(route, requests, piece_rows):
                rows = piece_rows or sum(self._admitted[id][0].rows for id in requests)
                if piece_rows:
                    [id] = requests
                    self._started_rows[id] += rows
                    if self._started_rows[id] < self._admitted[id][0].rows:
                        requests = ()  # its last piece answers it
                batch = self._scheduler.started(route.worker)
                assert batch
                ends_ns = now_ns + self._run_time(route, batch.size, now_ns)
                self._runs[route.worker] = _Run(requests, rows, now_ns, ends_ns)
            case StartStep(route):
                batch = self._scheduler.started(route.worker)
                assert batch
                ends_ns = now_ns + self._run_time(route, batch.size, now_ns)
                self._runs[route.worker] = _Run((), batch.rows, now_ns, ends_ns, step=action)
            case Pause(worker):
                run = self._runs[worker]
                run.left_ns, run.ends_ns = run.ends_ns - now_ns, NEVER
            case Resume(worker):
                run = self._runs[worker]
                run.ends_ns = now_ns + run.left_ns
            case Expire(id) | Displace(id):
                request, arrived_ns, _ = self._admitted.pop(id)
                ending: Ending = "expired" if isinstance(action, Expire) else "evicted"
                self.outcomes.append(Outcome(request, arrived_ns, now_ns, ending))
