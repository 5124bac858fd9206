"""Starting a child process, and what every child does first."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from duolane.models import errors
from duolane.models.errors import DuolaneError

Value = TypeVar("Value")

# This niceness gets a tenth of a core beside a busy lane. At 19 a job would never finish.
BACKGROUND_NICENESS = 10

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 2000


class Child:
    """Runs `module` in a process group of its own, so that Ctrl-C reaches only the server."""

    def __init__(
        self,
        module: str,
        *arguments: object,
        descriptors: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        command = [sys.executable, "-P", "-m", module, str(os.getpid()), *map(str, arguments)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            pass_fds=descriptors,
            process_group=0,
            # NumPy's BLAS threads would only spin on cores that the engines need.
            env={
                **(env or {}),
                **os.environ,
                "ORT_DISABLE_TELEMETRY": "1",
                "OPENBLAS_NUM_THREADS": "1",
            },
        )
        self.pid = self._process.pid
        self.is_paused = False

    def set_paused(self, paused: bool) -> None:
        if paused != self.is_paused:
            self.is_paused = paused
            self._signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> int:
        """Kill the child, and return its exit status or the negated signal."""
        self._signal(signal.SIGKILL)
        return self._process.wait()

    def abandon(self, patience_s: float = 0) -> int | None:
        """Wait for the exit status, or kill and return None. A stuck driver could block `end`."""
        try:
            return self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self._signal(signal.SIGKILL)
            threading.Thread(target=self._process.wait, daemon=True).start()
            return None

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)


def as_argument(value: object) -> str:
    """A dataclass of plain values and paths, for a child's command line."""
    return msgspec.json.encode(value, enc_hook=os.fspath).decode()


def from_argument(text: str, kind: type[Value]) -> Value:
    return msgspec.json.decode(text, type=kind, dec_hook=lambda _, path: Path(path))


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def enter_child() -> list[str]:
    """Arrange to die with the server, and return the arguments given to `Child`."""
    die_with_parent()
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The server has ended already.")
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or writing to the terminal could stop us
    return sys.argv[2:]


class Failure(Struct, frozen=True):
    """An error on its way from a child to the server."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception, cache_dir: Path) -> "Failure":
        kind, message = type(error).__name__, str(error)
        if not isinstance(error, DuolaneError):
            kind, message = errors.WorkerFailed.__name__, f"{kind}: {message}"
        for folder in (cache_dir.parent, sys.prefix):  # callers never see the server's paths
            message = message.replace(f"{folder}/", "")
        return cls(kind, message[:_LONGEST_MESSAGE])

    def as_error(self) -> DuolaneError:
        kind = getattr(errors, self.kind, None)
        is_ours = isinstance(kind, type) and issubclass(kind, DuolaneError)
        error: DuolaneError = (kind if kind and is_ours else errors.WorkerFailed)(self.message)
        return error
