"""The workload of a run: when each request is sent, and which deadline it has.

Times are ascending seconds from the start of the run.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice, pairwise
from random import Random
from typing import NamedTuple

from duolane.models.errors import BadInput

_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_CLASS = re.compile(
    rf"(?:(?P<name>[\w.-]+)=)?(?P<deadline>{_NUMBER}|none)(?:ms)?"
    rf"(?::(?P<share>{_NUMBER})%?(?::(?P<priority>\d+))?)?"
)
MAX_ARRIVALS = 5_000_000  # each one is planned and recorded in memory


@dataclass(frozen=True, slots=True)
class RequestClass:
    name: str
    deadline_ms: float | None
    share: float = 1  # a weight against the other classes of the mix
    priority: int = 0
    first_token_ms: float | None = None  # of generations, as is the next
    per_token_ms: float | None = None


class Lengths(NamedTuple):
    """Of a generation, in tokens."""

    prompt: int
    answer: int


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    at_s: float
    request_class: RequestClass
    lengths: Lengths | None = None


Mix = Sequence[RequestClass]


def tight_and_relaxed(unit_ms: float) -> Mix:
    """The default mix, for a model that takes `unit_ms` to run once."""
    return RequestClass("tight", 3 * unit_ms, 25), RequestClass("relaxed", 40 * unit_ms, 75)


def parse_mix(texts: Sequence[str]) -> Mix:
    """One class from each `[NAME=]MS[:SHARE[:PRIORITY]]`."""
    mix = [_parse_class(text) for text in texts]
    names = [request_class.name for request_class in mix]
    for name in names:
        if names.count(name) > 1:
            raise BadInput(f"Two deadlines are called {name!r}. Name them, as in a=60 and b=60.")
    return mix


def _parse_class(text: str) -> RequestClass:
    match = _CLASS.fullmatch(text.strip())
    if not match:
        raise BadInput(
            f"The deadline {text!r} is not [NAME=]MS[:SHARE[:PRIORITY]]. "
            "Examples: 60, tight=60:25, bulk=none:75."
        )
    share = float(match["share"] or 1)
    if share == 0:
        raise BadInput(f"The deadline {text!r} has a share of 0. Raise it, or leave it out.")
    # As in a request, 0 means no deadline.
    deadline_ms = None if match["deadline"] == "none" else float(match["deadline"]) or None
    name = match["name"] or (f"{deadline_ms:g} ms" if deadline_ms else "no deadline")
    return RequestClass(name, deadline_ms, share, int(match["priority"] or 0))


def assign(times: Sequence[float], mix: Mix, seed: int = 0) -> list[PlannedRequest]:
    """Give each time a class at random, so that each class gets exactly its share."""
    total = sum(request_class.share for request_class in mix)
    classes: list[RequestClass] = []
    dealt = 0.0
    for request_class in mix:
        dealt += request_class.share
        classes += [request_class] * (round(len(times) * dealt / total) - len(classes))
    Random(f"classes {seed}").shuffle(classes)  # not the stream that drew the times
    return [PlannedRequest(*pair) for pair in zip(times, classes, strict=True)]


def plan_requests(
    mix: Mix,
    trace: Sequence[float] | None,
    rate: float,
    seconds: float,
    seed: int,
    lengths: Sequence[Lengths] = (),
) -> list[PlannedRequest]:
    """A run's requests, at the times of `trace` or, without one, at Poisson times.

    Generations take their `lengths` in order.
    """
    times = replay(trace, rate, seconds) if trace else poisson(rate, seconds, seed)
    planned = assign(times, mix, seed)
    if not lengths:
        return planned
    return [replace(each, lengths=own) for each, own in zip(planned, cycle(lengths))]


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
