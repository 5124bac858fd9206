"""What a request costs outside its run: decoding before it, and writing the answer after."""

from collections import deque

from duolane.server.scheduling.estimator import STALE_NS


class RecentTimes:
    """Times of one step, by the power of two that its size falls in.

    It gives the least of the last few, since the others were interrupted, and 0 when none is
    recent. So nothing that has passed can keep a request out.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[deque[float], int]] = {}  # ns per unit, and when last noted

    def note(self, size: int, took_ns: int, now_ns: int) -> None:
        rates, _ = self._seen.get(size.bit_length()) or (deque(maxlen=3), 0)
        rates.append(took_ns / (size or 1))
        self._seen[size.bit_length()] = rates, now_ns

    def usual_ns(self, size: int, now_ns: int) -> int:
        rates, seen_ns = self._seen.get(size.bit_length(), (None, 0))
        return int(min(rates) * size) if rates and now_ns - seen_ns <= STALE_NS else 0


class HandlingTimes:
    def __init__(self) -> None:
        self.decoding = RecentTimes()  # of pictures and texts, by their bytes
        self.answering = RecentTimes()  # by the bytes of the input tensors
        self._parses_ns: deque[int] = deque(maxlen=3)

    def usual_parse_ns(self, took_ns: int) -> int:
        """What parsing tensors takes when nothing interrupts it, which this one may not show."""
        self._parses_ns.append(took_ns)
        return min(self._parses_ns)
