"""How far a variant's outputs are from the original's, added up sample by sample."""

from collections import defaultdict
from math import sqrt
from statistics import fmean

import numpy as np

from duolane.models.quantize.report import Fidelity
from duolane.models.spec import Tensor, Tensors


class FidelityTally:
    def __init__(self, scores: str | None) -> None:
        """`scores` names the output whose largest value is the answer, if there is one."""
        self._scores = scores
        self._agreeing = self._rows = 0
        self._wrong: dict[str, float] = defaultdict(float)
        self._whole: dict[str, float] = defaultdict(float)
        self._is_finite = True
        self._cosines: list[float] = []

    def add(self, expected: Tensors, actual: Tensors) -> None:
        for name, want in expected.items():
            got = actual[name]
            if want.dtype.kind == "f":
                self._add_floats(name, want, got)
            else:
                self._whole[name] += want.size
                self._wrong[name] += (got != want).sum() if got.shape == want.shape else want.size
        if self._scores:
            want, got = (top_classes(each[self._scores]) for each in (expected, actual))
            self._rows += len(want)
            self._agreeing += int((want == got).sum())

    def add_embeddings(self, expected: Tensor, actual: Tensor) -> None:
        want, got = expected.astype(np.float64), actual.astype(np.float64)
        lengths = np.linalg.norm(want) * np.linalg.norm(got)
        if 0 < lengths < np.inf:
            self._cosines.append(float(want @ got / lengths))
        else:  # one of them has no direction
            self._cosines.append(float(np.array_equal(want, got, equal_nan=True)))

    def fidelity(self) -> Fidelity:
        errors = [
            sqrt(self._wrong[name] / whole) if whole else float(self._wrong[name] > 0)
            for name, whole in self._whole.items()
        ]
        return Fidelity(
            top1_agreement=round(self._agreeing / self._rows, 4) if self._rows else None,
            # One layer alone moves it by millionths, and the layers are ranked by that.
            cosine=round(fmean(self._cosines), 8) if self._cosines else None,
            output_error=float(f"{max(errors):.4g}"),
            is_finite=self._is_finite,
        )

    def _add_floats(self, name: str, want: Tensor, got: Tensor) -> None:
        if got.shape != want.shape:  # as when a detector keeps other boxes
            got = np.zeros_like(want)
        usable = np.isfinite(want)
        self._is_finite &= bool(np.isfinite(got[usable]).all())
        usable &= np.isfinite(got)
        values = want[usable].astype(np.float64)
        self._whole[name] += np.square(values).sum()
        self._wrong[name] += np.square(got[usable] - values).sum()


def holds_scores(output: Tensor, inputs: Tensors) -> bool:
    """Whether it is one list of numbers for each row, with any axes of size 1 around that."""
    if output.ndim == 1 and any(x.shape[:1] == output.shape for x in inputs.values()):
        return False  # one number for each row
    sides = output.shape[1:] or output.shape
    return output.dtype.kind == "f" and output.size > 1 and sum(side > 1 for side in sides) == 1


def by_row(scores: Tensor) -> Tensor:
    return scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)


def top_classes(scores: Tensor) -> Tensor:
    classes: Tensor = by_row(scores).argmax(axis=1)
    return classes
