"""The interface between the server and an inference engine."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from duolane.models.spec import Shapes, Tensors

HOST = "cpu"


def is_host(place: str) -> bool:
    """Whether the scheduler's device of this name is made of the host's cores, as "cpu:1" is."""
    return place.startswith(HOST)


@dataclass(frozen=True, slots=True)
class Device:
    backend: str
    index: int  # among the devices that this backend lists
    name: str
    kind: Literal["cpu", "gpu", "accelerator"]
    driver: str
    # The hardware underneath: HOST, or "pci:<bus id>" as in "pci:0000:3b:00". Devices of two
    # backends with the same value compete for it, so the scheduler treats them as one.
    hardware: str
    has_fp16: bool = False  # it computes in 16-bit floats
    memory_bytes: int = 0  # of a GPU, if it tells


@dataclass(frozen=True, slots=True)
class Survey:
    """The devices that one backend found on this machine, and those that it will use."""

    found: tuple[Device, ...] = ()
    chosen: tuple[Device, ...] = ()
    notes: tuple[str, ...] = ()  # why a device that one would expect is not used
    fingerprints: tuple[str, ...] = ()  # of a Compiler, for each chosen device
    preferred: tuple[Device, ...] = ()  # of the overlay's chosen devices, those that `auto` takes
    problem: str | None = None  # why a GPU that the server was given cannot be used


class Runner(Protocol):
    """One loaded model. Called from one thread; `run` blocks until outputs are on the host."""

    def run(self, inputs: Tensors) -> Tensors:
        """Keeps no reference to `inputs`. The outputs belong to the caller."""

    def close(self) -> None: ...


class WarmingRunner(ABC):
    """A `Runner` whose first run of each shape is far slower than the others."""

    @abstractmethod
    def warm_up(self, inputs: Tensors) -> Generator[None, None, None]:
        """Get ready for inputs of these shapes, in steps as for `Loading`."""


# Loading yields between steps of a few milliseconds, so that a worker can serve in between.
Loading: TypeAlias = Generator[None, None, Runner]


class Backend(Protocol):
    """An engine, bound to one device."""

    def load(self, source: Path) -> Loading:
        """Load an ONNX file or, if this backend is a `Compiler`, a folder that it built.

        Never compiles, and never falls back: it raises UnsupportedModel with the reason.
        """


@dataclass(frozen=True, slots=True)
class BuildRequest:
    """What to compile a plan for."""

    model: Path
    shapes: Shapes  # of every input; the plan serves exactly these
    host_nodes: tuple[str, ...] = ()
    memory_budget_bytes: int | None = None  # for intermediates; None is the device's own limit
    tune_s: float = 0.0  # time to spend searching for faster kernels
    earlier: Path | None = None  # a folder built for other shapes, whose weights it may share


@dataclass(frozen=True, slots=True)
class BuildReport:
    """Where a built model's nodes run, and how large its plan is."""

    nodes_on_device: int  # counted in the model as uploaded
    nodes_on_host: int
    host_reasons: tuple[str, ...]  # why nodes run on the host, one line per cause
    kernels: int
    activation_bytes: int


@dataclass(frozen=True, slots=True)
class Reach:
    """What a plan runs besides the shapes that it was built for."""

    longest: int = 0  # sequences of any length up to this, and any number of them
    padded_to: tuple[int, ...] = ()  # if it takes those one at a time, padded to these lengths
    any_rows: bool = False  # rows of its shapes, all at once
    reason: str | None = None  # why the sequences of a model that has them are not packed


class Compiler(Backend, Protocol):
    """A backend that does its slow work ahead of time, in the builder process."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever a built folder stops being valid: device, driver or compiler."""

    def build(self, request: BuildRequest, folder: Path) -> BuildReport:
        """Fill the empty `folder` with all that `load` needs. It may be renamed afterwards.

        Raises UnsupportedModel with the reason.
        """


def load_now(backend: Backend, source: Path) -> Runner:
    """Load without pausing between steps."""
    loading = backend.load(source)
    while True:
        try:
            next(loading)
        except StopIteration as done:
            runner: Runner = done.value
            return runner
