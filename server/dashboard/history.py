"""Listens to requests and runs, and stands back when that costs something and nobody looks."""

import asyncio
from time import monotonic_ns

from duolane.models.errors import DuolaneError
from duolane.server.dashboard.cases import PER_HEAVY_SECOND, PER_SECOND, Cases
from duolane.server.dashboard.clock import epoch_ms
from duolane.server.dashboard.runs import Runs
from duolane.server.dashboard.seconds import Seconds
from duolane.server.execution.dispatcher import Batch, Completion, Dispatcher
from duolane.server.inference.call import Call
from duolane.server.scheduling.messages import Request
from duolane.server.telemetry.metrics import Metrics
from duolane.server.telemetry.recorder import Reporter, Served

# Answers are counted so many at a time, since code that runs once for each finds the caches cold.
AT_ONCE = 64

# With fewer requests a second than this, recording costs well under a hundredth of a core.
HEAVY = 1000
BUSY_SHARE = 0.9
WATCHED_NS = 10_000_000_000
REST_S = 60


class History:
    def __init__(self, reporter: Reporter, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.seconds = Seconds()
        self.runs = Runs()
        self.cases = Cases()
        self.started_ms = epoch_ms(monotonic_ns())
        self._on_time = self.cases.on_time
        self._answers: list[tuple[str, Served]] = []
        self._batches: list[Batch] = []
        self._reporter = reporter
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._watched_until_ns = 0
        self._busy_until_ns = 0
        self._metrics = metrics
        metrics.on_forget.append(self._forget)
        self._listen()

    @property
    def is_busy(self) -> bool:
        return monotonic_ns() < self._busy_until_ns

    def look(self) -> None:
        """Someone is watching, so record whatever the load."""
        self._watched_until_ns = monotonic_ns() + WATCHED_NS
        self._catch_up()
        if self not in self._reporter.watchers:
            self._timer.cancel()
            self._listen()

    def answered(self, call: Call, request: Request, done: Completion, served: Served) -> None:
        answers = self._answers
        answers.append((call.version.name, served))
        if done.ended_ns >= self._on_time.full_until_ns or not served["deadline_met"]:
            self.cases.add_answer(call, request, done, served)
        if len(answers) >= AT_ONCE:
            self._catch_up()

    def failed(self, call: Call, error: DuolaneError) -> None:
        self.seconds.count_error(call.version.name, error.code)
        self.cases.add_error(call, error, monotonic_ns())

    def _forget(self, model: str) -> None:
        self._catch_up()
        self.seconds.forget(model)
        self.cases.forget(model)

    def _catch_up(self) -> None:
        for model, served in self._answers:
            self.seconds.count_answer(model, served)
        for batch in self._batches:
            busy_ns = batch.ended_ns - batch.started_ns - batch.paused_ns
            self.seconds.count_run(batch.target.worker.id, busy_ns)
            self.runs.add(batch, busy_ns)
        self._answers.clear()
        self._batches.clear()

    def _listen(self) -> None:
        self._reporter.watchers.append(self)
        self._dispatcher.watchers.append(self._batches.append)
        self._open_second(epoch_ms(monotonic_ns()))

    def _open_second(self, now_ms: float) -> None:
        # It ends in the middle of the clock's next, so that jitter leaves no gap in a chart.
        wait_s = 1.5 - now_ms / 1000 % 1
        self._timer: asyncio.TimerHandle = self._loop.call_later(wait_s, self._close_second, now_ms)

    def _close_second(self, opened_ms: float) -> None:
        self._catch_up()
        now_ns = monotonic_ns()
        second = self.seconds.close(opened_ms, epoch_ms(now_ns))
        served = self._metrics.models()
        for model in [name for name in second.models if name not in served]:
            self._forget(model)  # these requests ended after it was deleted
        is_heavy = second.requests >= HEAVY
        self._on_time.per_second = PER_HEAVY_SECOND if is_heavy else PER_SECOND
        if is_heavy or sum(second.busy_ms.values()) > BUSY_SHARE * second.length_ms:
            self._busy_until_ns = now_ns + WATCHED_NS
        if now_ns < self._watched_until_ns or not is_heavy:
            self._open_second(second.ended_ms)
            return
        self._reporter.watchers.remove(self)
        self._dispatcher.watchers.remove(self._batches.append)
        self._timer = self._loop.call_later(REST_S, self._listen)
