"""Pins each of PoCL 3's threads to cores of its own.

Two threads that are woken together often land on one core and stay there. PoCL does not say which
threads are its own, so they are taken to be those that start during the first query for devices.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyopencl as cl

COUNT_VARIABLE = "POCL_MAX_PTHREAD_COUNT"  # renamed in PoCL 4


def get_devices_and_pin(platform: cl.Platform) -> list[cl.Device]:
    """Nothing is pinned unless exactly one thread started for each compute unit."""
    before = _thread_ids()
    found = list(platform.get_devices())
    started = sorted(_thread_ids() - before)
    if [len(started)] == [device.max_compute_units for device in found]:
        _pin(started)
    return found


def _thread_ids() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").glob("*")}


def _pin(threads: list[int]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(threads) <= len(cores):
        for index, thread in enumerate(threads):
            with suppress(OSError):  # a sandbox may forbid it, which costs only speed
                os.sched_setaffinity(thread, cores[index :: len(threads)])
