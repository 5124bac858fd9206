"""A rank of a group, as `mpiexec` starts it. To the server, rank 0 is the worker.

Ranks on the server's host share a pipe to it, the *alarm*, since `mpiexec` may take seconds to end
and may not say why. A rank that crashes writes to it. One that is killed cannot, but `mpiexec` then
interrupts the others, and they write the signal's number.
"""

import faulthandler
import fcntl
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from msgspec import structs
from platformdirs import user_cache_path

from duolane.backends.base import Backend
from duolane.server.execution.workers.arena import Arena
from duolane.server.execution.workers.child import die_with_parent, from_argument
from duolane.server.execution.workers.messages import CRASH_STATUS, GroupSetup, Load, Ran, Run
from duolane.server.execution.workers.worker_main import Footprint, WorkerLoop

# A silent link is probed after 2 s, then every second, and counts as cut after 6000 ms.
KEEPALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 6000}


def main() -> None:
    die_with_parent()
    _, described, *descriptors = sys.argv[1:]
    setup, (channel, arena, alarm) = from_argument(described, GroupSetup), map(int, descriptors)
    rank = setup.ranks[int(os.environ["PMI_RANK"])]
    os.nice(setup.niceness)
    if rank.cores:
        os.sched_setaffinity(0, rank.cores)
    if rank.host:
        _watch_link()

    # Imported only now, since this starts MPI, and its threads.
    from duolane.backends.shards.world import LEADER, World, WorldFailed
    from duolane.server.execution.workers.ranks import Follower, Leader

    def give_up() -> NoReturn:
        if isinstance(error := sys.exception(), WorldFailed):  # no request is to blame for that
            print(f"A rank has lost its group: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        traceback.print_exc()
        if not rank.host:
            with suppress(BrokenPipeError):  # the server has ended
                os.write(alarm, b"crashed")
        os._exit(CRASH_STATUS)

    class LeaderLoop(WorkerLoop):
        def open_backend(self, load: Load) -> Backend:
            return Leader(world, setup, give_up)

        def attempt(self, run: Run) -> Ran:
            before_ns = world.all_reduce_ns
            ran = super().attempt(run)
            return structs.replace(ran, all_reduce_ns=world.all_reduce_ns - before_ns)

    if not rank.host:
        signal.set_wakeup_fd(alarm)
        signal.signal(signal.SIGINT, lambda *_: os._exit(1))
        faulthandler.enable(alarm)
    try:
        world = World()
        if world.rank != LEADER:
            catalog = replace(setup.catalog, cache_dir=_own_cache()) if rank.host else setup.catalog
            Follower(world, catalog, setup).follow()
        footprint = Footprint(setup.run_memory_mib)
        LeaderLoop(socket.socket(fileno=channel), Arena(arena), setup.catalog, footprint).serve()
    except Exception:
        give_up()
    os._exit(1)  # finalizing MPI would wait for the others


def _watch_link() -> None:
    """Have MPI's proxy notice a cut link, and end its ranks. They inherit its connection."""
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            inherited = socket.socket(fileno=int(name))
            try:
                for option, value in KEEPALIVE.items():
                    inherited.setsockopt(socket.IPPROTO_TCP, option, value)
                inherited.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            finally:
                inherited.detach()


def _own_cache() -> Path:
    """A new folder on another host, locked while this rank lives. Dead ranks' are removed."""
    root = user_cache_path("duolane") / "ranks"
    root.mkdir(parents=True, exist_ok=True)
    fcntl.flock(turn := os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
    for folder in root.iterdir():
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        os.close(descriptor)
    own = tempfile.mkdtemp(dir=root)
    fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)
    os.close(turn)
    return Path(own)


if __name__ == "__main__":
    main()
