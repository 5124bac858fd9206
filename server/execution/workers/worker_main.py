"""A worker process: loads models and runs batches as the server commands."""

import ctypes
import os
import resource
import select
import socket
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec

from duolane.backends.base import Backend, Device, Runner, WarmingRunner
from duolane.backends.catalog import Catalog
from duolane.models.errors import DeviceFull, OutOfMemory, TooLarge, WorkerFailed
from duolane.models.processing.tensor_files import load_tensors
from duolane.server.execution.batching import (
    check_output_size,
    repeated,
    run_in_sizes,
    run_packed,
    size_of,
)
from duolane.server.execution.integrity import verify
from duolane.server.execution.workers.arena import Arena
from duolane.server.execution.workers.chain import run_chain
from duolane.server.execution.workers.child import Failure, enter_child, from_argument
from duolane.server.execution.workers.gpu_footprint import GpuFootprint
from duolane.server.execution.workers.messages import (
    LARGEST_PACKET,
    Command,
    Done,
    Load,
    Look,
    Ran,
    Reply,
    Run,
    WarmUp,
)

_PAGE_BYTES = resource.getpagesize()

Steps: TypeAlias = Generator[None, None, Done]

# Memory is not measured after a shorter run: it cannot have grown much, and measuring takes time.
WORTH_MEASURING_NS = 1_000_000

# Engines keep a run's memory. If a failed run grew it by more than this, the model is reloaded.
KEPT_AFTER_FAILURE = 64 << 20

COPIES_WHILE_LOADING = 4

_encode = msgspec.msgpack.Encoder().encode


class Footprint:
    def __init__(self, run_memory_mib: int) -> None:
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._given = resource.getrlimit(resource.RLIMIT_DATA)
        self._private_bytes = self._read()[0]
        self.run_memory_mib: int | None = run_memory_mib

    def grown_bytes(self) -> int:
        """Growth in private memory since the last call, without the arena and mapped files."""
        before, self._private_bytes = self._private_bytes, self._read()[0]
        return self._private_bytes - before

    def cap(self, loading_bytes: int = 0) -> None:
        """Limit memory, so that a huge allocation fails one request and not the machine."""
        soft, hard = self._given
        if self.run_memory_mib:
            wanted = self._read()[1] + loading_bytes + (self.run_memory_mib << 20)
            soft = wanted if soft == resource.RLIM_INFINITY else min(soft, wanted)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def uncap(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._given)

    def _read(self) -> tuple[int, int]:
        """Bytes in use, and bytes reserved."""
        _, resident, shared, _, _, data, _ = map(int, os.pread(self._statm, 200, 0).split())
        return (resident - shared) * _PAGE_BYTES, data * _PAGE_BYTES


def return_freed_memory() -> None:
    """Make glibc return free heap pages to the kernel."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def total_delay_ns() -> int:
    """Total time that this process's threads waited for a CPU, or 0 if it is not counted."""
    delay_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            delay_ns += int((thread / "schedstat").read_bytes().split()[1])
    return delay_ns


