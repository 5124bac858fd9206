"""Finds the SLA capacity: the highest rate at which every class is on time often enough."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from duolane.server.loadgen.report import Report

TARGET = 0.95
_PRECISION = 1.1  # of the lowest rate that failed to the highest that held
_MAX_HALVINGS = 3  # a deadline that is missed at an eighth of the guess is not missed for load
_MAX_RUNS = 14


@dataclass(frozen=True, slots=True)
class Capacity:
    target: float
    held: Report | None  # the fastest run that met the target, if any did
    failed: Report | None  # the slowest run that missed it, if any did
    runs: Sequence[Report]  # by rate


def find_capacity(
    run_at: Callable[[float], Report], guess: float, target: float = TARGET
) -> Capacity:
    """Doubles or halves the rate from `guess` until the capacity is bracketed, then bisects."""
    runs: dict[float, Report] = {}
    held, failed = 0.0, math.inf
    rate = guess
    while len(runs) < _MAX_RUNS and failed > held * _PRECISION and rate >= guess / 2**_MAX_HALVINGS:
        runs[rate] = run_at(rate)
        if runs[rate].worst_share >= target:
            held = rate
        else:
            failed = rate
        rate = _next_rate(held, failed)
    return Capacity(target, runs.get(held), runs.get(failed), [runs[r] for r in sorted(runs)])


def _next_rate(held: float, failed: float) -> float:
    if failed == math.inf:
        return held * 2
    return math.sqrt(held * failed) if held else failed / 2
