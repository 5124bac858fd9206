"""The scheduler: events and the time go in, actions come out.

After any event, call `poll` and carry out what it returns. Call it again at `wake_ns`.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from duolane.server.scheduling.demand import Congestion
from duolane.server.scheduling.groups import Devices
from duolane.server.scheduling.messages import (
    Action,
    Admitted,
    Displace,
    Expire,
    OverloadCause,
    Pause,
    Refused,
    Request,
    Resume,
    Route,
    Start,
    TooBusy,
    TooTight,
    Worker,
)
from duolane.server.scheduling.occupancy import Occupancy, QueueLimits
from duolane.server.scheduling.pacer import Pacer
from duolane.server.scheduling.pipelines import PipelinePolicy
from duolane.server.scheduling.policy import (
    PATIENCE_NS,
    Choice,
    Policy,
    allowed_routes,
    fits_between_steps,
    is_tight,
    may_reserve,
    piece_size,
)
from duolane.server.scheduling.sequences import StartStep, StepRoute, TokenSequence, Unpromised
from duolane.server.scheduling.timeline import NEVER, Batch, Slot, Ticket, Timeline

_Decision = tuple[Choice, Sequence[Request], bool]  # with those it displaces, and if it is a trial


class Scheduler:
    def __init__(self, workers: Iterable[Worker], limits: QueueLimits | None = None) -> None:
        self._policy = Policy()
        self._devices = Devices(list(workers), self._policy)
        self._timelines, self._pacers = self._devices.timelines, self._devices.pacers
        self.pipelines = PipelinePolicy(self._devices, self._policy)
        self._congestion = Congestion()
        self._occupancy = Occupancy(limits or QueueLimits())
        self._waiting: dict[int, tuple[Ticket, Batch]] = {}
        self._started: dict[int, Batch] = {}  # by worker
        self._actions: list[Action | StartStep] = []
        self._idle_since_ns = dict.fromkeys(self._timelines, 0)
        self._expiry_ns = NEVER  # no waiting request expires before this
        self.wake_ns = NEVER

    @property
    def waiting(self) -> int:
        return sum(len(ticket.request.callers) for ticket, _ in self._waiting.values())

    @property
    def is_idle(self) -> bool:
        return not (self._started or self._waiting or self._actions or self._pacers)

    def backlog_ns(self, worker: Worker, now_ns: int) -> int:
        """How long the work that is planned on the worker's device should take."""
        return self._timelines[worker.device].backlog_ns(now_ns)

    def slack_ns(self, worker: Worker) -> int:
        """How much other work fits between two steps on the worker's device."""
        cadence = self._timelines[worker.device].cadence
        return cadence.slack_ns if cadence else NEVER

    def submit(self, request: Request, now_ns: int) -> Admitted | Refused:
        """Admit or refuse. An admitted request ends in a Start, Expire, Displace or `cancel`."""
        decision = self._decide(request, now_ns)
        if isinstance(decision, Refused):
            return decision
        (slot, reason), victims, is_trial = decision
        for victim in victims:
            self._actions.append(Displace(victim.id, self._overloaded(victim, "priority", now_ns)))
            self.cancel(victim.id)
        self._policy.note_arrival(request, now_ns)
        route, finish_ns = slot.route, slot.finish_ns
        expires = request.deadline_ns is not None and not (request.run_late or is_trial)
        ticket = Ticket(request, slot.due_ns, expires)
        if request.rows > 1 and (size := piece_size(request, route)):
            if reason == "late" or not may_reserve(request, slot, now_ns):
                ticket, slot = self._next_piece(request, route, size, now_ns)
                later = request.size - ticket.request.size
                finish_ns = slot.finish_ns + route.costs.predict_ns(later)
            else:
                ticket = replace(ticket, piece_size=size)
        batch = self._enqueue(ticket, slot)
        if is_trial:  # a cost that may be far too high must not keep others out while it runs
            batch.cost_ns = route.costs.least_ns(request.size)
        return Admitted(route, reason, slot.wait_ns, finish_ns, is_trial)

    def admit(
        self, sequence: TokenSequence, routes: Sequence[StepRoute], now_ns: int
    ) -> Unpromised | None:
        """Admit a generation on the least busy route that can keep its promises, or refuse it.

        It ends at an end token or its `max_tokens`, or with `end`.
        """
        refusals = []
        for route in sorted(routes, key=lambda route: len(route.sequences)):
            if not self._devices.reach([route.decoding], now_ns):
                refusals.append(Unpromised("others", 0, 0, PATIENCE_NS))
                continue
            device = route.decoding.worker.device
            timeline, demand = self._timelines[device], self._policy.devices[device]
            pacer = self._pacers.get(timeline) or Pacer(timeline, demand)
            if (refusal := pacer.admit(sequence, route, now_ns)) is None:
                self._pacers[timeline] = pacer
                return None
            refusals.append(refusal)
        return min(refusals, key=lambda refusal: (refusal.fastest_ns, refusal.retry_after_ns))

    def end(self, sequence: TokenSequence, now_ns: int) -> None:
        if sequence.route:
            self._pacer(sequence.route.decoding.worker).end(sequence, now_ns)

    def advance(self, step: StartStep, picked: list[int], now_ns: int) -> None:
        """Give a step's sequences their tokens, or none if it failed. Then call `finish`."""
        self._pacer(step.route.worker).advance(step, picked, now_ns)

    def start_if_idle(self, request: Request, now_ns: int) -> Admitted | None:
        """A short cut for `submit` and `poll` on an idle server, for a request of one row.

        If this returns None, it has changed nothing. Otherwise the request has started.
        """
        if request.rows > 1 or not self.is_idle:
            return None
        for route in request.routes:
            route.costs.age(now_ns)
            if route.worker.devices:
                self._devices.join(route.worker, now_ns)
        if (choice := self._policy.choose(request, self._timelines, now_ns)) is None:
            return None
        self._policy.note_arrival(request, now_ns)
        slot, reason = choice
        worker = slot.route.worker
        timeline = self._timelines[worker.device]
        batch = timeline.place(Ticket(request, slot.due_ns, False), slot)
        timeline.take(batch)
        batch.started_ns, self._started[worker.id] = now_ns, batch
        return Admitted(slot.route, reason, 0, slot.finish_ns)

    def screen(self, request: Request, now_ns: int) -> Refused | None:
        """Refuse as `submit` would, but admit nothing: for a request yet to be decoded."""
        decision = self._decide(request, now_ns)
        return decision if isinstance(decision, Refused) else None

    def can_afford(self, request: Request, deployment: int, now_ns: int) -> bool:
        """Whether the request fits on deployment `deployment`, or needs a cheaper precision."""
        routes = self._devices.reach(allowed_routes(request), now_ns)
        if not routes:
            return False
        devices = {route.worker.device for route in routes}
        backlog_ns = min(self._timelines[device].backlog_ns(now_ns) for device in devices)
        if self._choose(request, now_ns)[1] is None:
            # A request that is too bulky by itself says nothing about the others.
            if backlog_ns > min(route.costs.predict_ns(request.size) for route in routes):
                self._congestion.note_miss(deployment, request.allowed_ns, backlog_ns, now_ns)
            return False
        return not self._congestion.covers(deployment, request.allowed_ns, backlog_ns, now_ns)

    def started(self, worker: Worker) -> Batch | None:
        return self._started.get(worker.id)

    def sideline(self, worker: Worker, now_ns: int) -> None:
        """Free the device of a stuck run. Submit nothing to its worker until the run ends."""
        timeline = self._timelines[worker.device]
        if (run := self._started[worker.id]) in timeline.runs:
            self._vacate(run, now_ns)
            if pacer := self._pacers.get(timeline):
                pacer.sideline(run)

    def cancel(self, request: int) -> bool:
        """Remove a request from the queue. False if it was not queued."""
        if request not in self._waiting:
            return False
        batch = self._release(request)
        self._timelines[batch.route.worker.device].remove(batch, (request,))
        return True

    def finish(self, worker: Worker, run_ns: int | None, now_ns: int) -> int:
        """End the worker's batch, and return how long it was paused.

        `run_ns` is by the worker's own clock, or None if the run says nothing about costs.
        """
        batch = self._started.pop(worker.id)
        timeline = self._timelines[worker.device]
        if timeline.running is batch or batch in timeline.runs:
            self._vacate(batch, now_ns)
        elif batch.paused_since_ns is not None:
            timeline.batches.remove(batch)
            self._actions.append(Resume(worker))  # the run ended just as it was paused
        elif pacer := self._pacers.get(timeline):
            pacer.note_end(batch, now_ns)
        if run_ns is not None and (unpaused_ns := run_ns - batch.paused_ns) > 0:
            trip_ns = max(0, batch.ran_ns(now_ns) - unpaused_ns)
            batch.route.costs.observe(batch.size, unpaused_ns, trip_ns, now_ns)
            for route in batch.tickets[0].request.routes:
                if route.worker.device == worker.device and route.costs is not batch.route.costs:
                    route.costs.follow(batch.route.costs, now_ns)
            timeline.reprice()
        return batch.paused_ns

    def forget(self, model: int) -> None:
        self._policy.models.forget(model)
        self._congestion.forget(model)

    def poll(self, now_ns: int) -> list[Action | StartStep]:
        if now_ns > self._expiry_ns:
            self._expire_waiting(now_ns)
        self.wake_ns = NEVER
        if self._devices.joints:
            self._devices.part_idle(now_ns)
        for timeline in self._devices.lines:
            if timeline in self._pacers:
                self._pace(timeline, now_ns)
            while timeline.batches and (batch := timeline.next_up()):
                if not self._advance(timeline, batch, now_ns):
                    break
        if self._waiting:
            self.wake_ns = min(self.wake_ns, self._expiry_ns + 1)
        actions, self._actions = self._actions, []
        return actions

    def _pacer(self, worker: Worker) -> Pacer:
        return self._pacers[self._timelines[worker.device]]

    def _pace(self, timeline: Timeline, now_ns: int) -> None:
        """Give a device that has generations to a step, or else to its first batch."""
        pacer = self._pacers[timeline]
        while not (due := pacer.next_step(now_ns)):
            if pacer.is_idle or not (batch := timeline.next_up()):
                break
            self._advance(timeline, batch, now_ns)
        if due:
            batch, step = due
            timeline.batches.insert(0, batch)
            self._take_device(timeline, batch, now_ns)
            batch.started_ns, self._started[step.route.worker.id] = now_ns, batch
            self._actions.append(step)
        self.wake_ns = min(self.wake_ns, pacer.wake_ns)
        if pacer.is_idle:
            del self._pacers[timeline]

    def _take_device(self, timeline: Timeline, batch: Batch, now_ns: int) -> None:
        for run in timeline.take(batch):
            run.paused_since_ns = now_ns
            self._actions.append(Pause(run.route.worker))

    def _vacate(self, running: Batch, now_ns: int) -> None:
        device = running.route.worker.device
        self._timelines[device].vacate(running)
        self._idle_since_ns[device] = now_ns

    def _choose(self, request: Request, now_ns: int) -> tuple[bool, Choice | None]:
        """Whether the queue has room, and the place on offer."""
        for route in request.routes:
            route.costs.age(now_ns)
        if not (request.continues or self._occupancy.has_room(request, is_tight(request))):
            return False, None
        return True, self._policy.choose(request, self._timelines, now_ns)

    def _decide(self, request: Request, now_ns: int) -> _Decision | Refused:
        if self._devices.joints:
            self._devices.part_idle(now_ns)
        if request.routes[0].worker.devices:
            if not (routes := self._devices.reach(request.routes, now_ns)):
                return self._overloaded(request, "backlog", now_ns)
            request = replace(request, routes=routes)
        has_room, choice = self._choose(request, now_ns)
        if not choice and has_room and request.share_ns:
            choice = self._policy.choose_as_promised(request, self._timelines, now_ns)
        if choice:
            return choice, (), False
        costs, size = [route.costs for route in allowed_routes(request)], request.size
        run_allowed_ns = request.allowed_ns - request.handling_ns
        fastest_ns = min(each.fastest_ns(size) for each in costs)
        is_possible = request.deadline_ns is None or fastest_ns <= run_allowed_ns
        if is_possible and request.priority and (found := self._displace(request, now_ns)):
            return *found, False
        may_wait = request.run_late or (request.continues and request.deadline_ns is None)
        if may_wait and has_room and (late := self._without_blocking(request)).routes:
            return (self._policy.choose_late(late, self._timelines, now_ns), "late"), (), False
        if has_room and (choice := self._policy.choose_trial(request, self._timelines, now_ns)):
            return choice, (), True
        if not is_possible and not request.run_late:
            if min(each.least_ns(size) for each in costs) > run_allowed_ns:
                return TooTight(request.handling_ns + fastest_ns)
            return self._overloaded(request, "unmeasured", now_ns)
        self._policy.note_arrival(request, now_ns)
        self._policy.models.note_refusal(request.model, now_ns)
        cause = self._cause(request, now_ns) if has_room else "queue_full"
        return self._overloaded(request, cause, now_ns)

    def _without_blocking(self, request: Request) -> Request:
        """With only the routes on which its run would break no generation's promise."""
        routes = [
            route
            for route in allowed_routes(request)
            if fits_between_steps(request, route, self._timelines[route.worker.device])
        ]
        return replace(request, routes=routes)

    def _cause(self, request: Request, now_ns: int) -> OverloadCause:
        """Why a request does not fit. Other work is blamed only if it would fit without that."""
        routes = allowed_routes(request)
        run_ns = min(route.costs.usual_ns(request.size) for route in routes)
        if request.deadline_ns is not None and now_ns + run_ns > request.deadline_ns:
            return "slow" if request.handling_ns + run_ns > request.allowed_ns else "delayed"
        batches = (b for route in routes for b in self._timelines[route.worker.device].batches)
        return "timing" if all(b.tickets[0].request.is_probe for b in batches) else "backlog"

    def _displace(self, request: Request, now_ns: int) -> tuple[Choice, list[Request]] | None:
        """Find the fewest lower-priority requests to evict so that this one fits."""

        def choose_without(victims: list[Request]) -> Choice | None:
            if not self._occupancy.has_room(request, is_tight(request), tuple(victims)):
                return None
            ids = {victim.id for victim in victims}
            holders = {self._waiting[id][1] for id in ids}
            trials = {name: line.without(ids, holders) for name, line in self._timelines.items()}
            return self._policy.choose(request, trials, now_ns)

        def first_enough(victims: list[Request], others: list[Request]) -> int:
            def is_enough(last: int) -> bool:
                return choose_without(victims + others[: last + 1]) is not None

            # The first is usually enough, and a trial costs a walk over the whole queue.
            return 0 if is_enough(0) else bisect_left(range(len(others)), True, 1, key=is_enough)

        newest_first = [ticket.request for ticket, _ in reversed(self._waiting.values())]
        others = [other for other in newest_first if request.outranks(other)]
        others.sort(key=_rank, reverse=True)
        victims: list[Request] = []
        while others and (last := first_enough(victims, others)) < len(others):
            victims.append(others[last])
            others = others[:last]
            if choice := choose_without(victims):
                return choice, victims
        return None

    def _overloaded(self, request: Request, cause: OverloadCause, now_ns: int) -> TooBusy:
        backlog_ns, cost_ns = min(
            (
                (
                    self._timelines[route.worker.device].backlog_ns(now_ns),
                    route.costs.predict_ns(request.size),
                )
                for route in allowed_routes(request)
            ),
            key=sum,
        )
        finish_ns = now_ns + backlog_ns + cost_ns
        return TooBusy(cause, finish_ns, max(backlog_ns // 2, cost_ns), cost_ns)

    def _advance(self, timeline: Timeline, batch: Batch, now_ns: int) -> bool:
        """Give the batch its device. False if it waits for more requests."""
        worker = batch.route.worker
        if batch.started_ns is None:
            finish_ns = now_ns + batch.route.costs.usual_ns(batch.size)
            if finish_ns > batch.due_ns:
                # One at a time: each that goes makes the batch shorter for the rest.
                late = [t for t in batch.tickets if t.expires and t.lost_ns < finish_ns]
                if late:
                    self._expire([min(late, key=lambda ticket: ticket.due_ns)])
                    return True
            if len(timeline.batches) == 1 and timeline not in self._pacers:
                idle_since_ns = self._idle_since_ns[worker.device]
                hold_until_ns = self._policy.hold_until_ns(batch, idle_since_ns)
                if now_ns < hold_until_ns:
                    self.wake_ns = min(self.wake_ns, hold_until_ns)
                    return False
        self._take_device(timeline, batch, now_ns)
        if batch.paused_since_ns is not None:
            batch.paused_ns += now_ns - batch.paused_since_ns
            batch.paused_since_ns = None
            self._actions.append(Resume(worker))
        else:
            batch.started_ns = now_ns
            self._started[worker.id] = batch
            requests = [ticket.request.id for ticket in batch.tickets]
            for request in requests:
                self._release(request)
            rows = self._cut_piece(batch, now_ns) if batch.tickets[0].piece_size else 0
            self._actions.append(Start(batch.route, requests, rows))
            if pacer := self._pacers.get(timeline):
                pacer.note_start(batch)
        return True

    def _cut_piece(self, batch: Batch, now_ns: int) -> int:
        """Trim a starting batch to its request's next piece, and requeue the other rows."""
        [ticket], route = batch.tickets, batch.route
        left = ticket.rest or ticket.request
        rows = left.rows_within(ticket.piece_size)
        keeps_promise = ticket.rest is None and now_ns + batch.cost_ns <= ticket.due_ns
        batch.keep([replace(ticket, request=left.part(0, rows))])
        if rows == left.rows:
            return rows
        rest = left.part(rows, left.rows)
        if keeps_promise:
            # It keeps the time that it was admitted with, and once begun it does not expire.
            ticket = replace(ticket, request=rest, expires=False)
            index = self._timelines[route.worker.device].batches.index(batch) + 1
            slot = Slot(route, index, False, 0, 0, 0, ticket.due_ns)
        else:
            ticket, slot = self._next_piece(rest, route, ticket.piece_size, now_ns)
        self._enqueue(ticket, slot)
        return rows

    def _next_piece(
        self, request: Request, route: Route, size: int, now_ns: int
    ) -> tuple[Ticket, Slot]:
        """Place only the next piece of a request that has no reservation."""
        rest = replace(request, routes=[route], deadline_ns=None, alone=True)
        piece = rest.part(0, rest.rows_within(size))
        slot = self._policy.choose_for_piece(piece, self._timelines, now_ns)
        return Ticket(piece, slot.due_ns, False, size, rest), slot

    def _enqueue(self, ticket: Ticket, slot: Slot) -> Batch:
        batch = self._timelines[slot.route.worker.device].place(ticket, slot)
        self._waiting[ticket.request.id] = ticket, batch
        self._occupancy.add(ticket.request)
        if ticket.expires:
            self._expiry_ns = min(self._expiry_ns, _last_start_ns(ticket, batch))
        return batch

    def _expire_waiting(self, now_ns: int) -> None:
        limits = [(_last_start_ns(t, batch), t) for t, batch in self._waiting.values() if t.expires]
        self._expire([ticket for limit_ns, ticket in limits if limit_ns < now_ns])
        self._expiry_ns = min((ns for ns, _ in limits if ns >= now_ns), default=NEVER)

    def _expire(self, tickets: Collection[Ticket]) -> None:
        for ticket in tickets:
            self.cancel(ticket.request.id)
            self._actions.append(Expire(ticket.request.id))

    def _release(self, request: int) -> Batch:
        ticket, batch = self._waiting.pop(request)
        self._occupancy.remove(ticket.request)
        return batch


def _last_start_ns(ticket: Ticket, batch: Batch) -> int:
    return ticket.lost_ns - batch.route.costs.fastest_ns(ticket.request.size)


def _rank(request: Request) -> int:
    return request.priority or NEVER
