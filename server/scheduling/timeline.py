"""The plan for one device: its batches, in the order in which they will run.

Batches are formed when a request is admitted, not when the device falls idle. So the plan that
admission checks is the plan that runs, and with exact costs no promise is broken.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from duolane.server.scheduling.cadence import Cadence, Kind, Span, makes_late
from duolane.server.scheduling.messages import Request, Route
from duolane.server.scheduling.reservations import Claim, Reservations

NEVER = 1 << 62

# A model gains from batching if that cuts a row's cost below this fraction.
GOOD_SHARE = 0.75

# Behind this many batches, one of another shape is likely to be joined before it starts.
LONG_QUEUE = 4


class Ticket(Struct, frozen=True):
    """An admitted request."""

    request: Request
    due_ns: int  # its deadline, or the internal one that stands in for it
    expires: bool  # dropped if it would be late
    piece_size: int = 0  # if it runs in pieces
    rest: Request | None = None  # all the rows that are left, if only `request` has a place

    @property
    def lost_ns(self) -> int:
        """From when its answer is of no use."""
        return self.due_ns + self.request.grace_ns


class Batch:
    def __init__(
        self, route: Route, first: Ticket, queued_behind: bool, kind: Kind | None = None
    ) -> None:
        self.route = route
        self.kind = kind  # of a generation's prompt or step
        self.queued_behind = queued_behind  # the device was busy when it formed
        self.started_ns: int | None = None
        self.paused_ns = 0
        self.paused_since_ns: int | None = None
        self.tickets = [first]
        self.rows, self.size = first.request.rows, first.request.size
        self.due_ns = first.due_ns
        self.cost_ns = route.costs.predict_ns(self.size)

    def keep(self, tickets: list[Ticket]) -> None:
        self.tickets = tickets
        self.rows = sum([ticket.request.rows for ticket in tickets])
        self.size = sum([ticket.request.size for ticket in tickets])
        self.due_ns = min([ticket.due_ns for ticket in tickets], default=NEVER)
        self.cost_ns = self.route.costs.predict_ns(self.size)

    def add(self, ticket: Ticket, added_ns: int) -> None:
        self.tickets.append(ticket)
        self.rows += ticket.request.rows
        self.size += ticket.request.size
        self.due_ns = min(self.due_ns, ticket.due_ns)
        self.cost_ns += added_ns

    @property
    def is_promised(self) -> bool:
        return any(ticket.request.deadline_ns is not None for ticket in self.tickets)

    def has_room(self, rows: int, tokens: int = 0) -> bool:
        return (
            self.started_ns is None
            and self.rows + rows <= self.route.max_rows
            and not (tokens and self.size + tokens > self.route.max_tokens)
            and not (self.tickets[0].request.alone or self.tickets[0].piece_size)
        )

    def ran_ns(self, now_ns: int) -> int:
        if self.started_ns is None:
            return 0
        until_ns = now_ns if self.paused_since_ns is None else self.paused_since_ns
        return until_ns - self.started_ns - self.paused_ns

    def left_ns(self, now_ns: int) -> int:
        if self.started_ns is None:
            return self.cost_ns
        left_ns = self.cost_ns - self.ran_ns(now_ns)
        # The further a run has overshot, the longer it is likely to go on.
        return left_ns if left_ns >= 0 else -left_ns // 2

    def span(self, now_ns: int) -> Span:
        if self.kind:
            return Span(self.kind, self.left_ns(now_ns), self.due_ns)
        return span_of(self.route, self.left_ns(now_ns), self.due_ns, self.tickets[0].piece_size)


def span_of(route: Route, left_ns: int, due_ns: int, piece_size: int) -> Span:
    piece_ns = min(left_ns, route.costs.predict_ns(piece_size)) if piece_size else 0
    return Span(Kind.PAUSABLE if route.worker.pausable else Kind.WHOLE, left_ns, due_ns, piece_ns)


class Slot(Struct, frozen=True):
    """A place in a timeline where a request fits without making another late."""

    route: Route
    index: int
    joins: bool  # the batch at `index`, rather than starting a new one there
    added_ns: int
    wait_ns: int
    finish_ns: int
    due_ns: int


class Timeline:
    is_joint = False  # see groups.py

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.running: Batch | None = None
        self.cadence: Cadence | None = None  # while there are generations on the device
        self.reserved = Reservations()

    @property
    def is_idle(self) -> bool:
        return not (self.batches or self.reserved.claims or self.cadence)

    @property
    def runs(self) -> Sequence[Batch]:
        return (self.running,) if self.running else ()

    def own(self, device: str) -> "Timeline":
        """The timeline that one of its devices has when it is not joint."""
        return self

    def next_up(self) -> Batch | None:
        """The batch that should be given its device now, if it does not have it."""
        return self.batches[0] if self.batches and self.batches[0] is not self.running else None

    def take(self, batch: Batch) -> Sequence[Batch]:
        """Give the batch its device. Returns the runs that must pause for it."""
        paused, self.running = self.running, batch
        return (paused,) if paused else ()

    def vacate(self, run: Batch) -> None:
        self.batches.remove(run)
        self.running = None

    def likely_finish_ns(self, slot: Slot, now_ns: int) -> int:
        """What routes are compared by."""
        return slot.finish_ns

    def can_go_in_turn(self, now_ns: int) -> bool:
        return True

    def claims(self, now_ns: int) -> list[Claim]:
        return [Claim(batch.due_ns, batch.left_ns(now_ns)) for batch in self.batches]

    def spares_reserved(self, slot: Slot, now_ns: int) -> bool:
        """Whether a request can have this slot and leave pipelines the time that they reserved."""
        if slot.finish_ns + self.reserved.due_by_ns(slot.due_ns) > slot.due_ns:
            return False
        new = Claim(slot.due_ns, slot.added_ns)
        return self.reserved.leave_room(self.claims(now_ns), new, now_ns, usable=1)

    def backlog_ns(self, now_ns: int, model: int | None = None, due_by_ns: int = NEVER) -> int:
        total_ns = 0
        for batch in self.batches:
            if batch.due_ns <= due_by_ns and model in (None, batch.tickets[0].request.model):
                total_ns += batch.left_ns(now_ns)
        return total_ns

    def fit(
        self,
        request: Request,
        route: Route,
        due_ns: int,
        now_ns: int,
        *,
        usable: float = 1.0,
        longest_ns: int = NEVER,
        overtakes: bool = False,
    ) -> Slot | None:
        """Find `request` a place from which it finishes by `due_ns`.

        Only the `usable` part of the time to each deadline may be planned. No shared batch grows
        beyond `longest_ns`. A request that `overtakes` goes ahead of the other lane if it can.
        """
        alone_ns = route.costs.predict_ns(request.size)
        index = self.position(route, due_ns)
        if overtakes and (ahead := self.position(route, due_ns, own_lane_only=True)) < index:
            slot = self._check(route, ahead, False, alone_ns, due_ns, now_ns, usable)
            if slot:
                return slot
        gains = route.costs.batched_share < GOOD_SHARE
        last = None if route.max_rows == 1 or request.alone else self._last_waiting(route, index)
        if last is not None and (batch := self.batches[last]).has_room(
            request.rows, request.tokens
        ):
            grown_ns = route.costs.predict_ns(batch.size + request.size)
            added_ns = max(0, grown_ns - batch.cost_ns)
            # A second row can cost a whole run even where the tenth is almost free.
            is_worthwhile = (added_ns < alone_ns or gains) and grown_ns <= longest_ns
            if is_worthwhile and (
                slot := self._check(route, last, True, added_ns, due_ns, now_ns, usable)
            ):
                return slot
        slot = self._check(route, index, False, alone_ns, due_ns, now_ns, usable)
        if slot is None or route.max_rows == 1 or request.alone:
            return slot
        # Under overload, each opening would go to a new batch with no time to grow in, and the
        # device would do a fraction of what it can. So a batch is opened only with room to fill.
        time_ns = (due_ns - now_ns) * usable
        if gains and last is not None and last < index:
            room_ns = min(
                route.costs.predict_ns(route.max_tokens or route.max_rows), longest_ns, time_ns / 2
            )
        else:
            room_ns = time_ns / 4 if index >= LONG_QUEUE else 0
        return slot if slot.wait_ns + room_ns <= time_ns else None

    def spans(self, now_ns: int) -> list[Span]:
        return [batch.span(now_ns) for batch in self.batches]

    def finishes_ns(self, spans: Sequence[Span], now_ns: int) -> list[int]:
        if self.cadence:
            return list(self.cadence.finishes_ns(spans, now_ns))
        return list(accumulate((span.left_ns for span in spans), initial=now_ns))[1:]

    def between_steps(
        self, slot: Slot, piece_size: int, is_promised: bool, now_ns: int, usable: float
    ) -> Slot | None:
        """The slot as generations' steps delay it, or None if a promise would then be broken."""
        assert self.cadence
        spans, index = self.spans(now_ns), slot.index
        left_ns = slot.added_ns + (spans[index].left_ns if slot.joins else 0)
        own = span_of(slot.route, left_ns, slot.due_ns, piece_size)
        if own.blocking_ns > self.cadence.slack_ns:
            return None
        after_ns = self.finishes_ns([*spans[:index], own, *spans[index + slot.joins :]], now_ns)
        finish_ns = after_ns[index] if slot.joins else after_ns.pop(index)
        if is_promised and finish_ns - now_ns > (slot.due_ns - now_ns) * usable:
            return None
        if makes_late(spans, self.finishes_ns(spans, now_ns), after_ns, now_ns, usable):
            return None
        if others_ns := self.cadence.others_ns:  # to pause a step delays other generators' too
            last_ns = self.cadence.start_by_ns + self.cadence.step_ns - others_ns
            passed = zip(spans[index:], after_ns[index:], strict=True)
            if any(span.kind is Kind.STEP and end_ns > last_ns for span, end_ns in passed):
                return None
        return replace(slot, finish_ns=finish_ns)

    def _last_waiting(self, route: Route, index: int) -> int | None:
        """The route's last shared batch that has not started, up to `index`."""
        for i in range(min(index, len(self.batches) - 1), -1, -1):
            batch = self.batches[i]
            if batch.route is route and batch.has_room(0):
                return i
        return None

    def has_time_to_spare(self, now_ns: int) -> bool:
        """Whether all that is planned takes under a quarter of the time that it is allowed.

        Batches without a deadline do not count against that: they can always wait a little longer.
        """
        batched = (batch for batch in self.batches if batch.route.worker.mode == "throughput")
        if all(t.request.deadline_ns is None for batch in batched for t in batch.tickets):
            return True
        return 4 * self.backlog_ns(now_ns) < self.batches[-1].due_ns - now_ns

    def position(self, route: Route, due_ns: int, own_lane_only: bool = False) -> int:
        """Earliest deadline first, but never ahead of a run that cannot give way."""
        worker = route.worker
        for index in range(len(self.batches), 0, -1):
            batch = self.batches[index - 1]
            other = batch.route.worker
            if batch.due_ns <= due_ns and (not own_lane_only or other.mode == worker.mode):
                return index
            if batch.started_ns is not None and (other.id == worker.id or not other.pausable):
                return index
        return 0

    def _check(
        self,
        route: Route,
        index: int,
        joins: bool,
        added_ns: int,
        due_ns: int,
        now_ns: int,
        usable: float,
    ) -> Slot | None:
        wait_ns = 0
        for batch in self.batches[:index]:
            wait_ns += batch.left_ns(now_ns)
        span_ns = wait_ns + added_ns + (self.batches[index].cost_ns if joins else 0)
        if span_ns > (due_ns - now_ns) * usable:
            return None
        # Growing a batch is a choice, so it must leave its members safe even in a bad run.
        if joins:
            bad_finish_ns = now_ns + wait_ns + (span_ns - wait_ns) * route.costs.risk
            if bad_finish_ns > min(due_ns, self.batches[index].due_ns):
                return None
        before_ns = wait_ns
        for batch in self.batches[index:]:
            before_ns += batch.left_ns(now_ns)
            time_left_ns = batch.due_ns - now_ns
            if before_ns + added_ns > time_left_ns * usable:
                # A batch that is late already is not saved by refusing others. It must not grow.
                is_lost = before_ns > time_left_ns and (
                    batch.tickets[0].expires or batch.ran_ns(now_ns) > 2 * batch.cost_ns
                )
                if joins or not is_lost or self.is_joint:  # where it may only seem to be
                    return None
        return Slot(route, index, joins, added_ns, wait_ns, now_ns + span_ns, due_ns)

    def place(self, ticket: Ticket, slot: Slot) -> Batch:
        if slot.joins:
            self.batches[slot.index].add(ticket, slot.added_ns)
        else:
            self.batches.insert(slot.index, Batch(slot.route, ticket, bool(self.batches)))
        return self.batches[slot.index]

    def remove(self, batch: Batch, requests: Collection[int]) -> None:
        batch.keep([ticket for ticket in batch.tickets if ticket.request.id not in requests])
        if not batch.tickets:
            self.batches.remove(batch)

    def without(self, requests: Collection[int], holders: Collection[Batch]) -> "Timeline":
        """A view, to try what would fit if these requests were gone from these batches."""
        trial = Timeline()
        trial.reserved, trial.is_joint = self.reserved, self.is_joint
        trial.cadence = self.cadence
        for batch in self.batches:
            if batch in holders:
                kept = [ticket for ticket in batch.tickets if ticket.request.id not in requests]
                if kept:
                    trial.batches.append(Batch(batch.route, kept[0], batch.queued_behind))
                    trial.batches[-1].keep(kept)
            else:
                trial.batches.append(batch)
        return trial

    def reprice(self) -> None:
        for batch in self.batches:
            if batch.started_ns is None and batch.size:
                batch.cost_ns = batch.route.costs.predict_ns(batch.size)
