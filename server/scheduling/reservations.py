"""Time on a device that is kept for pipelines' steps whose inputs do not exist yet."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from duolane.server.scheduling.cadence import Kind, Span


class Claim(NamedTuple):
    """Work that must be done by some time."""

    due_ns: int
    cost_ns: int


class Reservations:
    def __init__(self) -> None:
        self.claims: list[Claim] = []  # the earliest first
        self.total_ns = 0
        self.mirror: Reservations | None = None  # those of the joint timeline that it is part of

    def add(self, claim: Claim) -> None:
        insort(self.claims, claim)
        self.total_ns += claim.cost_ns
        if self.mirror:
            self.mirror.add(claim)

    def remove(self, claim: Claim) -> None:
        del self.claims[bisect_left(self.claims, claim)]
        self.total_ns -= claim.cost_ns
        if self.mirror:
            self.mirror.remove(claim)

    def due_by_ns(self, due_ns: int) -> int:
        """The time kept for what is due no later. With equal deadlines, that is nearly all."""
        later = self.claims[bisect_left(self.claims, (due_ns + 1,)) :]
        return self.total_ns - sum([claim.cost_ns for claim in later])

    def among(self, spans: Sequence[Span]) -> list[Span]:
        """These with the kept time, the earliest deadline first."""
        kept = [Span(Kind.PAUSABLE, claim.cost_ns, claim.due_ns) for claim in self.claims]
        return sorted([*spans, *kept], key=lambda span: (span.kind is not Kind.STEP, span.due_ns))

    def leave_room(self, queued: Iterable[Claim], new: Claim, now_ns: int, usable: float) -> bool:
        """Whether all that is due after `new` stays on time, if the earliest deadline goes first.

        Only the `usable` part of the time to each deadline may be planned.
        """
        later = self.claims[bisect_left(self.claims, (new.due_ns + 1,)) :]
        before_ns = self.due_by_ns(new.due_ns) + new.cost_ns
        for due_ns, cost_ns in sorted([*queued, *later]):
            before_ns += cost_ns
            left_ns = due_ns - now_ns
            # What would be late even if it ran now is not saved by refusing others.
            if due_ns > new.due_ns and cost_ns <= left_ns and before_ns > left_ns * usable:
                return False
        return True