class WorkerLoop:
    def __init__(
        self, channel: socket.socket, arena: Arena, catalog: Catalog, footprint: Footprint
    ) -> None:
        self._channel = channel
        self._arena = arena
        self._catalog = catalog
        self._footprint = footprint
        self._gpu = GpuFootprint()
        self._backends: dict[Device, Backend] = {}
        self._runners: dict[int, tuple[Runner, Load]] = {}
        self._loading: dict[int, Steps] = {}

    def serve(self) -> None:
        """Until the server closes the socket, or dies."""
        with suppress(ConnectionError):
            self._obey_commands()

    def _obey_commands(self) -> None:
        decoder = msgspec.msgpack.Decoder(Command)
        packet = memoryview(bytearray(LARGEST_PACKET))
        while True:
            while self._loading and not select.select([self._channel], [], [], 0)[0]:
                self._step(next(iter(self._loading)))
            size = self._channel.recv_into(packet)
            if not size:
                return
            command = decoder.decode(packet[:size])
            if isinstance(command, Run):
                self._run(command)
            elif isinstance(command, Look):
                self._send(self._look(command))
            elif isinstance(command, Load):
                self._loading.setdefault(command.call, self._load(command))
            else:
                self._unload(command.runner)

    def _run(self, run: Run) -> None:
        while run.runner in self._loading:  # only after `_renew`
            self._step(run.runner)
        try:
            self._send(self.attempt(run))
            return
        except Exception as error:
            failure = self._failure(self._explain(error))
            # ONNX Runtime would go on asking for blocks as large as the one that it did not get.
            is_spoiled = isinstance(error, OutOfMemory)
        grown_bytes = self._grown_bytes()
        self._send(Ran([], 0, grown_bytes, failure, None, self._gpu.end_run()))
        if (is_spoiled or grown_bytes > KEPT_AFTER_FAILURE) and run.runner in self._runners:
            self._renew(run.runner)

    def attempt(self, run: Run) -> Ran:
        inputs = self._arena.view(run.inputs)
        runner, load = self._held(run.runner)
        if load.device.kind == "gpu":
            self._gpu.begin_run(run.runner, size_of(inputs))
        delayed_ns = total_delay_ns() if run.is_watched else 0
        started_ns = time.monotonic_ns()
        if run.chain:
            outputs = run_chain(run.chain, inputs, lambda number: self._held(number)[0])
        elif run.packing:
            outputs = run_packed(runner, inputs, run.sizes, run.packing, load.device.kind)
        else:
            outputs = run_in_sizes(runner, inputs, run.sizes)
        run_ns = time.monotonic_ns() - started_ns
        delay_ns = max(0, total_delay_ns() - delayed_ns) if run.is_watched else None
        check_output_size(size_of(outputs), run.most_bytes)
        placed = self._arena.write(outputs, after=run.inputs)
        del outputs
        grown_bytes = self._grown_bytes() if run_ns > WORTH_MEASURING_NS else 0
        return Ran(placed, run_ns, grown_bytes, None, delay_ns, self._gpu.end_run())

    def _held(self, runner: int) -> tuple[Runner, Load]:
        if runner not in self._runners:
            raise WorkerFailed("The model is not in memory. Send the request again.")
        return self._runners[runner]

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, OutOfMemory | MemoryError) and (mib := self._footprint.run_memory_mib):
            return TooLarge(f"The run needs more memory than {mib} MiB (--run-memory-mib).")
        return error

    def _grown_bytes(self) -> int:
        """Memory growth since the last call. 0 during a load, which is charged for it."""
        if self._loading:
            return 0
        self._footprint.cap()  # from here, so that the cap is on one run and not on their sum
        return self._footprint.grown_bytes()

    def _look(self, look: Look) -> Done:
        try:
            return Done(look.call, self._catalog.survey(look.backend, look.wanted))
        except Exception as error:
            return Done(look.call, failure=self._failure(error))

    def open_backend(self, load: Load) -> Backend:
        return (self._catalog.generator if load.generator_bytes else self._catalog.open)(
            load.device
        )

    def _load(self, load: Load) -> Steps:
        source, footprint = Path(load.source), self._footprint
        self._close(load.call)
        if load.device.kind != "cpu":
            footprint.run_memory_mib = None  # a driver may reserve any amount of address space
        if load.device not in self._backends:
            footprint.uncap()  # or PoCL would take the cap for the size of its device's memory
            self._backends[load.device] = self.open_backend(load)
            self._gpu.watch(load.device)
        started_ns = time.monotonic_ns()
        yield from verify(source)
        stored_bytes = _stored_bytes(source)
        footprint.cap(COPIES_WHILE_LOADING * stored_bytes + 2 * load.generator_bytes)
        footprint.grown_bytes()
        before_bytes = self._gpu.uncharged_bytes()
        runner = yield from self._backends[load.device].load(source)
        try:
            if load.warm_up and isinstance(runner, WarmingRunner):
                yield from _warm_up(runner, load.warm_up)
        except BaseException:
            runner.close()
            raise
        self._runners[load.call] = runner, load
        return_freed_memory()
        # Weights that are mapped from their file, or kept on a device, do not show as growth.
        size_bytes = max(0 if load.is_shared else stored_bytes, footprint.grown_bytes())
        size_bytes = max(size_bytes, load.generator_bytes)
        load_ns, gpu_bytes = time.monotonic_ns() - started_ns, 0
        if load.device.kind == "gpu":
            gpu_bytes = max(stored_bytes, self._gpu.uncharged_bytes() - before_bytes)
        return Done(load.call, load_ns=load_ns, size_bytes=size_bytes, gpu_bytes=gpu_bytes)

    def _step(self, runner: int) -> None:
        try:
            next(self._loading[runner])
            return
        except StopIteration as loaded:
            self._send(loaded.value)
        except Exception as error:
            self._send(Done(runner, failure=self._failure(error)))
        del self._loading[runner]
        self._grown_bytes()

    def _renew(self, runner: int) -> None:
        load = self._runners[runner][1]
        self._unload(runner)
        self._loading[runner] = self._load(load)

    def _unload(self, runner: int) -> None:
        if runner in self._loading:
            self._loading.pop(runner).close()
        self._close(runner)
        return_freed_memory()
        self._grown_bytes()

    def _close(self, runner: int) -> None:
        if runner in self._runners:
            with self._gpu.freeing(runner):
                self._runners.pop(runner)[0].close()

    def _failure(self, error: Exception) -> Failure:
        return Failure.of(error, self._catalog.cache_dir)

    def _send(self, reply: Reply) -> None:
        self._channel.send(_encode(reply))


def _warm_up(runner: WarmingRunner, warm_up: WarmUp) -> Generator[None, None, None]:
    for path in warm_up.samples:
        sample = load_tensors(Path(path))
        for rows in sorted(warm_up.sizes, reverse=True):  # the others fit in the largest's memory
            with suppress(DeviceFull, TooLarge):  # it can still serve smaller batches
                yield from runner.warm_up(repeated(sample, rows))


def _stored_bytes(source: Path) -> int:
    files = source.rglob("*") if source.is_dir() else [source]
    stats = (file.stat() for file in files if file.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())  # plans share by hard links


def main() -> None:
    channel, arena, _, described, run_memory_mib, niceness = enter_child()
    os.nice(int(niceness))
    catalog, footprint = from_argument(described, Catalog), Footprint(int(run_memory_mib))
    if catalog.cores:
        os.sched_setaffinity(0, catalog.cores)
    WorkerLoop(socket.socket(fileno=int(channel)), Arena(int(arena)), catalog, footprint).serve()


if __name__ == "__main__":
    main()
