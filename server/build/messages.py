"""Jobs for the builder process, and what they report. Each writes into a folder of its own."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct

from duolane.backends.base import BuildReport, Device, Reach
from duolane.backends.graph.tiling.sizes import PictureSizes
from duolane.backends.sequences import Packing
from duolane.backends.steps import GeneratorReport
from duolane.models.quantize.report import Precision
from duolane.models.spec import ModelSpec, Shape
from duolane.server.execution.batching import Batching

JOB_FILE = "job.json"
RESULT_FILE = "result.json"
FAILURE_FILE = "failure.json"
PROGRESS_FILE = "progress.json"
SAMPLE_FILE = "sample.npz"
VARIANT_FILE = "variant.onnx"
GENERATOR_FOLDER = "generator"
SHARDS_FOLDER = "shards"

MOST_TOKENS = 8192  # that one plan for any length is built for


class _BuildJob(Struct, tag=True, frozen=True):
    pass


class Link(_BuildJob, frozen=True):
    """Leaves the model under the name `digest`, with its external data beside it."""

    model: str
    companions: dict[str, str]
    digest: str  # of all these files


class Linked(Struct, frozen=True):
    pass


class Examine(_BuildJob, frozen=True):
    """Check an upload. Leaves `sample-<i>.npz`: inputs that run, one for each shape to prepare."""

    model: str
    config: str  # as JSON
    samples: str | None
    tokenizer: str | None = None
    revision: int = 6  # raise it when old findings are no longer good enough
    run_timeout_s: float = 20  # for a model with a Loop, which may never end


class Sequences(Struct, frozen=True):
    """Of a model whose inputs vary only in their rows and their length."""

    packing: Packing
    longest: int  # the length to plan for
    is_limit: bool  # the model fails on longer ones


class Findings(Struct, frozen=True):
    spec: ModelSpec
    batching: Batching
    sample_run_ns: tuple[int, ...]  # rough; empty if no input could be made up
    sample_failure: str | None = None
    adapted: str | None = None  # a file in the folder, which engines open in place of the model
    sequences: Sequences | None = None
    sample_outputs: tuple[dict[str, Shape], ...] = ()  # their shapes, for each sample
    random_operators: tuple[str, ...] = ()  # which make its answers differ from run to run
    lacks_tokens: bool = False  # it fails on the highest id of a tokenizer that came without `text`


class Compile(_BuildJob, frozen=True):
    """Leaves `plan/`, `inputs.npz` to time it with, and the trials that `check_plan` reads."""

    model: str
    device: Device
    compiler: str
    shapes: dict[str, Shape]
    sample: str | None
    host_nodes: tuple[str, ...]
    memory_budget_bytes: int | None
    tune_s: float = 0
    is_first: bool = False  # of the model's plans: it should serve other shapes too, if it can
    sequences: Sequences | None = None
    lengths: tuple[int, ...] = ()  # to pad to, if the sequences cannot be packed
    wants_rows: bool = False  # its rows are independent, and worth batching
    earlier: str | None = None  # see BuildRequest
    revision: int = 3  # raise it when old folders are no longer good enough


class Compiled(Struct, frozen=True):
    report: BuildReport
    run_ns: int  # rough; 0 if it was not run
    reach: Reach = Reach()
    pictures: PictureSizes | None = None


class BuildGenerator(_BuildJob, frozen=True):
    """Leaves GENERATOR_FOLDER. See GeneratorRequest."""

    model: str
    device: Device
    compiler: str
    context: int
    cache_tokens: int | None
    most_cache_bytes: int
    revision: int = 1  # raise it when old folders are no longer good enough


class BuiltGenerator(Struct, frozen=True):
    report: GeneratorReport


class Shard(_BuildJob, frozen=True):
    """Leaves SHARDS_FOLDER and, for a model that takes tensors, what `check_plan` reads."""

    model: str
    sample: str | None = None
    shapes: tuple[Shape, ...] = ()  # the sample's
    sequences: Sequences | None = None
    # Of a language model. See GeneratorRequest.
    context: int = 0
    cache_tokens: int | None = None
    most_cache_bytes: int = 0
    devices: tuple[Device, ...] = ()  # of each rank
    compilers: tuple[str, ...] = ()
    revision: int = 1  # raise it when old folders are no longer good enough


class PartSize(Struct, frozen=True):
    weight_bytes: int
    other_bytes: int  # its intermediates, or its KV cache


class Sharded(Struct, frozen=True):
    sizes: tuple[PartSize, ...]  # of each rank
    all_reduces: int  # in one run
    compiled: Compiled | None = None
    generator: GeneratorReport | None = None  # rank 0's

    @property
    def rank_bytes(self) -> list[int]:
        return [size.weight_bytes + size.other_bytes for size in self.sizes]


class Outline(_BuildJob, frozen=True):
    """Reports the model's graph as it runs on `device`, or without one on ONNX Runtime."""

    model: str
    device: Device | None
    sample: str | None
    host_nodes: tuple[str, ...]
    memory_budget_bytes: int | None


class Quantize(_BuildJob, frozen=True):
    """Leaves VARIANT_FILE and one SAMPLE_FILE. PROGRESS_FILE holds a `Progress` meanwhile."""

    model: str
    config: str  # as JSON
    tokenizer: str | None
    samples: tuple[tuple[str, str], ...]  # each file's name as it was sent, and its path
    precision: Precision
    floor: str  # as JSON
    max_pixels: int
    max_bytes: int  # that the zips may expand to


class Progress(Struct, frozen=True):
    step: str
    share: float  # of the whole job


Tell: TypeAlias = Callable[[Progress], None]


class Quantized(Struct, frozen=True):
    report: str  # as JSON, without speeds


class BuildDemo(_BuildJob, frozen=True):
    """Leaves `model.onnx`."""

    trained: bool


class Demo(Struct, frozen=True):
    labels: tuple[str, ...]


Job: TypeAlias = Link | Examine | Compile | BuildGenerator | Shard | Outline | Quantize | BuildDemo


def devices_of(job: Job) -> tuple[Device, ...]:
    """Those on which it loads what it has built."""
    if isinstance(job, Shard):
        return job.devices
    return (job.device,) if isinstance(job, Compile | BuildGenerator) else ()
