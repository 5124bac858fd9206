"""The cores and the memory that the server may use, in a container or outside one."""

import math
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What the affinity mask and the container's CPU limit allow, whichever is less."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
        except OSError:
            continue
        if quota.isdecimal():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def divide_cores(
    devices: int, system: Path = Path("/sys/devices/system/cpu")
) -> list[tuple[int, ...]]:
    """Even shares, in which a socket's cores and a core's threads stay together if they can."""

    def position(core: int) -> list[int]:
        with suppress(OSError):
            names = ("physical_package_id", "core_id")
            return [int((system / f"cpu{core}/topology/{name}").read_text()) for name in names]
        return []

    cores = sorted(sorted(os.sched_getaffinity(0)), key=position)
    if devices > len(cores):
        return [(cores[number % len(cores)],) for number in range(devices)]
    starts = (number * len(cores) // devices for number in range(devices + 1))
    return [tuple(cores[start:stop]) for start, stop in pairwise(starts)]


def available_mib(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory or the container's limit, whichever is less."""
    size_bytes = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            size_bytes = min(size_bytes, int((cgroup / name).read_text()))
    return size_bytes >> 20
