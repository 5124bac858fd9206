"""The server's clock, as the page reads it."""

import time

# Fixed once, so that the history stays in order when the system's clock is set.
_OFFSET_NS = time.time_ns() - time.monotonic_ns()


def epoch_ms(monotonic_ns: int) -> float:
    return (monotonic_ns + _OFFSET_NS) // 1000 / 1000


def ms(ns: int) -> float:
    return ns // 1000 / 1000


def monotonic_ns_of(epoch_ms: float) -> int:
    return int(epoch_ms * 1e6) - _OFFSET_NS
