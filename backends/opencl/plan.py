"""What the compiler hands to the runtime: plain data, with no driver and no graph in it.

A plan addresses two blocks of device memory. The *weights* are constant. The *arena* holds inputs,
outputs and everything in between. Every kernel takes both, then one byte offset per operand.
"""

from dataclasses import dataclass, field
from typing import Literal

from duolane.backends.graph.packing.layout import PackedLayout
from duolane.backends.graph.tiling.layout import Tiling
from duolane.models.spec import Shape

HUGE_PAGE = 2 << 20
FP16 = "cl_khr_fp16"
HALF_FLAGS = ("avx512_fp16", "asimdhp")  # of processors that multiply float16 themselves


@dataclass(frozen=True, slots=True)
class Target:
    """All that the compiler knows about a device."""

    family: Literal["cpu", "gpu"]
    lanes: int  # floats in one vector register
    registers: int  # vector registers
    threads: int  # work-groups that run at once
    max_buffer_bytes: int
    # Instruction sets that the processor has and that its driver may not use unless told to.
    features: tuple[str, ...] = ()
    # Whether work-groups are threads of this process, on Linux and x86-64. See `PersistentKernel`.
    host_threads: bool = False
    group_items: int = 1  # the most that a work-group may have
    local_bytes: int = 0  # the local memory that it may use
    abilities: tuple[str, ...] = ()  # the processor's flags and OpenCL extensions that matter
    dot: str | None = None  # one of dots.DOTS, once the builder has probed for it

    @property
    def takes_halves(self) -> bool:
        """A GPU's kernels only load and store them, which needs no extension."""
        return self.family == "gpu" or FP16 in self.abilities

    @property
    def has_half_arithmetic(self) -> bool:
        return self.family == "cpu" and any(flag in self.abilities for flag in HALF_FLAGS)

    def group_of(self, items: int) -> int:
        """The largest power of two that is within both `items` and a work-group's limit."""
        return 1 << (min(items, self.group_items).bit_length() - 1)


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the model, in row-major order in the arena."""

    name: str
    dtype: str
    shape: Shape
    offset: int
    rows: int | None = None  # the run-time count that says how much of its first axis is in use


@dataclass(frozen=True, slots=True)
class Indices:
    """A tensor of indices into an axis of `size`. A run fails if one is out of range."""

    port: Port
    size: int


@dataclass(frozen=True, slots=True)
class TracedTensor:
    """Where and when an intermediate tensor is in the arena, so that a check can read it."""

    port: Port  # whose offset is that of its first element
    strides: tuple[int, ...]  # in bytes
    after: int  # it is there when this many launches have run


@dataclass(frozen=True, slots=True)
class Extent:
    """How much of a grid is needed: `times` items for each `per` of `each` * a run-time count."""

    kind: int
    each: int = 1
    per: int = 1
    times: int = 1

    def items(self, count: int) -> int:
        return -(-count * self.each // self.per) * self.times


@dataclass(frozen=True, slots=True)
class Launch:
    """One launch of a kernel, with the byte offset of each of its operands."""

    kernel: str
    offsets: tuple[int, ...]
    grid: tuple[int, ...]
    group: tuple[int, ...] | None  # None leaves the work-group's size to the driver
    layer: str  # the tensor that this launch helps to compute, by its name in the model
    flops: int  # arithmetic as performed, so after Winograd's savings
    extent: Extent | None = None  # without one, the whole grid runs
    parts: tuple[tuple[str, int], ...] = ()  # each layer and its flops, if it computes several

    @property
    def layers(self) -> tuple[tuple[str, int], ...]:
        return self.parts or ((self.layer, self.flops),)


@dataclass(frozen=True, slots=True)
class PersistentKernel:
    """A single kernel that runs all of a plan's launches, shared among its work-groups.

    A CPU driver puts its threads to sleep between launches, and waking them can take longer than a
    layer does. The kernel's third argument is `state_bytes` of zeros, which it leaves ready for the
    next run. They begin with 64-bit clock readings: the start, then the end of each launch. The
    last two arguments are the first launch to run, and the one to stop before.
    """

    kernel: str
    groups: int
    state_bytes: int


@dataclass(frozen=True, slots=True)
class AllReduce:
    """Floats in the arena that the ranks of a sharded model replace with their sum."""

    after: int  # when this many launches have run
    offset: int
    floats: int  # in all, or in a row if a run-time count says how many are in use
    rows: int | None = None
    tile: tuple[int, int] | None = (
        None  # rows and columns, if it lies in tiles, row of tiles by row
    )


@dataclass(frozen=True, slots=True)
class Plan:
    """A compiled model: for fixed input shapes, or with `packed` rows of any number."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
    arena_bytes: int
    weight_bytes: int
    persistent: PersistentKernel | None = (
        None  # without one, the runtime enqueues the launches one by one
    )
    indices: tuple[Indices, ...] = ()
    tiling: Tiling | None = None
    dot: str | None = None  # how it multiplies bytes, if it does
    layers: tuple[TracedTensor, ...] = ()
    packed: PackedLayout | None = None
    all_reduces: tuple[AllReduce, ...] = ()  # of one rank's part, in running order
    shared_bytes: int = 0  # where its own weights begin, behind those of another plan
    # What a later plan needs to share these weights: the offset and size of each in the first
    # file, and for each layer the option that decided their order.
    constants: tuple[tuple[int, int], ...] = ()
    options: dict[str, str] = field(default_factory=dict)

    @property
    def activation_bytes(self) -> int:
        return self.arena_bytes + (self.tiling.other_bytes if self.tiling else 0)
