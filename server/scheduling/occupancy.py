"""Limits on the queue's length and bytes."""

from dataclasses import dataclass
from math import ceil

from duolane.server.scheduling.messages import Request

# One model's relaxed requests stop at this many times the room that is still free.
HELD_PER_FREE = 3


@dataclass(frozen=True, slots=True)
class QueueLimits:
    requests: int = 1024
    size_bytes: int = 1 << 30


class Occupancy:
    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._total = 0
        self._by_model: dict[int, int] = {}
        self._unit_bytes = limits.size_bytes / limits.requests

    def has_room(self, request: Request, tight: bool, freed: tuple[Request, ...] = ()) -> bool:
        """Relaxed work never fills the queue, so tight requests and other models still get in."""
        total, held = self._total, self._by_model.get(request.model, 0)
        for other in freed:
            total -= self._weight(other)
            held -= self._weight(other) if other.model == request.model else 0
        free = self._limits.requests - total
        if total and self._weight(request) > free:
            return False
        others = len(request.callers) - 1  # the last of a group must pass too
        return tight or held + others < HELD_PER_FREE * (free - others)

    def add(self, request: Request) -> None:
        weight = self._weight(request)
        self._total += weight
        self._by_model[request.model] = self._by_model.get(request.model, 0) + weight

    def remove(self, request: Request) -> None:
        weight = self._weight(request)
        self._total -= weight
        if held := self._by_model.pop(request.model) - weight:
            self._by_model[request.model] = held

    def _weight(self, request: Request) -> int:
        """The queue slots that a request takes. A large one takes several, which bounds bytes."""
        return max(ceil(request.size_bytes / self._unit_bytes), len(request.callers))
