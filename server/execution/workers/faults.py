"""What can become of a worker, and of the requests that were meant for it."""

import signal
from dataclasses import dataclass
from typing import Literal, TypeAlias

from duolane.models.errors import WorkerFailed

# "killed" is from outside: by an operator, or by the kernel for want of memory.
# "overran" is the server's doing: a run took far too long, and other models needed its worker.
Cause: TypeAlias = Literal["killed", "crashed", "hung", "overran"]


@dataclass(frozen=True, slots=True, eq=False)
class Death:
    cause: Cause
    how: str  # ends the sentence "A worker process ..."
    running: int | None  # the runner that it was busy with

    @classmethod
    def of(cls, status: int | None, running: int | None) -> "Death":
        if status is None:
            return cls("crashed", "broke its connection", running)
        cause: Cause = "killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "crashed"
        return cls(cause, f"ended with {describe_ending(status)}", running)


class Unavailable(WorkerFailed):
    """A runner cannot take requests now: it was evicted, or its worker is stuck or starting."""


class Withdrawn(Unavailable):
    """An admitted request lost its place, before it had started."""


class Interrupted(Withdrawn):
    """A worker died during the work."""

    def __init__(self, death: Death) -> None:
        super().__init__(f"A worker process {death.how}.")
        self.death = death


def describe_ending(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status}"
