"""Devices, workers and builds."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, Field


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


def _transient_mib() -> int:
    """In a small container, the kernel's own limit would kill the server along with the culprit."""
    return min(8192, available_mib() // 2)


class EngineSettings(BaseModel):
    opencl_device: str | None = Field(
        None, description="Part of an OpenCL device's name, driver or kind, or 'none'."
    )
    threads: int = Field(
        default_factory=available_cores,
        gt=0,
        description="Threads for each lane. Default: the cores that the server may use.",
    )
    memory_budget_mib: int = Field(
        default_factory=lambda: available_mib() * 3 // 5,
        gt=0,
        description="Memory for loaded models. Past it, the least recently used leave until they "
        "are asked for. Default: 60% of the container's or the machine's.",
    )
    idle_version_s: float = Field(
        30,
        ge=0,
        description="A version that takes no traffic leaves memory after this long without a "
        "request, until it is asked for. 0 is never.",
    )
    run_timeout_s: float = Field(
        20, gt=0, description="A run is hung after this, plus ten times its predicted time."
    )
    run_memory_mib: int = Field(
        default_factory=_transient_mib,
        gt=0,
        description="Host memory that one run may take. Default: as --build-memory-mib's.",
    )
    max_plans: int = Field(8, gt=0, description="Input shapes kept compiled for each version.")
    activation_mib: int | None = Field(
        None, gt=0, description="Memory for a plan's intermediates. Larger images run in tiles."
    )
    tune_s: float = Field(30, ge=0, description="Time to tune a plan's kernels. 0 is off.")
    build_timeout_s: float = Field(600, gt=0, description="Time limit on checking or compiling.")
    build_memory_mib: int = Field(
        default_factory=_transient_mib,
        gt=0,
        description="Memory limit on the same. Default: 8192, or half of all memory if less.",
    )
    overlay_device: str | None = Field(
        None, description="As --opencl-device, for the overlay. Default: an accelerator, if any."
    )
    overlay_binary: Path | None = Field(
        None, description="A prebuilt overlay. With it, the overlay is never compiled."
    )
    overlay_array: str = Field("96x32", description="The overlay's rows and columns.")
    overlay_memory_kib: int = Field(9216, gt=0, description="The overlay's on-chip memory.")
    overlay_schedule: Literal["latency", "rate"] = Field(
        "latency", description="Whether the overlay aims at the lowest latency or the highest rate."
    )
