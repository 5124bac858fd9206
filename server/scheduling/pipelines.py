"""Admitting a pipeline's steps as one promise, and giving each its share of the time.

`admit` plans all the steps behind the work that is already promised, and reserves their time, which
new requests must leave free. When a step's inputs exist, `release` and `place` turn its reservation
into an ordinary request. That is due once its share of the time that is then left has passed.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from duolane.server.scheduling.crops import Caution, Count
from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.groups import Devices
from duolane.server.scheduling.messages import (
    OverloadCause,
    Refused,
    Request,
    Route,
    TooBusy,
    TooTight,
)
from duolane.server.scheduling.policy import MARGIN, TIGHT_RUNS, Policy, fits_between_steps
from duolane.server.scheduling.reservations import Claim
from duolane.server.scheduling.timeline import GOOD_SHARE, NEVER, Timeline

CAUTIOUS_MARGIN = 0.2

# A step is given up once less than this part is left of what the later ones should take.
SHORTEST_TAIL = 0.5


class Stage(Struct, frozen=True):
    """A step, as it is expected to be."""

    routes: Sequence[Route]  # those that the request's `mode` allows
    size: Count
    after: Sequence[int] = ()  # earlier stages
    handling_ns: int = 0  # to make its inputs
    row_handling_ns: int = 0  # and more for each crop
    is_batched: bool = True  # or else each of its rows is a run of its own


class Outlook(NamedTuple):
    """How hopeful a plan is, about the time of a run and about the number of crops."""

    run_ns: Callable[[Estimator, int], int]
    size: Callable[[Count], int]


_BEST = Outlook(Estimator.least_ns, attrgetter("least"))  # if every doubtful cost is too high
_FASTEST = Outlook(Estimator.fastest_ns, attrgetter("least"))
_USUAL = Outlook(Estimator.usual_ns, attrgetter("usual"))
_HOPEFUL = Outlook(Estimator.predict_ns, attrgetter("least"))
_LIKELY = Outlook(Estimator.predict_ns, attrgetter("usual"))
_CAUTIOUS = Outlook(Estimator.predict_ns, attrgetter("high"))


class Promise(Struct, eq=False):
    """An admitted pipeline."""

    stages: Sequence[Stage]
    deadline_ns: int
    finish_ns: int
    tails_ns: Sequence[int]  # for each stage, the longest path that follows it
    sizes: Sequence[int]  # that were planned for
    reserved: dict[int, tuple[Timeline, Claim]] = {}

    def release(self, stage: int) -> None:
        if found := self.reserved.pop(stage, None):
            found[0].reserved.remove(found[1])

    def release_all(self) -> None:
        for stage in list(self.reserved):
            self.release(stage)


class _Planned(Struct, frozen=True):
    route: Route
    size: int
    cost_ns: int
    finish_ns: int


class PipelinePolicy:
    def __init__(self, devices: Devices, policy: Policy) -> None:
        self._devices, self._timelines = devices, devices.timelines
        self._policy = policy

    def admit(
        self, whole: Request, stages: Sequence[Stage], now_ns: int, caution: Caution
    ) -> Promise | Refused:
        """`whole` has the pipeline's deadline and priority. Its routes and rows are not read."""
        deadline_ns = whole.deadline_ns
        assert deadline_ns is not None
        lines = {}
        usable = [self._with_usable_routes(whole, stage, now_ns) for stage in stages]
        if is_open := all(stage.routes for stage in usable):
            stages = usable
        for stage in stages:
            for route in stage.routes:
                route.costs.age(now_ns)
                lines[route.worker.device] = self._timelines[route.worker.device]
        plan = _plan(stages, _USUAL, now_ns)
        if all(line.is_idle for line in lines.values()):
            # An idle device has nothing better to do, so an even chance is good enough.
            fits = _end_ns(plan) <= deadline_ns or _is_worth_a_trial(stages, deadline_ns, now_ns)
        else:
            is_tight = whole.allowed_ns < TIGHT_RUNS * (_end_ns(plan) - now_ns)
            lines = {name: _as_seen_by(whole, line) for name, line in lines.items()}
            busy_ns = {name: _ahead_ns(line, deadline_ns, now_ns) for name, line in lines.items()}
            is_cautious = caution is Caution.HIGH
            plan = _plan(stages, _CAUTIOUS if is_cautious else _LIKELY, now_ns, busy_ns)
            needed = plan if is_cautious else _plan(stages, _HOPEFUL, now_ns, busy_ns)
            # Crops beyond those that it hopes for are checked once they are known.
            is_hoping = _end_ns(needed) < _end_ns(plan)
            margin = CAUTIOUS_MARGIN if is_cautious else 0 if is_tight or is_hoping else MARGIN
            fits = all(
                self._has_room(whole, needed, *each, margin, now_ns) for each in lines.items()
            )
        fits = fits and is_open
        if not (fits or whole.run_late):
            return self._refusal(whole, stages, _end_ns(plan), now_ns)
        # A step that usually has no crops must still be left the time for one.
        costs_ns = [each.cost_ns or each.route.costs.usual_ns(1) for each in plan]
        tails_ns, sizes = _tails_ns(stages, costs_ns), [each.size for each in plan]
        promise = Promise(stages, deadline_ns, _end_ns(plan), tails_ns, sizes)
        for index, planned in enumerate(plan if fits else ()):
            device = planned.route.worker.device
            line = self._timelines[device].own(device)
            claim = Claim(deadline_ns - promise.tails_ns[index], _kept_ns(stages[index], planned))
            line.reserved.add(claim)
            promise.reserved[index] = line, claim
        return promise

    def place(
        self, promise: Promise, stage: int, request: Request, now_ns: int, runs: int = 1
    ) -> Request:
        """Give a step's request, or one of its `runs`, its own deadline. `release` it first."""
        placed = self._with_share(promise, stage, request, now_ns, runs)
        is_excess = not request.tokens and runs * request.rows > promise.sizes[stage]
        if is_excess and request.continues and self._takes_reserved(placed, now_ns):
            return replace(placed, share_ns=0)  # so much was not promised: it asks as any other
        return placed

    def _takes_reserved(self, request: Request, now_ns: int) -> bool:
        """Whether its only place is in time that is kept for other steps."""
        timelines = self._timelines
        if self._policy.choose(request, timelines, now_ns):
            return False
        if not (choice := self._policy.choose_as_promised(request, timelines, now_ns)):
            return False
        return not timelines[choice[0].route.worker.device].spares_reserved(choice[0], now_ns)

    def _with_share(
        self, promise: Promise, stage: int, request: Request, now_ns: int, runs: int
    ) -> Request:
        deadline_ns, tail_ns = promise.deadline_ns, promise.tails_ns[stage]
        if not tail_ns:
            share_ns = max(1, (deadline_ns - now_ns) // runs)
            return replace(request, deadline_ns=deadline_ns, share_ns=share_ns)
        cost_ns = runs * min([route.costs.usual_ns(request.size) for route in request.routes])
        share_ns = (deadline_ns - now_ns) * cost_ns // (cost_ns + tail_ns)
        last_ns = deadline_ns - int(SHORTEST_TAIL * tail_ns)
        # If its share is not to be had, it takes from the steps that follow.
        for due_ns in (min(now_ns + share_ns, last_ns), deadline_ns - tail_ns, last_ns):
            placed = replace(
                request,
                deadline_ns=due_ns,
                share_ns=max(1, (due_ns - now_ns) // runs),
                grace_ns=last_ns - due_ns,
            )
            if self._policy.choose(placed, self._timelines, now_ns):
                break
        return placed

    def _with_usable_routes(self, whole: Request, stage: Stage, now_ns: int) -> Stage:
        """Only those on which its run would leave generations their pace."""
        routes = self._devices.reach(stage.routes, now_ns)
        if self._devices.pacers:
            run = replace(whole, rows=max(1, stage.size.least) if stage.is_batched else 1)
            routes = [
                r for r in routes if fits_between_steps(run, r, self._timelines[r.worker.device])
            ]
        return stage if len(routes) == len(stage.routes) else replace(stage, routes=routes)

    def _has_room(
        self,
        whole: Request,
        plan: Sequence[_Planned],
        device: str,
        line: Timeline,
        margin: float,
        now_ns: int,
    ) -> bool:
        """Whether the plan's part on one device keeps its deadline, and everyone else's."""
        if not (here := [each for each in plan if each.route.worker.device == device]):
            return True
        deadline_ns, allowed_ns = whole.deadline_ns or NEVER, whole.allowed_ns
        reserve = self._policy.devices[device].reserve(allowed_ns, now_ns)
        if cadence := line.cadence:  # generations take a step after each stretch of other work
            reserve = max(reserve, cadence.step_ns / (cadence.step_ns + max(1, cadence.slack_ns)))
        if _end_ns(here) - now_ns > (deadline_ns - now_ns) * (1 - max(margin, reserve)):
            return False
        share = self._policy.models.share(whole.model, now_ns)
        if share < 1 and line.backlog_ns(now_ns, whole.model, deadline_ns) > share * allowed_ns:
            return False
        work = Claim(deadline_ns, sum([each.cost_ns for each in here]))
        return line.reserved.leave_room(line.claims(now_ns), work, now_ns, 1 - reserve)

    def _refusal(
        self, whole: Request, stages: Sequence[Stage], finish_ns: int, now_ns: int
    ) -> Refused:
        best_ns, fastest_ns, usual_ns = (
            _end_ns(_plan(stages, outlook, 0)) for outlook in (_BEST, _FASTEST, _USUAL)
        )
        allowed_ns = whole.allowed_ns - whole.handling_ns
        cause: OverloadCause = "backlog"
        if best_ns > allowed_ns:
            return TooTight(whole.handling_ns + fastest_ns)
        if fastest_ns > allowed_ns:
            cause = "unmeasured"
        elif usual_ns > allowed_ns:
            cause = "slow"
        elif now_ns + usual_ns > (whole.deadline_ns or NEVER):
            cause = "delayed"
        else:
            self._policy.models.note(whole.model, now_ns)
            self._policy.models.note_refusal(whole.model, now_ns)
        waiting_ns = finish_ns - now_ns - usual_ns
        return TooBusy(cause, finish_ns, max(waiting_ns // 2, usual_ns), usual_ns)


def _plan(
    stages: Sequence[Stage], outlook: Outlook, now_ns: int, busy_ns: Mapping[str, int] | None = None
) -> list[_Planned]:
    """Give each stage the route on which it ends soonest. A device runs one stage at a time."""
    free_ns = {device: now_ns + ns for device, ns in busy_ns.items()} if busy_ns else {}
    plan: list[_Planned] = []
    for stage in stages:
        size, ready_ns, best = outlook.size(stage.size), now_ns, None
        for earlier in stage.after:
            ready_ns = max(ready_ns, plan[earlier].finish_ns)
        ready_ns += stage.handling_ns + size * stage.row_handling_ns
        for route in stage.routes:
            if stage.is_batched and size:
                cost_ns = outlook.run_ns(route.costs, size)
            else:
                cost_ns = size * outlook.run_ns(route.costs, 1)
            finish_ns = max(ready_ns, free_ns.get(route.worker.device, 0)) + cost_ns
            if best is None or finish_ns < best.finish_ns:
                best = _Planned(route, size, cost_ns, finish_ns)
        assert best
        free_ns[best.route.worker.device] = best.finish_ns
        plan.append(best)
    return plan


def _end_ns(plan: Sequence[_Planned]) -> int:
    return max([each.finish_ns for each in plan])


def _tails_ns(stages: Sequence[Stage], costs_ns: Sequence[int]) -> list[int]:
    tails_ns = [0] * len(stages)
    for index in reversed(range(len(stages))):
        stage = stages[index]
        path_ns = stage.handling_ns + stage.size.usual * stage.row_handling_ns + costs_ns[index]
        for earlier in stage.after:
            tails_ns[earlier] = max(tails_ns[earlier], path_ns + tails_ns[index])
    return tails_ns


def _kept_ns(stage: Stage, planned: _Planned) -> int:
    """On a busy device a step shares its run, and on an idle one there is time enough."""
    costs = planned.route.costs
    if stage.is_batched and costs.batched_share < GOOD_SHARE:
        return min(planned.cost_ns, costs.batched_row_ns() * planned.size)
    return planned.cost_ns


def _is_worth_a_trial(stages: Sequence[Stage], deadline_ns: int, now_ns: int) -> bool:
    """Only running the steps can correct a cost that is in doubt."""
    is_in_doubt = any(route.costs.doubt > 1 for stage in stages for route in stage.routes)
    return (
        is_in_doubt
        and _end_ns(_plan(stages, _BEST._replace(size=_USUAL.size), now_ns)) <= deadline_ns
    )


def _ahead_ns(line: Timeline, deadline_ns: int, now_ns: int) -> int:
    """The work on a device that goes before a step with this deadline."""
    ahead_ns = line.backlog_ns(now_ns, due_by_ns=deadline_ns) + line.reserved.due_by_ns(deadline_ns)
    running = line.running
    if running and running.due_ns > deadline_ns and not running.route.worker.pausable:
        ahead_ns += running.left_ns(now_ns)
    return ahead_ns


def _as_seen_by(whole: Request, line: Timeline) -> Timeline:
    """Without the requests whose places its priority could take."""
    if not whole.priority:
        return line
    waiting = [batch for batch in line.batches if batch.started_ns is None]
    tickets = (ticket for batch in waiting for ticket in batch.tickets)
    seen = line.without({t.request.id for t in tickets if whole.outranks(t.request)}, waiting)
    seen.running = line.running
    return seen
