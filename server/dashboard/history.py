"""The dashboard's record of recent requests and runs.

Under heavy traffic it stops recording while no page is open, since that would slow the server.
"""

import asyncio
from collections.abc import Sequence
from time import monotonic_ns

from duolane.server.dashboard.cases import PER_HEAVY_SECOND, PER_SECOND, Cases
from duolane.server.dashboard.clock import epoch_ms
from duolane.server.dashboard.runs import Spans
from duolane.server.dashboard.seconds import Seconds
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.execution.dispatcher import Dispatcher, EndedRun
from duolane.server.telemetry.record import Record
from duolane.server.telemetry.recorder import Recorder

# With fewer requests a second than this, recording costs well under a hundredth of a core.
HEAVY = 1000
BUSY_SHARE = 0.9
WATCHED_NS = 10_000_000_000
REST_S = 60


class History:
    def __init__(self, recorder: Recorder, dispatcher: Dispatcher, index: VersionIndex) -> None:
        self.seconds = Seconds()
        self.runs = Spans()
        self.cases = Cases()
        self.started_ms = epoch_ms(monotonic_ns())
        self._recorder = recorder
        self._dispatcher = dispatcher
        self._models = index.models
        self._loop = asyncio.get_running_loop()
        self._watched_until_ns = 0
        self._busy_until_ns = 0
        index.model_deleted.connect(self._forget)
        self._listen()

    @property
    def waiting(self) -> int:
        return self._dispatcher.waiting

    @property
    def is_busy(self) -> bool:
        return monotonic_ns() < self._busy_until_ns

    def look(self) -> None:
        """Someone is watching, so record whatever the load."""
        self._watched_until_ns = monotonic_ns() + WATCHED_NS
        if self._add_requests not in self._recorder.ended.listeners:
            self._timer.cancel()
            self._listen()

    def _add_requests(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.version is None:
                continue  # it was turned away before it reached its model
            if record.error:
                self.seconds.count_error(record.model, record.error.code)
            elif record.served:
                self.seconds.count_answer(record.model, record.served)
            self.cases.add(record)

    def _add_run(self, run: EndedRun) -> None:
        self.seconds.count_run(run.target.worker.id, run.busy_ns)
        self.runs.add(run)

    def _forget(self, model: str) -> None:
        self.seconds.forget(model)
        self.cases.forget(model)

    def _listen(self) -> None:
        self._recorder.ended.connect(self._add_requests)
        self._dispatcher.run_ended.connect(self._add_run)
        self._open_second(epoch_ms(monotonic_ns()))

    def _open_second(self, now_ms: float) -> None:
        # It ends in the middle of the clock's next, so that jitter leaves no gap in a chart.
        wait_s = 1.5 - now_ms / 1000 % 1
        self._timer: asyncio.TimerHandle = self._loop.call_later(wait_s, self._close_second, now_ms)

    def _close_second(self, opened_ms: float) -> None:
        now_ns = monotonic_ns()
        second = self.seconds.close(opened_ms, epoch_ms(now_ns))
        for model in [name for name in second.models if name not in self._models]:
            self._forget(model)  # these requests ended after it was deleted
        is_heavy = second.requests >= HEAVY
        self.cases.on_time.per_second = PER_HEAVY_SECOND if is_heavy else PER_SECOND
        if is_heavy or sum(second.busy_ms.values()) > BUSY_SHARE * second.length_ms:
            self._busy_until_ns = now_ns + WATCHED_NS
        if now_ns < self._watched_until_ns or not is_heavy:
            self._open_second(second.ended_ms)
            return
        self._recorder.ended.disconnect(self._add_requests)
        self._dispatcher.run_ended.disconnect(self._add_run)
        self._timer = self._loop.call_later(REST_S, self._listen)
