"""What the server and a worker say to each other: MessagePack, one message to a packet."""

from typing import TypeAlias

from msgspec import Struct

from duolane.backends.base import Device, Survey
from duolane.backends.catalog import Catalog
from duolane.backends.sequences import Packing
from duolane.server.execution.workers.arena import Placed
from duolane.server.execution.workers.chain import Chain
from duolane.server.execution.workers.child import Failure

LARGEST_PACKET = 1 << 17
CRASH_STATUS = 70  # of a rank that has met an error


class Rank(Struct, frozen=True):
    place: str  # its device, as the scheduler names it
    device: Device
    cores: tuple[int, ...] = ()  # none is all
    host: str | None = None  # if it is not the server's


class GroupSetup(Struct, frozen=True):
    """On the command line of every rank."""

    catalog: Catalog
    ranks: tuple[Rank, ...]
    run_memory_mib: int
    niceness: int


class _Message(Struct, tag=True, array_like=True, frozen=True):
    pass


class Look(_Message, frozen=True):
    call: int
    backend: str
    wanted: str | None


class WarmUp(Struct, frozen=True):
    """The runs that a load ends with, so that no request is the first of its size."""

    samples: tuple[str, ...]  # their files
    sizes: tuple[int, ...]  # in rows


class Load(_Message, frozen=True):
    """A runner that is in memory already is loaded afresh."""

    call: int  # names the runner from then on
    device: Device
    source: str
    is_shared: bool = False  # another worker maps the same weights, and is charged for them
    generator_bytes: int = 0  # if it is a generator: its weights and its whole cache
    warm_up: WarmUp | None = None


class Unload(_Message, frozen=True):
    runner: int


class Run(_Message, frozen=True):
    runner: int
    inputs: list[Placed]
    sizes: tuple[int, ...]  # see `run_in_sizes`
    most_bytes: int  # of the outputs; 0 is no limit
    is_watched: bool  # `Ran.delay_ns` is wanted
    packing: Packing | None = None  # if the rows are sequences, and the outputs are to be flat
    chain: Chain | None = None  # to run in place of `runner` alone


class Done(_Message, frozen=True):
    """Answers a Look or a Load."""

    call: int
    survey: Survey | None = None
    failure: Failure | None = None
    load_ns: int = 0
    size_bytes: int = 0
    gpu_bytes: int = 0


class Ran(_Message, frozen=True):
    outputs: list[Placed]
    run_ns: int
    grown_bytes: int  # what the runner's memory has gained
    failure: Failure | None = None
    delay_ns: int | None = None  # for which the run's threads, summed, waited for a processor
    gpu_grown_bytes: int = 0
    all_reduce_ns: int = 0  # of `run_ns`, in a group


Command: TypeAlias = Look | Load | Unload | Run
Reply: TypeAlias = Done | Ran
