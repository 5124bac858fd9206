"""A model loaded in one worker, and what it costs there for any shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import log2, prod
from typing import TypeAlias

from duolane.backends.base import BuildReport, Device, Reach
from duolane.models.spec import Shape
from duolane.server.execution.pool import WorkerHandle
from duolane.server.execution.workers.process import WorkerProcess
from duolane.server.scheduling.estimator import Estimator

# The shape of each input in the model's order: of one row, if the model can be batched.
Signature: TypeAlias = tuple[Shape, ...]

BUCKETS_PER_OCTAVE = 4
DEFAULT_MAX_BATCH = 32
ANY_ROWS = 1 << 20

# A batch of sequences that requests share takes about this long, within these bounds on its tokens.
SHARED_TOKENS_NS = 100_000_000
FEWEST_SHARED_TOKENS, MOST_SHARED_TOKENS = 256, 16384

# The largest factor by which a guessed or disturbed timing is assumed to be too high.
MOST_DOUBT = 16

# A run this short says nothing about what a far larger input costs.
MOSTLY_OVERHEAD_NS = 1_000_000


def count_elements(signature: Signature) -> int:
    return max(1, sum(map(prod, signature)))


def powers_of_two_to(rows: int) -> list[int]:
    return sorted({*(1 << i for i in range(rows.bit_length())), rows})


@dataclass(frozen=True, slots=True)
class Profile:
    run_ns_by_rows: Mapping[int, int]
    trip_ns: int
    doubt: float = 1  # see Estimator

    def scaled(self, factor: float) -> dict[int, int]:
        """Guess the run times for rows `factor` times as large, as that many times more rows."""
        curve = Estimator(self.run_ns_by_rows)
        return {
            rows: curve.profiled_ns(round(rows * factor))
            if rows * factor >= 1
            else int(curve.profiled_ns(1) * rows * factor)
            for rows in self.run_ns_by_rows
        }

    def with_better_of(self, earlier: "Profile") -> "Profile":
        """Keep the lower of each pair of timings, since noise only makes a run longer."""
        known_ns = earlier.run_ns_by_rows
        return Profile(
            {rows: min(ns, known_ns.get(rows, ns)) for rows, ns in self.run_ns_by_rows.items()},
            min(self.trip_ns, earlier.trip_ns),
            min(self.doubt, earlier.doubt),
        )


# The initial cost of a model that could not be timed. Live runs correct it.
UNMEASURED_NS = 100_000


@dataclass(slots=True, eq=False)
class Instance:
    handle: WorkerHandle
    device: Device
    runner: int
    report: BuildReport | None = None
    reach: Reach | None = None  # of a plan, as is `report`
    is_tuned: bool = False
    is_standby: bool = False  # a session that stays out of memory until a request needs it
    relative_cost: float | None = None  # see Route
    max_batch: int | None = None  # the config's, for which the next two were chosen
    max_rows: int = 1  # in a batch that requests share
    sizes: tuple[int, ...] = (1,)  # see `run_in_sizes`
    profiles: dict[int, Profile] = field(default_factory=dict)  # by a row's elements
    token_profile: Profile | None = None  # by tokens, of a model whose rows are sequences
    _costs: dict[int, Estimator] = field(default_factory=dict)
    _token_costs: Estimator | None = None

    @property
    def process(self) -> WorkerProcess:
        return self.handle.process

    def batch_sizes(self, max_batch: int | None) -> tuple[int, tuple[int, ...]]:
        """`max_rows` and `sizes`, for a version whose config may have another `max_batch`."""
        if max_batch == self.max_batch or (self.reach and self.handle.worker.mode == "latency"):
            return self.max_rows, self.sizes
        was_capped = self.max_rows == self.max_batch
        rows = max_batch or (
            DEFAULT_MAX_BATCH if was_capped else min(self.max_rows, DEFAULT_MAX_BATCH)
        )
        if self.reach:
            return rows, self.sizes
        return rows, tuple(powers_of_two_to(rows)) if self.device.kind == "gpu" else (rows,)

    def allow_rows(self, max_batch: int | None) -> None:
        """Take batches of the config's size without trying them, as for sequences."""
        self.max_batch, self.max_rows = max_batch, max_batch or DEFAULT_MAX_BATCH
        self.sizes = self.sizes if self.reach else (self.max_rows,)

    def set_profile(self, elements: int, profile: Profile) -> None:
        earlier = self.profiles.get(elements)
        self.profiles[elements] = profile.with_better_of(earlier) if earlier else profile
        self._costs.clear()

    def set_token_profile(self, profile: Profile) -> None:
        earlier = self.token_profile
        self.token_profile = profile.with_better_of(earlier) if earlier else profile
        self._token_costs = None

    def count_as_tokens(self, signature: Signature, tokens: int) -> None:
        """Cost it by tokens too, given that each of its rows counts as so many."""
        if profile := self.profiles.get(count_elements(signature)):
            by_tokens = {rows * tokens: ns for rows, ns in profile.run_ns_by_rows.items()}
            self.set_token_profile(replace(profile, run_ns_by_rows=by_tokens))

    def token_costs(self) -> Estimator:
        if self._token_costs is None:
            profile = self.token_profile or Profile({1: UNMEASURED_NS}, 0)
            self._token_costs = Estimator(profile.run_ns_by_rows, profile.trip_ns, profile.doubt)
        return self._token_costs

    @property
    def max_tokens(self) -> int:
        tokens = (
            MOST_SHARED_TOKENS
            * SHARED_TOKENS_NS
            // self.token_costs().profiled_ns(MOST_SHARED_TOKENS)
        )
        return min(max(tokens, FEWEST_SHARED_TOKENS), MOST_SHARED_TOKENS)

    def take_costs_of(self, twin: "Instance") -> None:
        """Copy the timings of the same engine and hardware in another worker."""
        self.max_batch, self.max_rows, self.sizes = twin.max_batch, twin.max_rows, twin.sizes
        self.profiles, self.token_profile = dict(twin.profiles), twin.token_profile
        self._token_costs = None
        self._costs.clear()

    def unload(self) -> None:
        self.process.unload(self.runner)

    def costs(self, signature: Signature) -> Estimator:
        elements = count_elements(signature)
        bucket = round(log2(elements) * BUCKETS_PER_OCTAVE)
        if bucket not in self._costs:
            self._costs[bucket] = self._estimate(elements)
        return self._costs[bucket]

    def _estimate(self, elements: int) -> Estimator:
        if not self.profiles:
            return Estimator({1: UNMEASURED_NS})
        nearest = min(self.profiles, key=lambda known: abs(log2(known / elements)))
        profile, factor = self.profiles[nearest], elements / nearest
        # A larger input costs no less than the one that was timed, but need not cost more.
        doubt = min(profile.doubt * max(factor, 1 / factor), MOST_DOUBT)
        if profile.run_ns_by_rows[1] < MOSTLY_OVERHEAD_NS:
            doubt = max(doubt, factor)
        return Estimator(profile.scaled(factor), profile.trip_ns, doubt)
