"""Finds out whether a model's answers depend on chance, so that no two runs can be compared."""

from collections.abc import Set

from duolane.backends.base import Runner
from duolane.models.errors import BadInput
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensors

_DRAWING = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
    "Dropout",  # only in training mode
}
_REPEATS = 4  # a draw among a few values may well come out the same once


def random_operators(operators: Set[str], runner: Runner, sample: Tensors) -> tuple[str, ...]:
    """Those of the model's `operators` that draw random numbers, if its answers show it."""
    if not (drawing := _DRAWING & operators):
        return ()
    first = runner.run(sample)
    try:
        varies = any(difference(first, runner.run(sample)) for _ in range(_REPEATS))
    except BadInput:  # it ran before, so chance decides even that
        varies = True
    return tuple(sorted(drawing - {"Dropout"} or drawing)) if varies else ()
