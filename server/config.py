"""The server's settings. Each is a flag of `duolane serve` and a DUOLANE_ variable."""

import math
import os
from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from duolane.models.errors import SetupError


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


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DUOLANE_", frozen=True, env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="HTTP port. 0 picks a free one.")
    grpc_port: int = Field(8001, ge=0, le=65535, description="gRPC port. 0 is off.")
    data_dir: Path = Field(
        default_factory=lambda: user_data_path("duolane"),
        description="Where models and caches are kept. Default: ~/.local/share/duolane.",
    )
    demo: bool = Field(False, description="Serve ResNet-18 and print requests to try.")
    opencl_device: str | None = Field(
        None, description="Part of an OpenCL device's name, driver or kind, or 'none'."
    )
    threads: int = Field(
        default_factory=available_cores,
        gt=0,
        description="Threads for each lane. Default: the cores that the server may use.",
    )
    max_queue: int = Field(1024, gt=0, description="Requests that may wait.")
    max_queue_mib: int = Field(1024, gt=0, description="Size of the inputs that may wait.")
    max_body_mib: int = Field(256, gt=0, description="Largest inference request.")
    max_upload_mib: int = Field(8192, gt=0, description="Largest upload, zipped or unzipped.")
    max_megapixels: int = Field(100, gt=0, description="Largest image.")
    max_plans: int = Field(8, gt=0, description="Input shapes kept compiled for each version.")
    activation_mib: int | None = Field(
        None, gt=0, description="Memory for a plan's intermediates. Larger images run in tiles."
    )
    tune_s: float = Field(30, ge=0, description="Time to tune a plan's kernels. 0 is off.")
    build_timeout_s: float = Field(600, gt=0, description="Time limit on checking or compiling.")
    build_memory_mib: int = Field(8192, gt=0, description="Memory limit on the same.")

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()


def read_settings(**flags: Any) -> Settings:
    """Flags that are not None override the environment."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise SetupError(
            f"--{name.replace('_', '-')} (DUOLANE_{name.upper()}) is {problem['input']!r}: "
            f"{problem['msg']}."
        ) from error
