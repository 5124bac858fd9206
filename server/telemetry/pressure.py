"""Deadline pressure: one number that tells an autoscaler whether to add replicas."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

WINDOW_NS = 30_000_000_000
KEPT_EVERY_NS = 1_000_000_000

# Tight deadlines are lost well before a device is full. Losing a tenth of them doubles the figure.
MISS_WEIGHT = 10


@dataclass(frozen=True, slots=True)
class Totals:
    """Since the server started."""

    at_ns: int
    busy_ns: Mapping[str, int]  # by device
    requests: int
    crowded_out: int  # those that were refused or late because of other work


class Pressure:
    """The busiest device's share of time in use, raised by the share of requests crowded out.

    Misses alone would make an autoscaler swing: they are zero until it is too late, and zero
    again as soon as a replica is added. Time in use grows with the load, as its rule assumes.
    """

    def __init__(self, started_ns: int) -> None:
        self._history = deque([Totals(started_ns, {}, 0, 0)])

    def read(self, now: Totals) -> float:
        """The pressure over about the last WINDOW_NS, from the totals of earlier calls."""
        history = self._history
        if not now.requests:
            history.clear()  # all work so far was warming up, and must not call for more replicas
        if not history or now.at_ns - history[-1].at_ns >= KEPT_EVERY_NS:
            history.append(now)
        while len(history) > 1 and now.at_ns - history[1].at_ns >= WINDOW_NS:
            history.popleft()
        then = history[0]
        if not (requests := now.requests - then.requests):
            return 0.0
        gains_ns = (ns - then.busy_ns.get(device, 0) for device, ns in now.busy_ns.items())
        busy = min(1.0, max(gains_ns, default=0) / max(now.at_ns - then.at_ns, KEPT_EVERY_NS))
        return busy * (1 + MISS_WEIGHT * (now.crowded_out - then.crowded_out) / requests)
