"""Timing one engine among several in the same process, and how close its answers must be."""

import time
from collections.abc import Callable
from statistics import median

TOLERANCE = 1e-4  # of the largest output
ROUND_S = 0.25  # for each engine


def time_ms(run: Callable[[], object], gap_s: float = 0, seconds: float = ROUND_S) -> float:
    time.sleep(0.15)  # lets the threads of the engine before this one stop spinning
    run()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        if gap_s:
            time.sleep(gap_s)
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)
