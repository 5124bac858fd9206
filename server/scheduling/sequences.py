"""Generations as the scheduler knows them, the generators that run them, and what steps cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from msgspec import Struct

from duolane.server.scheduling.estimator import Estimator
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.messages import Route

# A step's size, by which its route's Estimator goes, is its profiled time in these units.
UNIT_NS = 1000

Shortage: TypeAlias = Literal["first_token", "per_token", "others", "cache", "streams"]


def unit_costs(trip_ns: int = 0) -> Estimator:
    return Estimator({1: UNIT_NS}, trip_ns)


class StepProfile:
    """A step's measured time: its rows of one token, a chunk of a prompt, and their attention."""

    def __init__(
        self, ns_by_rows: dict[int, int], read_ns: float, token_ns: float, pair_ns: float
    ) -> None:
        self.ns_by_rows = ns_by_rows
        self.read_ns = read_ns  # for each cached token that a row attends to
        self.token_ns = token_ns  # for each token of a chunk
        self.pair_ns = pair_ns  # for each token of a chunk, and each token before it
        self._curve = Estimator(ns_by_rows)

    def rows_size(self, rows: int, cached_tokens: int) -> int:
        return int(self._curve.profiled_ns(max(1, rows)) + cached_tokens * self.read_ns) // UNIT_NS

    def chunk_size(self, start: int, tokens: int) -> int:
        return int(tokens * (self.token_ns + (start + tokens / 2) * self.pair_ns)) // UNIT_NS


@dataclass(slots=True, eq=False)
class StepRoute:
    """One generator on one worker.

    Decoding waits for memory and a prompt for arithmetic, so each has its own recent pace.
    """

    decoding: Route
    prefilling: Route
    profile: StepProfile
    cache: KvCache
    most_sequences: int
    most_chunk_tokens: int
    sequences: list["TokenSequence"] = field(default_factory=list)
    stepped_ns: int = 0


@dataclass(slots=True, eq=False)
class TokenSequence:
    """A generation: what was asked for, and then its progress, which only the scheduler changes."""

    id: int
    model: int
    tokens: list[int]  # the prompt, and then the answer too
    max_tokens: int
    arrived_ns: int
    first_token_ns: int = 0  # from its arrival. 0 is no promise, as for the next
    per_token_ns: int = 0
    owner: str = ""  # prefixes are shared only between sequences with the same one
    caller: str = ""
    end_tokens: Collection[int] = ()

    prompt_tokens: int = field(init=False)
    computed: int = 0  # how many of its tokens are in the cache
    cached_tokens: int = 0  # how many of those it found there
    blocks: list[int] = field(default_factory=list)  # enough for its whole answer
    names: list[bytes] = field(default_factory=list)  # see KvCache
    made_ns: int = 0  # its latest token
    route: StepRoute | None = None  # from its admission to its end

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def made_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def longest(self) -> int:
        """The last token is never cached."""
        return self.prompt_tokens + self.max_tokens - 1


class StartStep(Struct, frozen=True):
    """Run the next `counts` tokens of each sequence, from its `computed` on."""

    route: Route
    sequences: Sequence[TokenSequence]
    counts: Sequence[int]


class Unpromised(Struct, frozen=True):
    """A generation's refusal."""

    shortage: Shortage
    fastest_ns: int = 0  # if even an idle server could not keep the promise: the best on offer
    predicted_ns: int = 0
    retry_after_ns: int = 0
