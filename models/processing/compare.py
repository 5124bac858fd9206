"""Compares the outputs of two runs, allowing for rounding."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from duolane.models.spec import Tensor, Tensors

# Of an output's largest value. Summing in another order stays far below these.
ROUNDING = {2: 2e-2, 4: 1e-3, 8: 1e-6}  # by bytes per float
MANY = 100  # elements, of which the noise has a dependable size
_CREST = 3  # noise rarely comes near its peak, so as a whole it must stay this far under its slack

# How far each output of a low-precision model may be off, in its own units: a number, or nested
# lists that broadcast over it. For integers, a number under 1 is the share that may differ.
Slack: TypeAlias = Mapping[str, Any]


def difference(expected: Tensors, actual: Tensors, slack: Slack | None = None) -> str | None:
    """The first way in which `actual` differs by more than rounding, if any."""
    for name, want in expected.items():
        if name not in actual:
            return f"output {name!r} is missing"
        if problem := _problem(want, actual[name], (slack or {}).get(name)):
            return f"output {name!r} {problem}"
    return None


def largest(tensor: Tensor) -> float:
    """The largest magnitude among its finite values."""
    values = tensor[np.isfinite(tensor)]
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _problem(want: Tensor, got: Tensor, slack: Any) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        found, wanted = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (got, want))
        return f"is {found}, not {wanted}"
    if want.dtype.kind == "f":
        rounding = ROUNDING[want.itemsize] * largest(want)
        allowed = np.add(rounding if slack is None else slack, float(np.finfo(want.dtype).tiny))
    elif (allowed := slack or 0) < 1:
        return "has other values" if np.count_nonzero(got != want) > allowed * want.size else None
    if not np.allclose(got, want, rtol=0, atol=allowed, equal_nan=True):
        error = np.abs(np.nan_to_num(got.astype(float)) - np.nan_to_num(want)).max()
        return f"is off by {error:.3g} where its largest value is {largest(want):.3g}"
    if slack is not None and np.count_nonzero(finite := np.isfinite(want)) >= MANY:
        gaps = np.subtract(got, want, np.zeros(want.shape), where=finite, dtype=float)
        if np.square(gaps / allowed)[finite].mean() > _CREST**-2:
            return f"is off by {np.sqrt(np.square(gaps).mean()):.3g} throughout"
    return None
