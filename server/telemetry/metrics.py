"""Prometheus metrics. Labels hold only names of served models and fixed words, so they are bounded.

They are counted in plain numbers, on the event loop, and become text only when Prometheus asks.
The client library's own counters take locks, which would show on a small model.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic_ns

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from duolane.models.errors import (
    DeadlineExceeded,
    DuolaneError,
    NotReady,
    Overloaded,
    StorageFull,
    WorkerFailed,
)
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.execution.dispatcher import Completion, Dispatcher, EndedRun
from duolane.server.scheduling.messages import Worker
from duolane.server.telemetry.lane_metrics import LaneKey, LaneMetrics, lanes_as_text
from duolane.server.telemetry.pressure import Pressure, Totals
from duolane.server.telemetry.record import Record

_PIECES_A_TURN = 64
_CROWDED_OUT = (Overloaded.code, DeadlineExceeded.code)
MISSES = (*_CROWDED_OUT, WorkerFailed.code, NotReady.code)  # the errors that are no caller's fault


class Metrics:
    def __init__(
        self,
        index: VersionIndex,
        dispatcher: Dispatcher,
        workers: Iterable[Worker],
        others: Callable[[], Iterable[Metric]],
    ) -> None:
        """`others` gives the metrics that are not about requests, at each scrape."""
        self._models = index.models
        self._dispatcher = dispatcher
        self._others = others
        self.api_errors = Counter({DuolaneError.code: 0, StorageFull.code: 0})  # on any route
        self._lanes: defaultdict[LaneKey, LaneMetrics] = defaultdict(LaneMetrics)
        self._busy_ns = {(worker.device, worker.mode): 0 for worker in workers}
        self._errors: Counter[tuple[str, str]] = Counter()
        self._late_causes: Counter[tuple[str, str]] = Counter()
        self._pressure = Pressure(monotonic_ns())
        self._other_requests = 0  # than the answers that `_lanes` still counts
        self._crowded_out = 0
        index.model_deleted.connect(self._forget)
        dispatcher.run_ended.connect(self._count_run)

    def count_answers(self, run: Completion, records: Sequence[Record]) -> None:
        """A request may end after its model was deleted, and must not bring the series back."""
        if (model := records[0].model) not in self._models:
            return
        lane = self._lanes[model, run.target.worker.mode, run.target.device.backend]
        lane.observe(run, records)
        for record in records if run.request.allowed_ns else ():
            if (served := record.served) and served.miss_cause:
                lane.late += 1
                self._late_causes[model, served.miss_cause] += 1
                own_ms = served.total_ms - served.queue_ms - served.preempted_ms
                self._crowded_out += own_ms <= served.deadline_ms  # only others made it late

    def count_error(self, model: str, code: str) -> None:
        if model in self._models:
            self._errors[model, code] += 1
        if code in _CROWDED_OUT:
            self._other_requests += 1
            self._crowded_out += 1

    def _forget(self, model: str) -> None:
        for lane in [lane for lane in self._lanes if lane[0] == model]:
            self._other_requests += self._lanes.pop(lane).answers
        for counter in (self._errors, self._late_causes):
            for key in [key for key in counter if key[0] == model]:
                del counter[key]

    def _count_run(self, run: EndedRun) -> None:
        key = run.target.worker.device, run.target.worker.mode
        self._busy_ns[key] = self._busy_ns.get(key, 0) + run.busy_ns

    async def render(self) -> bytes:
        """In slices, between which requests are served: the page grows with the models."""
        pieces = []
        for count, text in enumerate(lanes_as_text(self._lanes), 1):
            pieces.append(text.encode())
            if count % _PIECES_A_TURN == 0:
                await asyncio.sleep(0)
        return b"".join([*pieces, generate_latest(self)])

    def collect(self) -> Iterator[Metric]:
        # Prometheus cannot see the first rise of a counter that it has not seen at zero.
        unseen = {(model, code): 0 for model in self._models for code in MISSES}
        yield counters(
            "duolane_errors",
            "Requests that a model refused or failed.",
            ("model", "code"),
            (unseen | self._errors).items(),
        )
        yield counters(
            "duolane_api_errors",
            "Errors sent to callers, on any route.",
            ("code",),
            (((code,), count) for code, count in self.api_errors.items()),
        )
        yield counters(
            "duolane_late_answers",
            "Late answers, by the stage that lost the most time.",
            ("model", "cause"),
            self._late_causes.items(),
        )
        yield counters(
            "duolane_device_busy_seconds",
            "Time that a lane has run on a device.",
            ("device", "mode"),
            ((labels, ns / 1e9) for labels, ns in self._busy_ns.items()),
        )
        load = self._dispatcher
        yield GaugeMetricFamily("duolane_waiting_requests", "Admitted, not started.", load.waiting)
        yield GaugeMetricFamily("duolane_running_batches", "Running or paused.", load.running)
        yield CounterMetricFamily("duolane_batches", "Runs started.", load.batches)
        yield GaugeMetricFamily(
            "duolane_deadline_pressure",
            "The busiest device's recent use, raised by deadlines lost to the queue.",
            self._pressure.read(self._totals()),
        )
        yield from self._others()

    def _totals(self) -> Totals:
        busy_ns: Counter[str] = Counter()
        for (device, _), ns in self._busy_ns.items():
            busy_ns[device] += ns
        requests = self._other_requests + sum(lane.answers for lane in self._lanes.values())
        return Totals(monotonic_ns(), busy_ns, requests, self._crowded_out)


def counters(
    name: str, about: str, labels: tuple[str, ...], values: Iterable[tuple[tuple[str, ...], float]]
) -> Metric:
    family = CounterMetricFamily(name, about, labels=labels)
    for key, value in values:
        family.add_metric(key, value)
    return family
