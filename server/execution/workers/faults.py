"""What can become of a worker, and of the requests that were meant for it."""

import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from duolane.models.errors import DeviceFull, DuolaneError, WorkerFailed

# "killed" is from outside: by an operator, or by the kernel for want of memory.
# "overran" is the server's doing: a run took far too long, and other models needed its worker.
# "lost" is its GPU's context, which only a new process can open again.
Cause: TypeAlias = Literal["killed", "crashed", "hung", "overran", "lost"]

# For one load or request. Each frees a share of the GPU, and a run that needs more is refused.
MOST_EVICTION_ROUNDS = 4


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


class Crowded(Unavailable):
    """A load or a run found its GPU full. It may be tried again once other models have left."""

    def __init__(self, cause: DuolaneError, make_room: Callable[[], Awaitable[bool]]) -> None:
        super().__init__(str(cause))
        self._make_room = make_room

    async def make_room(self, rounds: int) -> None:
        """Raises DeviceFull if there is none to make. `rounds` counts the work's earlier tries."""
        if rounds >= MOST_EVICTION_ROUNDS or not await self._make_room():
            raise DeviceFull(f"{self} Evicting models did not make room. Retry, or send less.")


class Withdrawn(Unavailable):
    """An admitted request lost its place, before it had started."""


class Interrupted(Withdrawn):
    """A worker died during the work."""

    def __init__(self, death: Death) -> None:
        super().__init__(f"A worker process {death.how}.")
        self.death = death


def describe_ending(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status}"
