"""The range that a tensor's 256 levels should cover, from a histogram of its values."""

from collections.abc import Callable, Mapping
from math import ceil, log2
from typing import TypeAlias

import numpy as np

from duolane.models.spec import Tensor

Range: TypeAlias = tuple[float, float]

LEVELS = 256
BINS = 1 << 14
CLIPPED_SHARE = 1e-5  # at each end: the 99.999th percentile
KL_CANDIDATES = 48


class Histogram:
    """A histogram of fixed size. It leaves out 0, which every range represents exactly."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.counts = np.zeros(BINS, np.int64)
        self._reach = 2.0**-40  # the bins cover -reach to reach

    def add(self, values: Tensor) -> None:
        """Add values, which must be finite."""
        self.low = min(self.low, float(values.min(initial=0)))
        self.high = max(self.high, float(values.max(initial=0)))
        if (largest := max(-self.low, self.high)) > self._reach:
            self._widen(2 ** ceil(log2(largest / self._reach)))
        places = values.ravel() * np.float32(1 / self.width)
        places += BINS // 2
        counts = np.bincount(places.astype(np.intp), minlength=BINS + 1)
        counts[BINS // 2] -= values.size - np.count_nonzero(values != 0)
        counts[BINS - 1] += counts[BINS]
        self.counts += counts[:BINS]

    @property
    def width(self) -> float:
        return 2 * self._reach / BINS

    def edge(self, index: int) -> float:
        return min(max((index - BINS // 2) * self.width, self.low), self.high)

    def _widen(self, factor: int) -> None:
        merged = self.counts.reshape(-1, min(factor, BINS // 2)).sum(axis=1)
        self.counts = np.pad(merged, (BINS - len(merged)) // 2)
        self._reach *= factor


def min_max(histogram: Histogram) -> Range:
    return histogram.low, histogram.high


def percentile(histogram: Histogram) -> Range:
    below = np.cumsum(histogram.counts)
    clipped = int(below[-1] * CLIPPED_SHARE)
    first, last = np.searchsorted(below, [clipped + 1, below[-1] - clipped])
    return min(histogram.edge(first), 0), max(histogram.edge(last + 1), 0)


def least_divergence(histogram: Histogram) -> Range:
    """Clips where the quantized distribution has the least KL divergence from the true one."""
    counts, zero = histogram.counts, BINS // 2
    if not len(used := np.flatnonzero(counts)):
        return min_max(histogram)
    first, end = min(used[0], zero), max(used[-1] + 1, zero)
    widest = max(zero - first, end - zero)
    # With only a bin or two to a level, any range would seem to lose nothing.
    reaches = np.geomspace(widest, min(widest, 2 * LEVELS), KL_CANDIDATES).round().astype(int)
    spans = [(max(first, zero - reach), min(end, zero + reach)) for reach in reaches]
    start, stop = min(spans, key=lambda span: _divergence(counts, *span))
    return histogram.edge(start), histogram.edge(stop)


def _divergence(counts: Tensor, start: int, stop: int) -> float:
    inside = counts[start:stop].astype(np.float64)
    true = inside.copy()
    true[0] += counts[:start].sum()
    true[-1] += counts[stop:].sum()
    is_used = true > 0
    level = (np.arange(len(true)) * LEVELS // len(true))[is_used]
    # A level's count is spread evenly over its bins. What was clipped is lost to it.
    spread = np.bincount(level, inside[is_used])[level] / np.bincount(level)[level]
    p, q = true[is_used] / true.sum(), np.maximum(spread, 1e-4) / true.sum()
    return float(np.sum(p * np.log(p / q)))


METHODS: Mapping[str, Callable[[Histogram], Range]] = {
    "minmax": min_max,
    "percentile": percentile,
    "kl": least_divergence,
}
