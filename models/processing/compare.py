"""Whether two runs gave the same answer."""

import numpy as np

from duolane.models.spec import Tensors

# Of an output's largest value. Summing in another order stays far below these.
ROUNDING = {2: 2e-2, 4: 1e-3, 8: 1e-6}  # by bytes per float


def difference(expected: Tensors, actual: Tensors) -> str | None:
    """The first way in which `actual` differs by more than rounding, if any."""
    for name, want in expected.items():
        if name not in actual:
            return f"output {name!r} is missing"
        got = actual[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            found, wanted = (f"{tensor.dtype}{list(tensor.shape)}" for tensor in (got, want))
            return f"output {name!r} is {found}, not {wanted}"
        if want.dtype.kind != "f":
            if not np.array_equal(got, want):
                return f"output {name!r} has other values"
            continue
        largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        allowed = ROUNDING[want.itemsize] * largest + float(np.finfo(want.dtype).tiny)
        if not np.allclose(got, want, rtol=0, atol=allowed, equal_nan=True):
            error = np.abs(np.nan_to_num(got.astype(float)) - np.nan_to_num(want)).max()
            return f"output {name!r} is off by {error:.3g} where its largest value is {largest:.3g}"
    return None
