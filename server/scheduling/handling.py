"""What a request costs outside its run: decoding before it, and writing the answer after."""

from collections import deque
from statistics import median_low

from duolane.server.scheduling.estimator import STALE_NS


class HandlingTimes:
    def __init__(self) -> None:
        self.after_ns = 0
        self._parses_ns: deque[int] = deque(maxlen=3)
        self._decodes: dict[int, tuple[deque[float], int]] = {}  # ns per byte, and when last seen

    def note_after(self, ns: int) -> None:
        # One pause of the event loop must not look like a slow model.
        self.after_ns += (min(ns, 2 * self.after_ns + 100_000) - self.after_ns) // 4

    def usual_parse_ns(self, took_ns: int) -> int:
        """What parsing tensors takes when nothing interrupts it, which this one may not show."""
        self._parses_ns.append(took_ns)
        return min(self._parses_ns)

    def note_decode(self, size_bytes: int, ns: int, now_ns: int) -> None:
        rates, _ = self._decodes.get(size_bytes.bit_length(), (deque(maxlen=5), 0))
        rates.append(ns / size_bytes)
        self._decodes[size_bytes.bit_length()] = rates, now_ns

    def decode_ns(self, size_bytes: int, now_ns: int) -> int:
        """Judged by files of about this size. With none seen lately it is 0, so that one is."""
        rates, seen_ns = self._decodes.get(size_bytes.bit_length(), (None, 0))
        if not rates or now_ns - seen_ns > STALE_NS:
            return 0
        return int(median_low(rates) * size_bytes)
