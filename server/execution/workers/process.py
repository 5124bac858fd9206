"""The server's handle on a worker process."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from time import monotonic_ns
from typing import TypeAlias, TypeVar

import psutil
from msgspec import Struct, structs

from duolane.backends.base import Device, Survey, is_host
from duolane.backends.catalog import Catalog
from duolane.backends.sequences import Packing
from duolane.models.errors import DeviceFull, DeviceLost, DuolaneError, TooLarge, WorkerFailed
from duolane.models.spec import Tensors
from duolane.server.background import Signal
from duolane.server.execution.batching import merge
from duolane.server.execution.workers.arena import Arena, Placed
from duolane.server.execution.workers.chain import Chain
from duolane.server.execution.workers.channel import Channel
from duolane.server.execution.workers.child import Child, as_argument
from duolane.server.execution.workers.faults import Cause, Crowded, Death, Interrupted, Unavailable
from duolane.server.execution.workers.messages import (
    Command,
    Done,
    Load,
    Look,
    Ran,
    Reply,
    Run,
    Unload,
    WarmUp,
)

OnRan: TypeAlias = Callable[[Tensors | DuolaneError, int, int | None], None]  # see `Ran`
Answer: TypeAlias = asyncio.Future[Done | DuolaneError]
# Evicts from a GPU for a runner that found it full at some time, and says whether to try again.
MakeRoom: TypeAlias = Callable[[Device, int, int], Awaitable[bool]]
Copied = TypeVar("Copied")

MAIN = "duolane.server.execution.workers.worker_main"
EXIT_S = 0.1  # from closing its socket to having an exit status

# Past this, a copy to or from the arena would hold the event loop for milliseconds.
LARGE_BYTES = 4 << 20
LARGE_STRINGS_BYTES = 32 << 10

# A session never gives GPU memory back. If it has grown by this and runs out, it is loaded afresh.
KEPT_GPU_BYTES = 64 << 20

log = logging.getLogger(__name__)
_NO_MEMORY = DeviceFull, TooLarge
_command_ids = itertools.count(1)


@dataclass(slots=True)
class _RunnerInfo:
    """What is needed to reload a runner, and what its last load cost."""

    load: Load
    load_ns: int = 0
    size_bytes: int = 0
    gpu_bytes: int = 0
    gpu_grown_bytes: int = 0  # by its runs since
    loads: int = 0


class Work(Struct):
    runner: int
    members: Sequence[Tensors]
    size_bytes: int  # of the members, roughly
    packing: Packing | None
    sizes: tuple[int, ...]  # see `run_in_sizes`
    most_bytes: int  # of the outputs; 0 is no limit
    is_watched: bool  # see `Run`
    on_ran: OnRan
    chain: Chain | None = None


class WorkerProcess:
    """Starts when first needed, and runs one batch at a time. After a death it starts empty."""

    def __init__(
        self, catalog: Catalog, run_memory_mib: int, title: str, niceness: int = 0
    ) -> None:
        """`title` only labels the process in `ps`."""
        self._arguments = title, as_argument(catalog), run_memory_mib, niceness
        self._copier = ThreadPoolExecutor(1, "arena")
        self._answers: dict[int, Answer] = {}  # in the order in which the worker gets to them
        self._runners: dict[int, _RunnerInfo] = {}
        self._held: set[int] = set()  # loading, ready or about to leave
        self._ready: set[int] = set()
        self._running: Work | None = None
        self._child: Child | None = None
        self._is_closed = False
        self._start_up_ns = 0
        self._stuck_until_ns = 0
        self.is_needed = False  # it is stuck, and another caller's request has asked for it
        self.unstuck = asyncio.Event()
        self.unstuck.set()
        self.died: Signal[[Death]] = Signal()  # before the run is ended
        self.make_room: MakeRoom = _no_room
        self._started_ns, self._has_answered = 0, False

    @cached_property
    def _arena(self) -> Arena:
        """Most groups of ranks are never started."""
        return Arena()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    @property
    def is_paused(self) -> bool:
        return self._child is not None and self._child.is_paused

    @property
    def stuck_ns(self) -> int:
        return max(0, self._stuck_until_ns - monotonic_ns())

    @property
    def held_bytes(self) -> int:
        return self.size_bytes(self._held)

    @property
    def oldest_command(self) -> int | None:
        return next(iter(self._answers), None)

    def can_run(self, runner: int) -> bool:
        return runner in self._ready and not self._stuck_until_ns

    def holds(self, runner: int) -> bool:
        return runner in self._held

    def loads(self, runner: int) -> int:
        return self._runners[runner].loads

    def size_bytes(self, runners: Collection[int]) -> int:
        return sum(self._runners[runner].size_bytes for runner in runners)

    def device_bytes(self, place: str, runners: Collection[int] | None = None) -> int:
        """What these take of the worker's device when they are loaded, or what it holds now."""
        if is_host(place):
            return self.size_bytes(self._held if runners is None else runners)
        if runners is None:
            return sum(
                self._runners[r].gpu_bytes + self._runners[r].gpu_grown_bytes for r in self._held
            )
        return sum(self._runners[runner].gpu_bytes for runner in runners)

    def processes(self) -> list[psutil.Process]:
        """Those that do its work on this host."""
        with suppress(psutil.Error):
            return [psutil.Process(self.pid)] if self.pid else []
        return []

    def cpu_s(self) -> float:
        """The processor time that it has used."""
        return sum(map(used_cpu_s, self.processes()))

    def wait_ns(self, runners: Collection[int]) -> int:
        """How long it should take until all of these can run."""
        now_ns = monotonic_ns()
        ahead = {*self._answers, *runners} & self._runners.keys()
        loads_ns = sum(self._runners[runner].load_ns for runner in ahead - self._ready)
        if self._stuck_until_ns:
            return self.stuck_ns + self._start_up_ns + loads_ns
        if not self._has_answered:
            return max(0, self._started_ns + self._start_up_ns - now_ns) + loads_ns
        return loads_ns

    async def survey(self, backend: str, wanted: str | None = None) -> Survey:
        answer = await self._ask(Look(next(_command_ids), backend, wanted))
        if isinstance(answer, DuolaneError):
            raise answer
        return answer.survey or Survey()

    def register(
        self, device: Device, source: Path, is_shared: bool = False, generator_bytes: int = 0
    ) -> int:
        """A runner that is not in memory until `warm`."""
        runner = next(_command_ids)
        self._runners[runner] = _RunnerInfo(
            Load(runner, device, str(source), is_shared, generator_bytes)
        )
        return runner

    def expect_as(self, runner: int, other: "WorkerProcess", twin: int) -> None:
        """Until a runner has loaded, take its time and size from the same one in another worker."""
        known, load = other._runners[twin], self._runners[runner].load
        warm_up = known.load.warm_up and structs.replace(known.load.warm_up, sizes=(1,))
        load = structs.replace(load, warm_up=warm_up)
        self._runners[runner] = _RunnerInfo(load, known.load_ns, known.size_bytes, known.gpu_bytes)

    async def load(
        self, device: Device, source: Path, is_shared: bool = False, generator_bytes: int = 0
    ) -> int:
        return await self.first_load(self.register(device, source, is_shared, generator_bytes))

    async def first_load(self, runner: int) -> int:
        """A runner that fails to load is forgotten."""
        try:
            with suppress(Interrupted):  # another model may have been the cause
                await self.until_ready(runner)
            await self.until_ready(runner)
        except BaseException:
            self.unload(runner)
            raise
        return runner

    async def until_ready(self, runner: int) -> None:
        await self.unstuck.wait()
        while runner in self._held - self._ready - self._answers.keys():  # about to leave
            await asyncio.sleep(0.01)
        for rounds in itertools.count():
            if runner in self._ready:
                return
            answer = await asyncio.shield(self.warm(runner))
            if isinstance(answer, Crowded):
                await answer.make_room(rounds)
            elif isinstance(answer, DuolaneError):
                raise answer
            else:
                return

    async def set_warm_up(self, runner: int, warm_up: WarmUp) -> None:
        """Load the runner again with these runs at the end, as every later load will be."""
        info = self._runners[runner]
        if info.load.warm_up != warm_up:
            info.load = structs.replace(info.load, warm_up=warm_up)
            self._renew(runner)
            with suppress(Unavailable):  # the next probe or request loads it
                await self.until_ready(runner)

    def warm(self, runner: int) -> Answer:
        """Bring a runner into memory. Others may wait for the same answer: do not cancel it."""
        if runner not in self._runners:
            raise WorkerFailed("The model has been unloaded.")
        self._held.add(runner)
        self._runners[runner].gpu_grown_bytes = 0
        return self._answers.get(runner) or self._ask(self._runners[runner].load)

    def hold_off(self, runner: int) -> None:
        """Make `can_run` false for this runner, so that its queue drains."""
        self._ready.discard(runner)

    def cool(self, runner: int) -> None:
        """Free a runner's memory until `warm`."""
        self._settle(runner, Unavailable("The model has been unloaded."))
        self._ready.discard(runner)
        if runner in self._held:
            self._held.remove(runner)
            if self._child:
                self._channel.send(Unload(runner))

    def unload(self, runner: int) -> None:
        self.cool(runner)
        self._runners.pop(runner, None)

    def run(self, work: Work) -> None:
        """Start a batch. Unless this raises, `on_ran` is called exactly once, later."""
        if self._child is None:
            self._start()
        if work.size_bytes > LARGE_BYTES:
            self._running = work
            self._copy_apart(partial(self._write, work), partial(self._send_run, work))
        else:
            placed, self._running = self._write(work), work
            self._send_run(work, placed)

    def spin(self, until_ns: int) -> None:
        if self._running and self._child:
            self._channel.spin(until_ns)

    def set_paused(self, paused: bool) -> None:
        if self._child:
            self._child.set_paused(paused)

    def set_stuck(self, until_ns: int) -> None:
        """Mark the worker unusable until its run ends. `until_ns` is a guess at when."""
        self._stuck_until_ns = until_ns
        self.unstuck.clear()

    def note_needed(self) -> None:
        """If the worker is stuck, record that a request needs it."""
        self.is_needed = not self.unstuck.is_set()

    def kill(self, cause: Cause, how: str) -> None:
        self._stop()
        self._replace(Death(cause, how, self._running_runner))

    def stop_if_empty(self) -> None:
        """Stop the process if it has no runners. It restarts on demand."""
        if not (self._runners or self._running):
            self._stop()

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.end()
        self._stop()
        self._copier.shutdown()
        if "_arena" in vars(self):
            self._arena.close()

    @property
    def _running_runner(self) -> int | None:
        return self._running.runner if self._running else None

    def _renew(self, runner: int) -> None:
        if runner in self._ready:
            self.hold_off(runner)
            self.warm(runner)

    def _start(self) -> None:
        if self._is_closed:
            raise WorkerFailed("The server is stopping.")
        try:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                self._child = self._spawn((theirs.fileno(), self._arena.descriptor))
        except OSError as error:
            raise WorkerFailed(f"A worker process could not start: {error.strerror}.") from error
        self._channel = Channel(ours, self._receive, self._on_end)
        self._started_ns, self._has_answered = monotonic_ns(), False

    def _spawn(self, descriptors: tuple[int, int]) -> Child:
        return Child(MAIN, *descriptors, *self._arguments, descriptors=descriptors)

    def _death(self, status: int | None) -> Death:
        return Death.of(status, self._running_runner)

    def _stop(self, patience_s: float = 0) -> int | None:
        if self._child is None:
            return None
        self._channel.close()
        child, self._child = self._child, None
        return child.abandon(patience_s)

    def _send(self, command: Command) -> None:
        if self._child is None:
            self._start()
        self._channel.send(command)

    def _ask(self, command: Look | Load) -> Answer:
        answer: Answer = asyncio.get_running_loop().create_future()
        try:
            self._send(command)
            self._answers[command.call] = answer
        except WorkerFailed as error:
            self._held.discard(command.call)
            answer.set_result(error)
        return answer

    def _receive(self, reply: Reply) -> None:
        error = reply.failure.as_error() if reply.failure else None
        if isinstance(error, DeviceLost):
            self.kill("lost", f"lost its GPU ({error})")
            return
        if isinstance(reply, Ran):
            self._on_ran(reply, error)
            return
        self._start_up_ns = self._start_up_ns or monotonic_ns() - self._started_ns
        self._has_answered = True
        if error:
            self._settle(reply.call, self._retriable(error, reply.call))
            self.cool(reply.call)
            return
        if reply.call in self._held:
            info = self._runners[reply.call]
            info.load_ns, info.size_bytes = reply.load_ns or info.load_ns, reply.size_bytes
            info.loads += 1
            info.gpu_bytes = reply.gpu_bytes
            if reply.call in self._answers:
                self._ready.add(reply.call)
        self._settle(reply.call, reply)

    def _retriable(self, error: DuolaneError, runner: int) -> DuolaneError:
        if isinstance(error, DeviceFull) and (info := self._runners.get(runner)):
            return Crowded(error, partial(self.make_room, info.load.device, runner, monotonic_ns()))
        return error

    def _settle(self, call: int, outcome: Done | DuolaneError) -> None:
        if (answer := self._answers.pop(call, None)) and not answer.done():
            answer.set_result(outcome)

    def _write(self, work: Work) -> list[Placed]:
        return self._arena.write(merge(work.members, work.packing))

    def _send_run(self, work: Work, placed: list[Placed] | DuolaneError) -> None:
        if self._running is not work:
            return  # the worker died meanwhile
        if isinstance(placed, DuolaneError):
            self._fail_run(placed)
        else:
            run = Run(
                work.runner,
                placed,
                work.sizes,
                work.most_bytes,
                work.is_watched,
                work.packing,
                work.chain,
            )
            self._channel.send(run)

    def _on_ran(self, ran: Ran, error: DuolaneError | None) -> None:
        if (work := self._running) is None:
            return
        # A generator is charged for its whole cache from the start.
        if (info := self._runners.get(work.runner)) and not info.load.generator_bytes:
            info.size_bytes += ran.grown_bytes
            had_grown = info.gpu_grown_bytes > KEPT_GPU_BYTES
            info.gpu_grown_bytes += ran.gpu_grown_bytes
            if error and info.gpu_grown_bytes > KEPT_GPU_BYTES and isinstance(error, _NO_MEMORY):
                self._renew(work.runner)
                if had_grown and isinstance(error, TooLarge):  # it may fit without those leftovers
                    error = Unavailable("The model is being loaded again.")
        if error:
            self._fail_run(self._retriable(error, work.runner))
            return
        self._running, outputs = None, ran.outputs
        end = outputs[-1].end
        if end > LARGE_STRINGS_BYTES and (
            end > LARGE_BYTES or any(tensor.datatype == "BYTES" for tensor in outputs)
        ):
            self._copy_apart(
                partial(self._arena.take, outputs),
                lambda taken: self._end_run(work, taken, ran.run_ns, ran.delay_ns),
            )
        else:
            self._end_run(work, self._arena.take(outputs), ran.run_ns, ran.delay_ns)

    def _fail_run(self, error: DuolaneError) -> None:
        work, self._running = self._running, None
        if work:  # end after any pending copy, or the next run's could overlap it
            self._copy_apart(self._arena.release, lambda _: self._end_run(work, error, 0, None))

    def _end_run(
        self, work: Work, result: Tensors | DuolaneError, run_ns: int, delay_ns: int | None
    ) -> None:
        if self._stuck_until_ns:
            self._stuck_until_ns, self.is_needed = 0, False
            self.unstuck.set()
            self.set_paused(False)
        work.on_ran(result, run_ns, delay_ns)

    def _copy_apart(
        self, copy: Callable[[], Copied], then: Callable[[Copied | DuolaneError], None]
    ) -> None:
        """Run `copy` in a thread, and pass its result to `then` on the event loop."""

        def attempt() -> Copied | DuolaneError:
            try:
                return copy()
            except Exception as error:
                return as_run_error(error)

        def go_on(copying: asyncio.Future[Copied | DuolaneError]) -> None:
            if not self._is_closed:
                then(copying.result())

        asyncio.get_running_loop().run_in_executor(self._copier, attempt).add_done_callback(go_on)

    def _on_end(self) -> None:
        self._replace(self._death(self._stop(EXIT_S)))

    def _replace(self, death: Death) -> None:
        log.error("A worker process %s. Starting another.", death.how)
        for call in list(self._answers):
            self._settle(call, Interrupted(death))
        self._ready.clear()
        self.died.emit(death)
        self._held.clear()
        # A worker that never answered would die again at once, so it restarts only on demand.
        if self._has_answered:
            with suppress(WorkerFailed):
                self._start()
        self._fail_run(Interrupted(death))


def used_cpu_s(process: psutil.Process) -> float:
    with suppress(psutil.Error):  # it has just died
        return sum(process.cpu_times()[:2])
    return 0


async def _no_room(device: Device, runner: int, failed_ns: int) -> bool:
    return False


def as_run_error(error: BaseException) -> DuolaneError:
    if isinstance(error, DuolaneError):
        return error
    return WorkerFailed(f"The run's tensors could not be copied: {type(error).__name__}.")
