"""What goes into the scheduler and what comes out. Times are absolute, on the caller's clock."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from duolane.server.scheduling.estimator import Estimator

Mode: TypeAlias = Literal["latency", "throughput"]
Reason: TypeAlias = Literal["pinned", "slack", "tight", "spill", "late"]
OverloadCause: TypeAlias = Literal[
    "backlog", "slow", "delayed", "timing", "unmeasured", "queue_full", "priority"
]


class Worker(Struct, frozen=True):
    id: int
    mode: Mode
    device: str  # workers that name the same device take turns on it
    pausable: bool = False
    devices: tuple[str, ...] = ()  # of a group of ranks, which holds them all. `device` names it


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """One way to run a model. Requests share a batch only if they hold the same Route object."""

    worker: Worker
    runner: int  # which of the worker's loaded models; means nothing to the scheduler
    costs: Estimator
    max_rows: int = 1
    # Of a latency route: its time for one row over the throughput lane's, if they were timed side
    # by side. Two estimates made at different moments can be off by more than the lanes differ.
    relative_cost: float | None = None
    is_divisible: bool = False  # a request's rows may run in several pieces
    max_tokens: int = 0  # in a batch that requests share, if its costs go by tokens
    # Of a throughput route: how many times faster it is than ONNX Runtime, by whose runs a
    # deadline counts as tight. A faster engine must not take the latency lane from a caller.
    speedup: float = 1


class Sla(Struct, frozen=True):
    """What a caller asks for beside its inputs."""

    deadline_ms: float | None = None  # None takes the model's default, and 0 is no deadline
    mode: Mode | None = None
    run_late: bool = False
    priority: int = 0
    precision: str | None = None


class Request(Struct, frozen=True):
    id: int
    model: int
    routes: Sequence[Route]
    rows: int = 1
    size_bytes: int = 0
    deadline_ns: int | None = None  # when the run must be over
    allowed_ns: int = 0  # the whole deadline, as its caller stated it
    handling_ns: int = 0  # the part of that spent on decoding and encoding
    mode: Mode | None = None
    run_late: bool = False
    priority: int = 0
    alone: bool = False
    queue_timeout_ns: int = 0  # the longest wait to start; 0 is no limit
    is_probe: bool = False  # a warm-up or a timing of the server's own
    # One caller for each call: a group of cheap calls may be admitted as one request.
    callers: Sequence[str] = ("",)
    # If its routes' costs go by tokens: what each row counts as, and their sum.
    row_tokens: Sequence[int] = ()
    tokens: int = 0
    # Of a step of an admitted pipeline, whose `deadline_ns` is its own:
    share_ns: int = 0  # its part of `allowed_ns`
    grace_ns: int = 0  # how late it may be before the whole is lost
    continues: bool = False  # earlier steps have run, so no newer request takes its place

    @property
    def size(self) -> int:
        """What its cost goes by."""
        return self.tokens or self.rows

    def outranks(self, other: "Request") -> bool:
        """Whether it may take the other's place. Priority 1 is the highest, and 0 the lowest."""
        return not other.continues and 0 < self.priority < (other.priority or self.priority + 1)

    def rows_within(self, size: int) -> int:
        """How many of its first rows come to at most `size`, but at least one."""
        if not self.tokens:
            return min(size, self.rows)
        return max(1, bisect_right(list(accumulate(self.row_tokens[:size])), size))

    def part(self, start: int, stop: int) -> "Request":
        tokens = self.row_tokens[start:stop]
        return replace(self, rows=stop - start, row_tokens=tokens, tokens=sum(tokens))


class Admitted(Struct, frozen=True):
    route: Route
    reason: Reason
    wait_ns: int
    finish_ns: int
    is_trial: bool = False  # too slow by a doubtful estimate, so run without a promise


class TooTight(Struct, frozen=True):
    fastest_ns: int


class TooBusy(Struct, frozen=True):
    cause: OverloadCause
    finish_ns: int
    retry_after_ns: int
    run_ns: int = 0  # what its own run would take just now


Refused: TypeAlias = TooTight | TooBusy


class Start(Struct, frozen=True):
    route: Route
    requests: Sequence[int]
    piece_rows: int = 0  # of a request that runs in pieces: how many of its next rows to run


class Pause(Struct, frozen=True):
    worker: Worker


class Resume(Struct, frozen=True):
    worker: Worker


class Expire(Struct, frozen=True):
    """An admitted request can no longer start in time: a prediction was wrong."""

    request: int


class Displace(Struct, frozen=True):
    """An admitted request gives its place to one of higher priority."""

    request: int
    refusal: TooBusy


Action: TypeAlias = Start | Pause | Resume | Expire | Displace
