"""How many crops to expect of a picture, and how cautious a pipeline's admission must be."""

from collections import deque
from enum import Enum
from typing import NamedTuple

from duolane.server.scheduling.messages import Refused, TooBusy

# The part of a pipeline's device time, spent on requests that then miss, that calls for caution.
MUCH_WASTE = 0.02
LATE_WASTE = 0.25  # of a late answer's time. It may still be of use, and says little about crops
WASTE_MEMORY = 256  # requests
FEWEST_REQUESTS = 128

# With this part of its requests refused or dropped, another takes any time that caution leaves
# free. It shows an overload much sooner than the waste does.
MANY_LOST = 0.33
LOSS_MEMORY = 20

KEPT_COUNTS = 32
KEPT_CALLERS = 256
# A count that keeps requests out is never corrected, so it is forgotten after this long.
STALE_COUNTS_NS = 5_000_000_000


class Count(NamedTuple):
    """How many rows or tokens something will have."""

    least: int  # below which a deadline is too tight
    usual: int
    high: int

    def times(self, other: "Count") -> "Count":
        return Count(self.least * other.least, self.usual * other.usual, self.high * other.high)


ONE = Count(1, 1, 1)


class CropCounts:
    """How many detections a picture has had lately. Each caller's pictures are counted apart."""

    def __init__(self) -> None:
        self._by_caller: dict[str, tuple[deque[int], int]] = {}  # with when it was last added to

    def note(self, caller: str, crops: int, now_ns: int) -> None:
        counts, _ = self._by_caller.pop(caller, (deque(maxlen=KEPT_COUNTS), 0))
        counts.append(crops)
        self._by_caller[caller] = counts, now_ns
        if len(self._by_caller) > KEPT_CALLERS:
            del self._by_caller[next(iter(self._by_caller))]

    def expect(self, caller: str, now_ns: int) -> Count:
        counts, seen_ns = self._by_caller.get(caller, ((), 0))
        if not counts or now_ns - seen_ns > STALE_COUNTS_NS:
            return ONE
        ranked = sorted(counts)
        usual = ranked[(len(ranked) - 1) // 2]
        return Count(min(1, usual), usual, ranked[len(ranked) * 15 // 16])


class Caution(Enum):
    """Nobody knows how many crops a picture has until its detector has run."""

    HOPEFUL = "a request is admitted if one crop would fit"
    HIGH = "nearly the largest number must fit, with a wider margin"


class Outcomes:
    """How a pipeline's recent requests have ended, which says how cautious to be with the next."""

    def __init__(self) -> None:
        self._lost = self._requests = self._spent_ns = self._wasted_ns = 0.0

    def note_verdict(self, refused: Refused | None) -> None:
        is_crowded_out = isinstance(refused, TooBusy) and refused.cause == "backlog"
        self._lost += (is_crowded_out - self._lost) / LOSS_MEMORY

    def note_end(self, device_ns: int, expired: bool, is_late: bool) -> None:
        self._lost += expired / LOSS_MEMORY
        wasted = 1 if expired else LATE_WASTE * is_late
        self._requests += 1 - self._requests / WASTE_MEMORY
        self._spent_ns += device_ns - self._spent_ns / WASTE_MEMORY
        self._wasted_ns += wasted * device_ns - self._wasted_ns / WASTE_MEMORY

    @property
    def caution(self) -> Caution:
        # One miss among the first few requests counts for little.
        waste = min(1, self._requests / FEWEST_REQUESTS) * self._wasted_ns / (self._spent_ns or 1)
        return Caution.HIGH if waste > MUCH_WASTE or self._lost > MANY_LOST else Caution.HOPEFUL
