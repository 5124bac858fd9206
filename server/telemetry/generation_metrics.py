"""The metrics of generations: their tokens, their pace and their promises."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, product
from typing import get_args

from prometheus_client.core import HistogramMetricFamily, Metric

from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.telemetry.generated import EndedBy, GenerationServed
from duolane.server.telemetry.metrics import counters

_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_NS = tuple(round(bound * 1e9) for bound in _SECONDS)
_PROMISES = tuple(product(("first_token", "per_token"), ("kept", "missed")))


class Waits:
    """A histogram of waits for a token."""

    __slots__ = ("buckets", "sum_ns")

    def __init__(self) -> None:
        self.buckets, self.sum_ns = [0] * (len(_NS) + 1), 0

    def observe(self, wait_ns: int) -> None:
        self.buckets[bisect_left(_NS, wait_ns)] += 1
        self.sum_ns += wait_ns


class ModelSeries:
    """One model's counts. Tokens are counted as they come, so that a long answer shows at once."""

    def __init__(self) -> None:
        self.first_tokens, self.gaps = Waits(), Waits()
        self.prompt_tokens = self.cached_tokens = 0
        self.endings = Counter(dict.fromkeys(get_args(EndedBy), 0))
        self.promises = Counter(dict.fromkeys(_PROMISES, 0))

    @property
    def tokens(self) -> dict[str, int]:
        made = sum(self.first_tokens.buckets) + sum(self.gaps.buckets)
        return {"prompt": self.prompt_tokens, "cached": self.cached_tokens, "completion": made}

    def count_first_token(self, wait_ns: int, prompt_tokens: int, cached_tokens: int) -> None:
        self.first_tokens.observe(wait_ns)
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens

    def count_end(self, served: GenerationServed) -> None:
        """A promise that never came due, as when the client left first, is not counted."""
        self.endings[served.ended_by] += 1
        for promise, promised_ms, is_met, tokens_needed in (
            ("first_token", served.first_token_ms, served.first_token_met, 1),
            ("per_token", served.per_token_ms, served.per_token_met, 2),
        ):
            if not is_met:
                self.promises[promise, "missed"] += 1
            elif promised_ms and served.completion_tokens >= tokens_needed:
                self.promises[promise, "kept"] += 1


class GenerationMetrics:
    def __init__(self, index: VersionIndex) -> None:
        self._models = index.models
        self._series: defaultdict[str, ModelSeries] = defaultdict(ModelSeries)
        index.model_deleted.connect(self._forget)

    def of(self, model: str) -> ModelSeries:
        """The series of a deleted model must not come back, so what it counts is not kept."""
        return self._series[model] if model in self._models else ModelSeries()

    def collect(self) -> Iterator[Metric]:
        series = self._series.items()
        yield counters(
            "duolane_generation_tokens",
            "Tokens of prompts, those of them that were cached, and tokens that were made.",
            ("model", "kind"),
            (((model, kind), n) for model, its in series for kind, n in its.tokens.items()),
        )
        yield counters(
            "duolane_generation_endings",
            "Generations that ended without an error.",
            ("model", "ended_by"),
            (((model, by), n) for model, its in series for by, n in its.endings.items()),
        )
        yield counters(
            "duolane_generation_promises",
            "Promises of a pace, one of each kind at most for a generation.",
            ("model", "promise", "outcome"),
            (((model, *key), n) for model, its in series for key, n in its.promises.items()),
        )
        yield _histogram(
            "duolane_first_token_seconds",
            "From a request's first byte to its first token.",
            {model: its.first_tokens for model, its in series},
        )
        yield _histogram(
            "duolane_token_gap_seconds",
            "From one token of a generation to its next.",
            {model: its.gaps for model, its in series},
        )

    def _forget(self, model: str) -> None:
        self._series.pop(model, None)


def _histogram(name: str, about: str, by_model: dict[str, Waits]) -> Metric:
    family = HistogramMetricFamily(name, about, labels=("model",))
    for model, waits in by_model.items():
        buckets = zip((*map(str, _SECONDS), "+Inf"), accumulate(waits.buckets), strict=True)
        family.add_metric((model,), list(buckets), waits.sum_ns / 1e9)
    return family
