"""The mix of deadlines in a run, and which arrival gets which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from duolane.models.errors import BadInput

_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_CLASS = re.compile(
    rf"(?:(?P<name>[\w.-]+)=)?(?P<deadline>{_NUMBER}|none)(?:ms)?"
    rf"(?::(?P<share>{_NUMBER})%?(?::(?P<priority>\d+))?)?"
)


@dataclass(frozen=True, slots=True)
class RequestClass:
    name: str
    deadline_ms: float | None
    share: float = 1  # a weight against the other classes of the mix
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    request_class: RequestClass


Mix = Sequence[RequestClass]


def tight_and_relaxed(unit_ms: float) -> Mix:
    """The mixed workload, for a model that takes `unit_ms` to run once."""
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


def assign(times: Sequence[float], mix: Mix, seed: int = 0) -> list[Arrival]:
    """Deals the classes out at random, each in exactly its share."""
    total = sum(request_class.share for request_class in mix)
    classes: list[RequestClass] = []
    dealt = 0.0
    for request_class in mix:
        dealt += request_class.share
        classes += [request_class] * (round(len(times) * dealt / total) - len(classes))
    Random(f"classes {seed}").shuffle(classes)  # not the stream that drew the times
    return [Arrival(*pair) for pair in zip(times, classes, strict=True)]
