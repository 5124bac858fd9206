"""When requests arrive. Every function gives ascending seconds from the start of a run."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice, pairwise
from random import Random

from duolane.models.errors import BadInput

MAX_ARRIVALS = 5_000_000  # each one is planned and recorded in memory


def poisson(rate: float, seconds: float, seed: int = 0) -> list[float]:
    """Independent arrivals, exactly as many as `rate` implies.

    Given its count, a Poisson process is uniform over the interval. Fixing the count keeps a
    short run from offering noticeably more or less than was asked for.
    """
    random = Random(seed)
    return sorted(random.uniform(0, seconds) for _ in range(_count(rate, seconds)))


def replay(trace: Sequence[float], rate: float, seconds: float, start: float = 0) -> list[float]:
    """Consecutive arrivals of `trace`, stretched or squeezed so that they average `rate`.

    `start` is the fraction of the trace to skip. A trace that runs out begins again.
    """
    recorded = [later - earlier for earlier, later in pairwise(trace)]
    first = int(start * len(recorded))
    gaps = list(islice(cycle(recorded), first, first + _count(rate, seconds)))
    # One burst with a single timestamp has no length to stretch.
    scale = seconds / sum(gaps) if any(gaps) else 0
    return [offset * scale for offset in accumulate(gaps[:-1], initial=0.0)]


def _count(rate: float, seconds: float) -> int:
    if not (rate > 0 and seconds > 0):
        raise BadInput(f"The rate and the duration must be above 0, not {rate:g} and {seconds:g}.")
    if not 1 <= rate * seconds <= MAX_ARRIVALS:
        raise BadInput(
            f"{rate:g} requests/s for {seconds:g} s is {rate * seconds:g} requests. "
            f"A run holds from 1 to {MAX_ARRIVALS:,}: change the rate or the duration."
        )
    return round(rate * seconds)
