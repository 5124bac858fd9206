"""The server's handle on a group of ranks, which MPI starts and which it takes for one worker.

Rank 0 inherits the worker's socket and arena through `mpiexec`, and speaks for all.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from duolane.backends.base import is_host
from duolane.backends.catalog import Catalog
from duolane.models.errors import BadConfig, DuolaneError
from duolane.server.execution.workers.child import Child, as_argument
from duolane.server.execution.workers.faults import Death
from duolane.server.execution.workers.messages import CRASH_STATUS, GroupSetup, Ran, Rank
from duolane.server.execution.workers.process import WorkerProcess, used_cpu_s

LAUNCH = "duolane.server.execution.workers.exec_main"
RANK_MAIN = "duolane.server.execution.workers.rank_main"
WATCH_S = 1

_ALGORITHM = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM"
_SSH = "-o BatchMode=yes -o ConnectTimeout=5 -o ServerAliveInterval=2 -o ServerAliveCountMax=2"
# Of the server's environment, which may hold secrets, only these go to other hosts.
_PASSED = ("MPIR_CVAR_", "UCX_", "FI_", "PYTHONPATH", "OPENBLAS_NUM_THREADS")
# How mpiexec says that a rank crashed.
_CRASHES = (
    CRASH_STATUS,
    signal.SIGILL,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGSEGV,
)


def find_mpiexec(name: str = "mpiexec.gforker") -> Path:
    """Raises BadConfig without the extra."""
    with suppress(metadata.PackageNotFoundError):
        metadata.distribution("mpi4py")
        for file in metadata.files("mpich") or ():
            if file.name == name:
                return Path(file.locate()).resolve()
    raise BadConfig(
        "shards needs MPI, which this server lacks. Install it: pip install 'duolane[shards]'."
    )


@dataclass(slots=True)
class Resident:
    """One model in a group."""

    rank_bytes: Sequence[int]  # what each rank holds
    run_ns: int = 0
    all_reduce_ns: int = 0  # of that, by rank 0's clock


class GroupProcess(WorkerProcess):
    def __init__(
        self,
        catalog: Catalog,
        run_memory_mib: int,
        title: str,
        ranks: Sequence[Rank],
        niceness: int = 0,
    ) -> None:
        super().__init__(catalog, run_memory_mib, title, niceness)
        self.ranks = tuple(ranks)
        self._setup = GroupSetup(catalog, self.ranks, run_memory_mib, niceness)
        self._title = title
        self._alarm: int | None = None  # see rank_main.py
        self._processes: list[psutil.Process] = []
        self._cpu_s, self._counted_s = 0.0, dict[psutil.Process, float]()
        self.residents: dict[int, Resident] = {}  # by runner

    async def load_parts(self, source: Path, rank_bytes: Sequence[int], generates: bool) -> int:
        runner = self.register(self.ranks[0].device, source, False, generates * rank_bytes[0])
        self.residents[runner] = Resident(rank_bytes)
        return await self.first_load(runner)

    def unload(self, runner: int) -> None:
        super().unload(runner)
        self.residents.pop(runner, None)
        self.stop_if_empty()

    def size_bytes(self, runners: Collection[int]) -> int:
        places = (rank.place for rank in self.ranks if is_host(rank.place))
        return sum(self.device_bytes(place, runners) for place in places)

    def device_bytes(self, place: str, runners: Collection[int] | None = None) -> int:
        parts = [self.residents[runner] for runner in (self._held if runners is None else runners)]
        own = (number for number, rank in enumerate(self.ranks) if rank.place == place)
        return sum(each.rank_bytes[number] for number in own for each in parts)

    def processes(self) -> list[psutil.Process]:
        if len(self._processes) < sum(not rank.host for rank in self.ranks):
            self._processes = [*filter(_is_rank, _descendants(self.pid))]
        return self._processes

    def cpu_s(self) -> float:
        """It counts only what every rank has used, since the others spin while one hangs."""
        used_s = {process: used_cpu_s(process) for process in self.processes()}
        gains_s = (now_s - self._counted_s.get(each, 0) for each, now_s in used_s.items())
        if (gain_s := min(gains_s, default=0)) > 0:
            self._cpu_s, self._counted_s = self._cpu_s + gain_s, used_s
        return self._cpu_s

    def _spawn(self, descriptors: tuple[int, int]) -> Child:
        hosts = [rank.host or "localhost" for rank in self.ranks]
        # The operator's own values of these come first.
        env = {_ALGORITHM: "ring", "UCX_ERROR_SIGNALS": "", "HYDRA_LAUNCHER_EXTRA_ARGS": _SSH}
        if not any(rank.host for rank in self.ranks) and len(hosts) == 2:
            env[_ALGORITHM] = "reduce_scatter_allgather"  # see benchmarks.shards
        if any(rank.host for rank in self.ranks):
            launcher = [find_mpiexec("mpiexec.hydra"), "-hosts", ",".join(hosts), "-wdir", "/"]
            passed = (name for name in {*env, *os.environ} if name.startswith(_PASSED))
            launcher += ["-genvlist", ",".join(passed)]
        else:
            # Hydra listens on every address, even for one host. This launcher listens on none, nor
            # do ranks that have only shared memory.
            launcher = [find_mpiexec(), "-env", "UCX_TLS", "self,sm"]
        alarm, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            passing = *descriptors, theirs
            rank = sys.executable, "-P", "-m", RANK_MAIN, self._title, as_argument(self._setup)
            command = *launcher, "-n", len(hosts), *rank, *passing
            child = Child(LAUNCH, *command, descriptors=passing, env=env)
        except OSError:
            os.close(alarm)
            raise
        finally:
            os.close(theirs)
        self._alarm = alarm
        asyncio.get_running_loop().add_reader(alarm, self._on_alarm)
        if any(rank.host for rank in self.ranks):
            asyncio.get_running_loop().call_later(WATCH_S, self._watch_hosts, child)
        return child

    def _watch_hosts(self, mpiexec: Child, was_short: bool = False) -> None:
        """Hydra has a child for each host. It would wait for ever if one of those, an SSH, ends."""
        if mpiexec is not self._child:
            return
        alive = 0
        with suppress(psutil.Error):
            children = psutil.Process(mpiexec.pid).children()
            alive = sum(child.status() != psutil.STATUS_ZOMBIE for child in children)
        is_short = 0 < alive < len({rank.host for rank in self.ranks})
        if is_short and was_short:  # once may be while they start
            self.kill("killed", "could not reach one of its hosts (--shard-hosts)")
        else:
            asyncio.get_running_loop().call_later(WATCH_S, self._watch_hosts, mpiexec, is_short)

    def _stop(self, patience_s: float = 0) -> int | None:
        if self._alarm is not None:
            asyncio.get_running_loop().remove_reader(self._alarm)
            os.close(self._alarm)
            self._alarm, self._processes = None, []
        for process in _descendants(self.pid):  # Hydra's are in process groups of their own
            with suppress(psutil.Error):
                process.kill()
        return super()._stop(patience_s)

    def _on_alarm(self) -> None:
        assert self._alarm is not None
        if not (said := os.read(self._alarm, 1)):
            self._on_end()
        elif said[0] == signal.SIGINT:
            self.kill("killed", "was killed, as one of its ranks was")
        else:
            self.kill("crashed", "ended, as one of its ranks crashed")

    def _death(self, status: int | None) -> Death:
        if status in _CRASHES:
            return Death("crashed", "ended, as one of its ranks crashed", self._running_runner)
        return Death("killed", "ended, as a rank was killed or cut off", self._running_runner)

    def _on_ran(self, ran: Ran, error: DuolaneError | None) -> None:
        if parts := self.residents.get(self._running_runner or 0):
            parts.run_ns += ran.run_ns
            parts.all_reduce_ns += ran.all_reduce_ns
        super()._on_ran(ran, error)


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[3:4] == [RANK_MAIN]
    return False


def _descendants(pid: int | None) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True) if pid else []
    return []
