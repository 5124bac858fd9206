"""Converts real scales and limits to the engine's fixed-point numbers."""

from collections.abc import Sequence
from math import inf

import numpy as np

from duolane.backends.graph.ir import Quantization
from duolane.backends.overlay.isa import Clamp, Term
from duolane.models.spec import Tensor

_BITS = 30  # so that a multiplier times a 32-bit sum, and its rounding, fit 64 bits


def fixed_point(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Multipliers and shifts. A scale too large for them saturates every result either way."""
    shifts = np.clip(_BITS - np.frexp(scales)[1], 1, 62).astype(np.int64)
    multipliers = np.clip(np.rint(np.ldexp(scales, shifts)), -(1 << _BITS), 1 << _BITS)
    return multipliers.astype(np.int64), shifts


def terms_of(sources: Sequence[Quantization], result: Quantization) -> tuple[tuple[Term, ...], int]:
    """Terms that share one shift."""
    scales = [source.scale / result.scale for source in sources]
    shift = int(fixed_point(np.array(max(scales)))[1])
    multipliers = (min(round(scale * 2**shift), 1 << _BITS) for scale in scales)
    return tuple(Term(s.zero, m) for s, m in zip(sources, multipliers, strict=True)), shift


def clamp_of(result: Quantization, low: float = -inf, high: float = inf) -> Clamp:
    """The byte limits for real ones. Rounding is monotonic, so clamping can come after it."""
    limits = np.rint(np.array([low, high]) / result.scale) + result.zero
    return Clamp(result.zero, *np.clip(limits, 0, 255).astype(int).tolist())
