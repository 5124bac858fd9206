"""Measurements of what has been asked for lately, refused requests included."""

from math import exp

from msgspec import Struct

from duolane.server.scheduling.timeline import NEVER

RATE_WINDOW_NS = 2_000_000_000
SLACK_MEMORY_NS = 5_000_000_000
MEMORY_NS = 30_000_000_000

# Tighter arrivals come in clumps, so the reserve is a multiple of their mean load.
RESERVE_MULTIPLE = 2.0
SMALLEST_RESERVE = 0.25
LARGEST_RESERVE = 0.75

LONGEST_NS = 5_000_000_000  # how long congestion lasts without a further miss


class DeviceDemand:
    """Device time asked for, by the power of two that the deadline falls in."""

    def __init__(self) -> None:
        self._loads: dict[int, tuple[float, int]] = {}  # octave -> (load, when last added to)
        self._least_slack_ns = NEVER
        self._slack_seen_ns = -NEVER

    def note(self, allowed_ns: int, cost_ns: int, now_ns: int) -> None:
        octave = allowed_ns.bit_length()
        load, then_ns = self._loads.get(octave, (0.0, now_ns))
        load = load * exp((then_ns - now_ns) / RATE_WINDOW_NS) + cost_ns / RATE_WINDOW_NS
        self._loads[octave] = load, now_ns

    def note_slack(self, slack_ns: int, now_ns: int) -> None:
        """Record how long a tight request could wait behind a batch that cannot be paused."""
        if slack_ns <= self._least_slack_ns or now_ns - self._slack_seen_ns > SLACK_MEMORY_NS:
            self._least_slack_ns = slack_ns
        if slack_ns <= 1.25 * self._least_slack_ns:
            self._slack_seen_ns = now_ns

    def longest_batch_ns(self, now_ns: int) -> int:
        """The limit for an unpausable batch: half the least recent slack, the rest for queueing."""
        is_recent = now_ns - self._slack_seen_ns <= SLACK_MEMORY_NS
        return self._least_slack_ns // 2 if is_recent else NEVER

    def reserve(self, allowed_ns: int, now_ns: int) -> float:
        """The part of a deadline to leave for requests with much shorter ones, yet to arrive."""
        shorter = allowed_ns.bit_length() - 2
        total = 0.0
        for octave, (load, then_ns) in self._loads.items():
            if octave <= shorter and now_ns - then_ns < MEMORY_NS:
                total += load * exp((then_ns - now_ns) / RATE_WINDOW_NS)
        if not total:
            return 0.0
        return min(LARGEST_RESERVE, max(SMALLEST_RESERVE, RESERVE_MULTIPLE * total))


class ModelDemand:
    """Each model's arrival rate, and which models have had requests refused lately."""

    def __init__(self) -> None:
        self._gaps: dict[int, tuple[int, int]] = {}  # model -> (mean gap, last arrival)
        self._refused_ns: dict[int, int] = {}
        self._last_model: int | None = None
        self._switched_ns = -NEVER

    def note(self, model: int, now_ns: int) -> None:
        gap_ns, then_ns = self._gaps.get(model, (RATE_WINDOW_NS, now_ns))
        self._gaps[model] = gap_ns + (min(now_ns - then_ns, RATE_WINDOW_NS) - gap_ns) // 8, now_ns
        if self._last_model not in (model, None):
            self._switched_ns = now_ns
        self._last_model = model

    def note_refusal(self, model: int, now_ns: int) -> None:
        self._refused_ns = {
            other: then_ns
            for other, then_ns in self._refused_ns.items()
            if now_ns - then_ns < RATE_WINDOW_NS
        } | {model: now_ns}

    def gap_ns(self, model: int) -> int:
        return self._gaps[model][0] if model in self._gaps else NEVER

    def _is_flooding(self, model: int, now_ns: int) -> bool:
        return now_ns - self._refused_ns.get(model, -NEVER) < RATE_WINDOW_NS

    def share(self, model: int, now_ns: int) -> float:
        """The part of a deadline that the model's own queue may fill.

        A flood that filled all of it would take every opening before another model could.
        """
        has_company = now_ns - self._switched_ns < MEMORY_NS
        if has_company and self._is_flooding(model, now_ns):
            return 1 / (len(self._refused_ns) + 1)
        return 1.0

    def forget(self, model: int) -> None:
        self._gaps.pop(model, None)


class _Episode(Struct, frozen=True):
    allowed_ns: int  # the longest deadline that could not be met
    relief_ns: int  # the backlog at which it ends
    began_ns: int


class Congestion:
    """When `precision=auto` should take a cheaper variant of a model.

    It lasts from a request that does not fit until half of the backlog that it met has gone.
    Switching only that request would gain little: the costly runs ahead would keep the queue full.
    """

    def __init__(self) -> None:
        self._episodes: dict[int, _Episode] = {}

    def note_miss(self, deployment: int, allowed_ns: int, backlog_ns: int, now_ns: int) -> None:
        if not self.covers(deployment, allowed_ns + 1, backlog_ns, now_ns):
            self._episodes[deployment] = _Episode(allowed_ns, backlog_ns // 2, now_ns)

    def covers(self, deployment: int, allowed_ns: int, backlog_ns: int, now_ns: int) -> bool:
        """Whether `deployment` is congested, and has missed a deadline at least this long."""
        episode = self._episodes.get(deployment)
        if episode and (backlog_ns <= episode.relief_ns or now_ns - episode.began_ns > LONGEST_NS):
            del self._episodes[deployment]
            return False
        return episode is not None and allowed_ns <= episode.allowed_ns

    def forget(self, deployment: int) -> None:
        self._episodes.pop(deployment, None)
