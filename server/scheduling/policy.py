"""Which lane a request gets, and whether a batch waits for more requests."""

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace

from duolane.server.scheduling.demand import DeviceDemand, ModelDemand
from duolane.server.scheduling.messages import Mode, Reason, Request, Route
from duolane.server.scheduling.timeline import LONG_QUEUE, NEVER, Batch, Slot, Timeline, span_of

# A deadline under this many runs is "tight": too short for the preemptible throughput lane.
TIGHT_RUNS = 4

# Relaxed work leaves this much of its time unplanned, for wrong estimates and surprise arrivals.
MARGIN = 0.1

# A request passes a batch that has time to spare, rather than wait for this part of its deadline.
PATIENT_WAIT = 1 / 4
OVERSHOOT = 1 / 4

# A route is wasteful if a row costs this many times more than on another. A smaller gain is
# lost to cache misses when the lanes take turns.
WASTEFUL = 1.2

# A request without a deadline is due after PATIENCE_NS plus STRETCH times the work queued ahead.
# It cannot starve, and however many there are they leave most of the device open to deadlines.
PATIENCE_NS = 1_000_000_000
STRETCH = 4

# A long request runs in pieces of about this length, and other work runs between them. A piece
# that cannot be paused stands in the way of tight requests too, and so is shorter.
PIECE_NS = 100_000_000
UNPAUSABLE_PIECE_NS = 20_000_000

# The share of its deadline that a long request may reserve. Beyond it, each piece queues anew.
LARGEST_RESERVATION = 0.75

# A busy machine cannot confirm a cost, so trials of one are at least this far apart.
TRIAL_GAP_NS = 1_000_000_000

Timelines = Mapping[str, Timeline]
Choice = tuple[Slot, Reason]


def allowed_routes(request: Request) -> list[Route]:
    return [route for route in request.routes if request.mode in (None, route.worker.mode)]


def tight_below_ns(route: Route, size: int) -> float:
    return TIGHT_RUNS * route.speedup * route.costs.profiled_ns(size)


def is_tight(request: Request) -> bool:
    if request.deadline_ns is None:
        return False
    for route in request.routes:
        if route.worker.mode == "throughput":
            return (request.share_ns or request.allowed_ns) < tight_below_ns(route, request.size)
    return True


def piece_size(request: Request, route: Route) -> int:
    """How many of the request's rows, or tokens, run at a time, or 0 for all."""
    if not route.is_divisible or len(request.callers) > 1:
        return 0
    piece_ns = PIECE_NS if route.worker.pausable else UNPAUSABLE_PIECE_NS
    size = route.costs.piece_size(request.size, piece_ns)
    return size if size < request.size else 0


def may_reserve(request: Request, slot: Slot, now_ns: int) -> bool:
    """Whether a long request may reserve time for all its pieces at once."""
    if request.deadline_ns is None:
        return False
    return slot.added_ns <= max(PATIENCE_NS, LARGEST_RESERVATION * (request.deadline_ns - now_ns))


def fits_between_steps(request: Request, route: Route, timeline: Timeline) -> bool:
    """Whether the request's run would leave the device's generations their pace."""
    if timeline.cadence is None:
        return True
    own = span_of(route, route.costs.predict_ns(request.size), NEVER, _pieces(request, route))
    return own.blocking_ns <= timeline.cadence.slack_ns


def _between_steps(request: Request, slot: Slot, timeline: Timeline, now_ns: int) -> Slot | None:
    is_promised, pieces = request.deadline_ns is not None, _pieces(request, slot.route)
    usable = 1 if request.share_ns or is_tight(request) else 1 - MARGIN
    return timeline.between_steps(slot, pieces, is_promised, now_ns, usable)


def _pieces(request: Request, route: Route) -> int:
    return piece_size(request, route) if request.rows > 1 else 0


