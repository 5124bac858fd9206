"""The server's settings, in the order of `duolane serve --help`."""

import re
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from duolane.models.errors import SetupError
from duolane.models.names import NAME_PATTERN
from duolane.server.config.engine import available_cores, available_mib


def _default_limit_mib() -> int:
    """At most half, so that a run or a build fails before the kernel kills the whole container."""
    return min(8192, available_mib() // 2)


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DUOLANE_", frozen=True, env_ignore_empty=True)

    # Where the server listens, and who may call it
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="HTTP port. 0 picks a free one.")
    grpc_port: int = Field(8001, ge=0, le=65535, description="gRPC port. 0 is off.")
    api_keys: Path | None = Field(
        None, description="A file of `SCOPE KEY` lines. With it, callers need a key."
    )
    no_auth: bool = Field(False, description="Listen beyond loopback without keys.")
    no_downloads: bool = Field(False, description="Give no caller a model's files.")
    public_metrics: bool = Field(False, description="Let /metrics be read without a key.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for both ports.")
    tls_key: Path | None = Field(None, description="Its PEM private key.")
    allowed_hosts: str = Field(
        "", description="More names for a server without keys, separated by commas, or *."
    )
    strict_hosts: bool = Field(
        False, description="With --no-auth, refuse other names even from what seems no browser."
    )
    allowed_origins: str = Field(
        "", description="Other origins whose pages may call the server, separated by commas."
    )
    shutdown_delay_s: float = Field(
        0, ge=0, description="Time to go on serving after SIGTERM, while not ready."
    )
    shutdown_timeout_s: float = Field(
        20, gt=0, description="Time that admitted requests then get to finish."
    )

    # Where models come from and are kept
    data_dir: Path = Field(
        default_factory=lambda: user_data_path("duolane"),
        description="Where models and caches are kept. Default: ~/.local/share/duolane.",
    )
    store: str | None = Field(
        None, description="Keep models in a bucket that replicas share: s3://bucket/prefix."
    )
    model_repository: Path | None = Field(
        None, description="Serve a folder of ONNX files, or one laid out as for Triton."
    )
    model_name: str | None = Field(
        None,
        pattern=f"^{NAME_PATTERN}$",
        description="What to call the repository's model, if it holds only one.",
    )
    ready_despite_failures: bool = Field(
        False, description="Become ready even if some of the repository's models fail to load."
    )
    read_only: bool = Field(False, description="Refuse every change to the models with a 403.")
    demo: bool = Field(False, description="Serve ResNet-18 and print requests to try.")

    # Devices, workers and builds
    opencl_device: str | None = Field(
        None, description="Part of an OpenCL device's name, driver or kind, or 'none'."
    )
    cuda: Literal["auto", "required", "none"] = Field(
        "auto",
        description="With auto, the server stays unready if it has ONNX Runtime's CUDA build and "
        "sees GPUs, but can use none. With required, it needs a GPU, and all of them to work.",
    )
    threads: int = Field(
        default_factory=available_cores,
        gt=0,
        description="Threads for each lane. Default: the cores that the server may use.",
    )
    cpu_devices: int = Field(
        1,
        gt=0,
        le=64,
        description="Divide the cores, the threads and the memory budget into so many devices, "
        "each with its own workers.",
    )
    shard_hosts: str = Field(
        "",
        description="Other hosts, separated by commas, each of which is one more device for "
        "sharded models. MPI reaches them by SSH, and then listens without authentication.",
    )
    memory_budget_mib: int = Field(
        default_factory=lambda: available_mib() * 3 // 5,
        gt=0,
        description="Memory for loaded models. Past it, the least recently used leave until they "
        "are asked for. Default: 60% of the container's or the machine's.",
    )
    gpu_memory_budget_mib: int | None = Field(
        None, gt=0, description="The same for each GPU. Default: 80% of its memory."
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
        default_factory=_default_limit_mib,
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
        default_factory=_default_limit_mib,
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

    # How much a caller may send, and how slowly
    max_queue: int = Field(1024, gt=0, description="Requests that may wait.")
    max_queue_mib: int = Field(
        1024, gt=0, description="Size of the inputs that may wait, and of bodies and answers."
    )
    max_body_mib: int = Field(256, gt=0, description="Largest inference request.")
    max_upload_mib: int = Field(8192, gt=0, description="Largest upload, zipped or unzipped.")
    max_megapixels: int = Field(100, gt=0, description="Largest image.")
    max_tensor_mib: int | None = Field(
        None, gt=0, description="Largest inputs of one request, decoded. Default: --max-body-mib."
    )
    max_output_mib: int = Field(256, gt=0, description="Largest outputs of one request.")
    max_json_depth: int = Field(64, ge=8, le=256, description="Deepest nesting in a request.")
    max_json_values: int = Field(20_000_000, gt=0, description="Most values in a JSON request.")
    max_header_kib: int = Field(64, gt=0, description="Largest URL and headers, together.")
    max_connections: int = Field(10_000, gt=0, description="Open connections on each port.")
    client_timeout_s: float = Field(
        30, gt=0, description="Longest that a client may stall in sending or reading."
    )
    min_client_kib_s: float = Field(
        4, gt=0, description="Slowest that it may keep sending or reading, in KiB/s."
    )

    # Logs and traces
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least that is logged."
    )
    log_format: Literal["text", "json"] = Field("text", description="json is one object a line.")
    log_requests: bool = Field(
        False, description="Log every request to a model, and not only the misses."
    )
    otlp_endpoint: str | None = Field(
        None,
        description="Send traces to this OTLP/HTTP collector, as in http://localhost:4318. "
        "Default: OTEL_EXPORTER_OTLP_ENDPOINT, or no traces.",
    )
    trace_ratio: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of requests to trace, of those without a traceparent. "
        "Default: OTEL_TRACES_SAMPLER, or all.",
    )

    @property
    def device_threads(self) -> int:
        return max(1, self.threads // self.cpu_devices)

    @property
    def hosts(self) -> list[str]:
        return _listed(self.shard_hosts)

    @field_validator("shard_hosts")
    @classmethod
    def _check_hosts(cls, text: str) -> str:
        hosts = _listed(text)
        if len({*hosts}) < len(hosts) or not all(
            re.fullmatch(r"\w[\w.-]*", h, re.A) for h in hosts
        ):
            raise ValueError("give each host's name or IPv4 address once, separated by commas")
        return text

    @field_validator("data_dir")
    @classmethod
    def _make_absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @field_validator("model_repository")
    @classmethod
    def _keep_links(cls, path: Path | None) -> Path | None:
        # A link into another container, as KServe makes for an image, works only unresolved.
        return path and path.expanduser().absolute()

    @field_validator("store")
    @classmethod
    def _check_bucket(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"s3://[\w.-]+(/.*)?", url):
            raise ValueError("write s3://bucket or s3://bucket/prefix. A folder is --data-dir")
        return url

    @field_validator("otlp_endpoint")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
            raise ValueError("give an http:// or https:// address, as in http://localhost:4318")
        return url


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
