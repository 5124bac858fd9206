"""What a request costs: its batch on a worker, and decoding and encoding around that."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping
from itertools import accumulate

WINDOW = 12
TABLED_ROWS = 32  # every request asks for the costs of a few small sizes
UNUSED_NS = 500_000_000
FOLLOWING_GAP_NS = 5_000_000  # following every run would show in a tiny model's time
TINY_RUN_NS = 200_000  # after a run this short, predictions are updated only that often too
STALE_NS = 2_000_000_000

# The first run of a shape also pays for its allocations.
FIRST_RUN_DOUBT = 1.5

# A large request's pieces are big enough to cost at most this many times the best time per row.
PIECE_WASTE = 1.1


class Estimator:
    """A cost is the profiled run time at the machine's recent pace, plus the trip to the worker.

    For packed sequences, each token counts as a row.
    """

    def __init__(
        self, run_ns_by_rows: Mapping[int, int], trip_ns: int = 0, doubt: float = 1
    ) -> None:
        """`doubt` is how many times too high the profile may be.

        It is over 1 if the profile was timed on a busy machine, or guessed from another shape.
        """
        self._sizes = sorted(run_ns_by_rows)
        # Noise can make a larger batch look quicker, and then dropping a member would delay it.
        self._runs_ns = list(accumulate((max(1, run_ns_by_rows[n]) for n in self._sizes), max))
        self._best_row_ns = min(n / rows for rows, n in run_ns_by_rows.items())
        self._efficient_rows = min(
            rows
            for rows, n in run_ns_by_rows.items()
            if n / rows <= PIECE_WASTE * self._best_row_ns
        )
        self.doubt = doubt
        self.disturbed_ns: int | None = None  # when a run last failed to settle the doubt
        self._confirmed_pace: float | None = None
        self._profiled_trip_ns = self._trip_ns = trip_ns
        self._paces = deque([1.0] * WINDOW, maxlen=WINDOW)
        self._trips_ns = deque([trip_ns] * WINDOW, maxlen=WINDOW)
        self._best_pace = self._usual_pace = self._safe_pace = 1.0
        self.risk = 1.0  # a bad run's time over the predicted one
        self._observed_ns: int | None = None
        self._ran_ns: int | None = None
        self._summarised_ns = 0
        self._predicted_ns: dict[int, int] = {}
        self._profiled_ns = {rows: self._interpolate_ns(rows) for rows in range(1, TABLED_ROWS + 1)}

    def profiled_ns(self, rows: int) -> int:
        return self._profiled_ns.get(rows) or self._interpolate_ns(rows)

    def _interpolate_ns(self, rows: int) -> int:
        sizes, runs_ns = self._sizes, self._runs_ns
        i = bisect_left(sizes, rows)
        if i == len(sizes):
            return runs_ns[-1] * rows // sizes[-1]
        if i == 0:
            return runs_ns[0]
        share = (sizes[i] - rows) / (sizes[i] - sizes[i - 1])
        return runs_ns[i] - int(share * (runs_ns[i] - runs_ns[i - 1]))

    def predict_ns(self, rows: int) -> int:
        """A cautious estimate: too low misses a deadline, while too high only admits less."""
        if rows not in self._predicted_ns:  # admission asks for the same few sizes again and again
            self._predicted_ns[rows] = int(self.profiled_ns(rows) * self._safe_pace) + self._trip_ns
        return self._predicted_ns[rows]

    def usual_ns(self, rows: int) -> int:
        return int(self.profiled_ns(rows) * self._usual_pace) + self._profiled_trip_ns

    def fastest_ns(self, rows: int) -> int:
        """The cost at the best sustained pace, unaffected by temporary slowness."""
        return int(self.profiled_ns(rows) * self._best_pace) + self._profiled_trip_ns

    def least_ns(self, rows: int) -> int:
        """A lower bound on the cost, allowing for `doubt`."""
        return int(self.fastest_ns(rows) / self.doubt)

    def piece_size(self, rows: int, piece_ns: int) -> int:
        """How many of these rows to run at a time, so that a run takes about `piece_ns`."""
        whole_ns = self.predict_ns(rows)
        if whole_ns <= 2 * piece_ns:
            return rows
        efficient = self._efficient_rows
        return min(rows, max(1, rows * piece_ns // whole_ns // efficient) * efficient)

    def batched_row_ns(self) -> int:
        """What a row costs in the batch size that suits the model."""
        return int(self._best_row_ns * self._usual_pace)

    @property
    def batched_share(self) -> float:
        """A row's cost in the best batch size, as a fraction of its cost alone."""
        return self._best_row_ns * self._sizes[0] / self._runs_ns[0]

    def observe(self, rows: int, run_ns: int, trip_ns: int, now_ns: int) -> None:
        self._paces.append(run_ns / self.profiled_ns(rows))
        self._trips_ns.append(trip_ns)
        self._observed_ns = self._ran_ns = now_ns
        if run_ns > TINY_RUN_NS or now_ns - self._summarised_ns > FOLLOWING_GAP_NS:
            self._summarised_ns = now_ns
            self._summarise()

    def confirm(self, rows: int, run_ns: int) -> None:
        """Correct a doubtful profile with the time of an undisturbed run."""
        pace, earlier = run_ns / self.profiled_ns(rows), self._confirmed_pace
        self.doubt = FIRST_RUN_DOUBT if earlier is None else 1
        self._confirmed_pace = self._best_pace = min(pace, earlier or pace)
        self._paces.extend([self._best_pace] * WINDOW)
        self._summarise()

    def follow(self, sibling: "Estimator", now_ns: int) -> None:
        """While this lane is unused, take the pace of another on the same device."""
        if self._observed_ns is not None and now_ns - self._observed_ns < FOLLOWING_GAP_NS:
            return
        if self._ran_ns is None or now_ns - self._ran_ns > UNUSED_NS:
            self._paces.append(max(self._best_pace, sibling._paces[-1]))
            self._observed_ns = now_ns
            self._summarise()

    def age(self, now_ns: int) -> None:
        """Forget old slowness. It would refuse the very runs that could correct it."""
        if self._observed_ns is not None and now_ns - self._observed_ns > STALE_NS:
            self._paces.extend([self._best_pace] * WINDOW)
            self._trips_ns.extend([self._profiled_trip_ns] * WINDOW)
            self._observed_ns = None
            self._summarise()

    def _summarise(self) -> None:
        self._predicted_ns.clear()
        paces = sorted(self._paces)
        self._usual_pace = paces[WINDOW // 2]
        self._safe_pace = paces[WINDOW * 2 // 3]
        self.risk = paces[-2] / self._safe_pace
        self._best_pace = min(self._best_pace, self._usual_pace)
        self._trip_ns = sorted(self._trips_ns)[WINDOW // 2]


class RecentTimes:
    """Recent durations of one step, bucketed by the power of two of its size.

    The estimate is the least of the last three, or 0 if they are stale, so that a temporary
    slowdown cannot keep refusing requests.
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
        """Record a parse time, and return the least of the last three."""
        self._parses_ns.append(took_ns)
        return min(self._parses_ns)
