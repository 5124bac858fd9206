"""Notices a run that takes far too long, and keeps it from holding up other callers.

First its worker's queue goes to the other lane, and the run yields the processor. If others need
the worker, it is replaced and the run starts again in quarantine. A run that never ends is killed.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic_ns

from duolane.backends.base import is_host
from duolane.server.config import Settings
from duolane.server.execution.dispatcher import Dispatcher
from duolane.server.execution.pool import LONG_QUARANTINE, QUARANTINES, WorkerHandle, WorkerPool
from duolane.server.scheduling.timeline import Batch

TICK_S = 0.02
IDLE_TICK_S = 0.1  # after IDLE_NS without a run
IDLE_NS = 5_000_000_000

PREDICTIONS_ALLOWED = 10

# Fractions of --run-timeout-s. A run past PREDICTIONS_ALLOWED times its prediction is stuck after
# BUSY_SHARE more of CPU time, or STILL_SHARE more of any time. If busy, it may then keep others
# waiting for NEEDED_SHARE, which is about what replacing its worker takes.
BUSY_SHARE = 0.0025
STILL_SHARE = 0.1
NEEDED_SHARE = 0.025

# More on CUDA, where the first run of a picture's size has cuDNN build its plans.
PLANNING_SHARE = 0.1

LONGEST_PAUSED_SHARE = 0.75


def is_overlong(run_ns: int, predicted_ns: int, settings: Settings) -> bool:
    """Whether a run this long would count as stuck in a lane."""
    return run_ns - PREDICTIONS_ALLOWED * predicted_ns > BUSY_SHARE * settings.run_timeout_s * 1e9


async def keep_watch(pool: WorkerPool, dispatcher: Dispatcher, settings: Settings) -> None:
    watches = [_Watch(handle, dispatcher, settings) for handle in pool.handles]
    while True:
        is_idle = not dispatcher.running and monotonic_ns() - dispatcher.last_run_ns > IDLE_NS
        await asyncio.sleep(tick_s := IDLE_TICK_S if is_idle else TICK_S)
        for watch in watches:
            watch.tick(tick_s)


@dataclass(slots=True)
class _WatchedRun:
    """Times are counted in ticks, so that a suspended machine does not look hung."""

    batch: Batch
    ran_s: float = 0
    yielded_s: float = 0
    overdue_cpu_s: float | None = None  # the worker's processor time when it became overdue
    stuck_s: float | None = None
    is_busy: bool = False


@dataclass(slots=True)
class _Stopwatch:
    subject: object = None
    seconds: float = 0

    def tick(self, subject: object, tick_s: float) -> float:
        is_same = subject is not None and subject == self.subject
        self.subject, self.seconds = subject, self.seconds + tick_s if is_same else 0
        return self.seconds


class _Watch:
    def __init__(self, handle: WorkerHandle, dispatcher: Dispatcher, settings: Settings) -> None:
        self._worker, self._process = handle.worker, handle.process
        has_cuda = handle.session_device is not None and handle.session_device.kind == "gpu"
        self._planning_s = PLANNING_SHARE * settings.run_timeout_s if has_cuda else 0
        self._dispatcher = dispatcher
        self._settings = settings
        self._run: _WatchedRun | None = None
        self._load, self._stillness = _Stopwatch(), _Stopwatch()

    def tick(self, tick_s: float) -> None:
        batch = self._dispatcher.current_run(self._worker)
        if self._run and self._run.batch is batch:
            self._check_run(self._run, tick_s)
            return
        if self._give_way in self._dispatcher.run_started.listeners:
            self._dispatcher.run_started.disconnect(self._give_way)
            if not (batch and batch.paused_since_ns):
                self._process.set_paused(False)
        self._run = _WatchedRun(batch) if batch else None
        if not batch and self._process.oldest_command:
            self._check_load(tick_s)

    def _check_run(self, run: _WatchedRun, tick_s: float) -> None:
        process, timeout_s = self._process, self._settings.run_timeout_s
        if process.pid is None:
            return  # it has died, and the run is about to end
        if not process.is_paused:
            run.ran_s += tick_s
        elif run.batch.paused_since_ns is None:
            run.yielded_s += tick_s
        if self._worker.device in QUARANTINES:
            self._yield_processor()
        over_s = run.ran_s - PREDICTIONS_ALLOWED * run.batch.cost_ns / 1e9 - self._planning_s
        if over_s > timeout_s:
            process.kill("hung", f"hung, and was killed after {run.ran_s:.1f} s (--run-timeout-s)")
        elif self._worker.device == LONG_QUARANTINE:
            pass  # there is nowhere further to send it
        elif run.stuck_s is not None:
            run.stuck_s += tick_s
            self._check_stuck(run, run.stuck_s)
        elif over_s > 0 and not process.is_paused and self._is_stuck(run, over_s):
            run.stuck_s = 0
            self._expect_end(run)
            self._dispatcher.sideline(self._worker)

    def _is_stuck(self, run: _WatchedRun, over_s: float) -> bool:
        timeout_s, cpu_s = self._settings.run_timeout_s, self._process.cpu_s()
        if run.overdue_cpu_s is None:
            run.overdue_cpu_s = cpu_s
        # The server's own runs are on inputs that are known to end, and their costs are guesses.
        # Nor can a caller make a step or a sharded plan run long: its ranks spin while they wait.
        is_known = run.batch.tickets[0].request.is_probe or run.batch.kind or self._worker.devices
        busy_s = min(over_s, cpu_s - run.overdue_cpu_s)
        run.is_busy = not is_known and busy_s > BUSY_SHARE * timeout_s
        return run.is_busy or over_s > STILL_SHARE * timeout_s

    def _check_stuck(self, run: _WatchedRun, stuck_s: float) -> None:
        process = self._process
        if process.unstuck.is_set():
            return  # the run has ended
        if (
            run.is_busy
            and process.is_needed
            and stuck_s > NEEDED_SHARE * self._settings.run_timeout_s
        ):
            how = f"was replaced, since a run had taken over {PREDICTIONS_ALLOWED} times as long"
            process.kill("overran", f"{how} as predicted, and others needed it")
            return
        self._expect_end(run)
        if run.is_busy and is_host(self._worker.device):
            self._yield_processor()

    def _expect_end(self, run: _WatchedRun) -> None:
        """Guess that a stuck run will take as long again."""
        self._process.set_stuck(until_ns=monotonic_ns() + int(1e9 * run.ran_s))

    def _yield_processor(self) -> None:
        self._dispatcher.run_started.connect(self._give_way)
        self._give_way()

    def _give_way(self) -> None:
        """Pause the run while a lane has other work on the host, but never starve it."""
        run = self._run
        if run is None or run.batch is not self._dispatcher.current_run(self._worker):
            return
        others = sum(self._dispatcher.runs_on_host.values()) - is_host(self._worker.device)
        may_wait = run.yielded_s < max(1, LONGEST_PAUSED_SHARE * (run.ran_s + run.yielded_s))
        self._process.set_paused(others > 0 and may_wait)

    def _check_load(self, tick_s: float) -> None:
        """Kill a worker whose load has stopped using the CPU, or exceeds the build timeout."""
        process, call, settings = self._process, self._process.oldest_command, self._settings
        loaded_s = self._load.tick(call, tick_s)
        still_s = self._stillness.tick(call and (call, self._process.cpu_s()), tick_s)
        if still_s > settings.run_timeout_s:
            process.kill("hung", f"hung for {still_s:.1f} s while loading (--run-timeout-s)")
        elif loaded_s > settings.build_timeout_s:
            process.kill("hung", f"took over {loaded_s:.0f} s to load a model (--build-timeout-s)")
