"""The cores and the memory that the server may use, in a container or outside one."""

import math
import os
from contextlib import suppress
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


def available_mib(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory or the container's limit, whichever is less."""
    size_bytes = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            size_bytes = min(size_bytes, int((cgroup / name).read_text()))
    return size_bytes >> 20