class Policy:
    def __init__(self) -> None:
        self.devices: defaultdict[str, DeviceDemand] = defaultdict(DeviceDemand)
        self.models = ModelDemand()

    def note_arrival(self, request: Request, now_ns: int) -> None:
        self.models.note(request.model, now_ns)
        if request.deadline_ns is None:
            return
        tight = is_tight(request)
        mode = request.mode or ("latency" if tight else "throughput")
        routes = [route for route in request.routes if route.worker.mode == mode]
        for route in routes:
            demand = self.devices[route.worker.device]
            alone_ns = route.costs.predict_ns(request.size)
            cost_ns = alone_ns if tight else route.costs.batched_row_ns() * request.size
            demand.note(request.allowed_ns, cost_ns // len(routes), now_ns)
            if tight:
                needs_ns = request.handling_ns + route.costs.fastest_ns(request.size)
                demand.note_slack(request.allowed_ns - needs_ns, now_ns)

    def choose(self, request: Request, timelines: Timelines, now_ns: int) -> Choice | None:
        """The lane for `request`, or None if it cannot be promised its deadline."""
        if request.mode is not None:
            overtakes = request.mode == "latency"
            slot = self._best(request, request.mode, timelines, now_ns, overtakes)
            return (slot, "pinned") if slot else None
        tight = is_tight(request)
        if tight and (slot := self._best(request, "latency", timelines, now_ns, overtakes=True)):
            return slot, "tight"
        slack = self._best(request, "throughput", timelines, now_ns)
        if slack is None:
            return None if tight else self._rescue(request, timelines, now_ns)
        if not timelines[slack.route.worker.device].batches:
            return slack, "slack"
        if _waits_for_patient_work(request, slack, timelines, now_ns) and (
            slot := self._best(request, "latency", timelines, now_ns, overtakes=True)
        ):
            return slot, "tight"
        behind = len(timelines[slack.route.worker.device].batches) - slack.index
        has_backlog = behind >= LONG_QUEUE or slack.wait_ns > slack.route.costs.predict_ns(
            request.size
        )
        # Many rows would hold the lane that cannot be paused for too long.
        if has_backlog and not tight and request.rows == 1:
            slot = self._best(request, "latency", timelines, now_ns)
            if slot and (_spill_pays(slack, slot) or _passes_long_run(slack, slot, timelines)):
                return slot, "spill"
        return slack, "slack"

    def choose_as_promised(
        self, request: Request, timelines: Timelines, now_ns: int
    ) -> Choice | None:
        """Any place that makes no queued request late, for a step of an admitted pipeline."""
        if (deadline_ns := request.deadline_ns) is None:
            return None
        slots = []
        for route in allowed_routes(request):
            timeline = timelines[route.worker.device]
            slot = timeline.fit(request, route, deadline_ns, now_ns)
            slot = slot or timeline.fit(replace(request, alone=True), route, deadline_ns, now_ns)
            if slot and timeline.cadence:
                slot = _between_steps(request, slot, timeline, now_ns)
            slots.append(slot)
        if (slot := min(filter(None, slots), key=attrgetter("finish_ns"), default=None)) is None:
            return None
        if request.mode:
            return slot, "pinned"
        return slot, "tight" if slot.route.worker.mode == "latency" else "slack"

    def choose_late(self, request: Request, timelines: Timelines, now_ns: int) -> Slot:
        """A place behind all promised work."""
        slots = []
        for route in allowed_routes(request):
            timeline = timelines[route.worker.device]
            due_ns = _internal_due_ns(request, route, timeline.backlog_ns(now_ns), now_ns)
            due_ns = max([due_ns, *(batch.due_ns for batch in timeline.batches)])
            slots.append(timeline.fit(request, route, due_ns, now_ns))
        return min(filter(None, slots), key=attrgetter("finish_ns"))

    def choose_for_piece(self, piece: Request, timelines: Timelines, now_ns: int) -> Slot:
        """A slot for the next piece of a request with no reservation, queued as if new."""
        [route] = piece.routes
        slot = self._best(piece, route.worker.mode, timelines, now_ns)
        return slot or self.choose_late(piece, timelines, now_ns)

    def choose_trial(self, request: Request, timelines: Timelines, now_ns: int) -> Choice | None:
        """An idle lane where the request may fit after all, since its cost is in doubt."""
        if (deadline_ns := request.deadline_ns) is None:
            return None
        for route in sorted(allowed_routes(request), key=lambda r: r.costs.least_ns(request.size)):
            costs, disturbed_ns, device = route.costs, route.costs.disturbed_ns, route.worker.device
            if (
                costs.doubt > 1
                and now_ns + costs.least_ns(request.size) <= deadline_ns
                and not (timelines[device].batches or timelines[device].cadence)
                and (disturbed_ns is None or now_ns - disturbed_ns > TRIAL_GAP_NS)
            ):
                cost_ns = costs.usual_ns(request.size)
                slot = Slot(route, 0, False, cost_ns, 0, now_ns + cost_ns, deadline_ns)
                if request.mode:
                    return slot, "pinned"
                return slot, "tight" if route.worker.mode == "latency" else "slack"
        return None

    def hold_until_ns(self, batch: Batch, idle_since_ns: int) -> int:
        """Until when the only batch on a device should wait for another member."""
        first = batch.tickets[0].request
        if not (batch.queued_behind and batch.has_room(1, first.tokens // first.rows)):
            return 0
        row_size = first.size // first.rows
        costs = batch.route.costs
        gap_ns = self.models.gap_ns(first.model)
        grown_ns = costs.predict_ns(batch.size + row_size)
        added_ns = grown_ns - batch.cost_ns
        # Waiting saves the next arrival a run of its own, but delays every member.
        spared_ns = costs.predict_ns(row_size) - added_ns - gap_ns
        if spared_ns <= batch.rows * (gap_ns + added_ns):
            return 0
        return min(idle_since_ns + 2 * gap_ns, batch.due_ns - 2 * grown_ns)

    def _rescue(self, request: Request, timelines: Timelines, now_ns: int) -> Choice | None:
        """The latency lane, for a relaxed request that the throughput lane has no room for."""
        slot = self._best(request, "latency", timelines, now_ns)
        if slot is None:
            return None
        device = slot.route.worker.device
        if request.rows > 1 and slot.added_ns > self.devices[device].longest_batch_ns(now_ns):
            return None
        for route in request.routes:
            if route.worker.mode == "throughput" and route.worker.device == device:
                if _is_cheaper(slot.route, route):
                    return slot, "spill"
                # Without time to spare, running it alone costs others their place.
                wastes = slot.added_ns > WASTEFUL * route.costs.batched_row_ns() * request.size
                if wastes and not timelines[device].has_time_to_spare(now_ns):
                    return None
        return slot, "tight"

    def _best(
        self,
        request: Request,
        mode: Mode,
        timelines: Timelines,
        now_ns: int,
        overtakes: bool = False,
    ) -> Slot | None:
        best, best_ns = None, NEVER
        for route in request.routes:
            if route.worker.mode == mode:
                timeline = timelines[route.worker.device]
                slot = self._fit(request, route, timeline, now_ns, overtakes)
                if slot and timeline.cadence:
                    slot = _between_steps(request, slot, timeline, now_ns)
                if slot and timeline.reserved.claims and not timeline.spares_reserved(slot, now_ns):
                    continue
                if slot and (finish_ns := timeline.likely_finish_ns(slot, now_ns)) < best_ns:
                    best, best_ns = slot, finish_ns
        return best

    def _fit(
        self, request: Request, route: Route, timeline: Timeline, now_ns: int, overtakes: bool
    ) -> Slot | None:
        deadline_ns = request.deadline_ns
        if not timeline.batches:
            if deadline_ns is None:
                cost_ns = route.costs.predict_ns(request.size)
                due_ns = now_ns + PATIENCE_NS + STRETCH * cost_ns
                return Slot(route, 0, False, cost_ns, 0, now_ns + cost_ns, due_ns)
            # An idle device has nothing better to do, so an even chance is good enough.
            cost_ns = route.costs.usual_ns(request.size)
            if now_ns + cost_ns > deadline_ns:
                return None
            return Slot(route, 0, False, cost_ns, 0, now_ns + cost_ns, deadline_ns)

        demand = self.devices[route.worker.device]
        longest_ns = NEVER if route.worker.pausable else demand.longest_batch_ns(now_ns)
        if route.worker.devices:  # a group's own tight requests cannot pause it either
            waiting = (
                route.worker.device,
                *(() if route.worker.pausable else route.worker.devices),
            )
            longest_ns = min(self.devices[each].longest_batch_ns(now_ns) for each in waiting)
        if timeline.cadence and not route.worker.pausable:
            longest_ns = min(longest_ns, timeline.cadence.slack_ns)
        if request.rows > 1 and piece_size(request, route):
            request = replace(request, alone=True)

        if deadline_ns is None:
            # Counting only the model's own queue lets a quiet model pass a busy one.
            for model in (request.model, None):
                due_ns = _internal_due_ns(
                    request, route, timeline.backlog_ns(now_ns, model), now_ns
                )
                slot = timeline.fit(
                    request, route, due_ns, now_ns, longest_ns=longest_ns, overtakes=overtakes
                )
                if slot:
                    break
            return slot

        if request.share_ns:  # the margins were kept when its pipeline was admitted
            return timeline.fit(
                request, route, deadline_ns, now_ns, longest_ns=longest_ns, overtakes=overtakes
            )
        tight = is_tight(request)
        if not tight and (share := self.models.share(request.model, now_ns)) < 1:
            own_ns = timeline.backlog_ns(now_ns, request.model, due_by_ns=deadline_ns)
            if own_ns > share * request.allowed_ns:
                return None
        reserve = demand.reserve(request.allowed_ns, now_ns)
        return timeline.fit(
            request,
            route,
            deadline_ns,
            now_ns,
            usable=1 - (reserve if tight else max(reserve, MARGIN)),
            longest_ns=longest_ns,
            overtakes=overtakes,
        )


def _spill_pays(slack: Slot, spill: Slot) -> bool:
    if spill.route.worker.device != slack.route.worker.device:
        # Only an idle one: a queue of relaxed work there would stand in the way of tight arrivals.
        return spill.wait_ns == 0 and spill.finish_ns < slack.finish_ns
    return _is_cheaper(spill.route, slack.route)


def _waits_for_patient_work(
    request: Request, slack: Slot, timelines: Timelines, now_ns: int
) -> bool:
    """Whether one row would spend much of its deadline behind a batch that could as well pause."""
    timeline = timelines[slack.route.worker.device]
    running = timeline.running
    if request.rows > 1 or not (request.allowed_ns and running and running.route.worker.pausable):
        return False
    # A long batch that seems about to end may well go on for a good part of its length.
    wait_ns = slack.wait_ns + OVERSHOOT * running.cost_ns
    return (
        wait_ns > PATIENT_WAIT * request.allowed_ns
        and running.due_ns > slack.due_ns + running.cost_ns
        and timeline.has_time_to_spare(now_ns)
    )


def _passes_long_run(slack: Slot, spill: Slot, timelines: Timelines) -> bool:
    """Whether a short request should spill, to preempt a long run that cannot be split."""
    if slack.wait_ns <= PATIENCE_NS or spill.wait_ns + spill.added_ns >= PIECE_NS:
        return False
    running = timelines[slack.route.worker.device].running
    return running is not None and running.cost_ns > PATIENCE_NS


def _is_cheaper(alone: Route, batched: Route) -> bool:
    relative = alone.relative_cost or alone.costs.fastest_ns(1) / batched.costs.fastest_ns(1)
    return relative * WASTEFUL < batched.costs.batched_share


def _internal_due_ns(request: Request, route: Route, backlog_ns: int, now_ns: int) -> int:
    return now_ns + PATIENCE_NS + STRETCH * (backlog_ns + route.costs.predict_ns(request.size))
