"""Prometheus metrics. Labels hold only names of served models and fixed words, so they are bounded.

They are counted in plain numbers, on the event loop, and become text only when Prometheus asks.
The client library's own counters take locks, which would show on a small model.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from time import monotonic_ns
from typing import TypeAlias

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
from duolane.server.telemetry.generated import GenerationServed
from duolane.server.telemetry.pressure import Pressure, Totals
from duolane.server.telemetry.record import Record
from duolane.server.telemetry.steps import StepMetrics

LaneKey: TypeAlias = tuple[str, str, str]  # model, mode, backend

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_STAGE_SECONDS = (0.0001, 0.00025, 0.0005, *_SECONDS)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_RATIOS = (0.25, 0.5, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0)

_TOTAL_NS = tuple(round(bound * 1e9) for bound in _SECONDS)
_STAGE_NS = tuple(round(bound * 1e9) for bound in _STAGE_SECONDS)

_PIECES_A_TURN = 64
_CROWDED_OUT = (Overloaded.code, DeadlineExceeded.code)
MISSES = (*_CROWDED_OUT, WorkerFailed.code, NotReady.code)  # the errors that are no caller's fault


class _Counts:
    __slots__ = ("buckets", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.buckets = [0] * (len(bounds) + 1)
        self.sum: float = 0


class LaneMetrics:
    __slots__ = ("late", "precisions", "prediction", "queue", "rows", "run", "tokens", "total")

    def __init__(self) -> None:
        self.late = self.tokens = 0
        self.precisions: defaultdict[str, int] = defaultdict(int)
        self.total = _Counts(_SECONDS)
        self.queue = _Counts(_STAGE_SECONDS)
        self.run = _Counts(_STAGE_SECONDS)
        self.rows = _Counts(_ROWS)
        self.prediction = _Counts(_RATIOS)

    @property
    def answers(self) -> int:
        return sum(self.total.buckets)

    def observe(self, run: Completion, records: Sequence[Record]) -> None:
        """Count a run's answers. Histogram updates are inlined, since calls would be slow."""
        count, started_ns, ended_ns = len(records), run.started_ns, run.ended_ns
        run_ns, predicted_ns = ended_ns - started_ns - run.paused_ns, run.admitted.finish_ns
        self.precisions[run.target.precision] += count
        self.tokens += run.request.tokens
        self.run.buckets[bisect_left(_STAGE_NS, run_ns)] += count
        self.run.sum += count * run_ns
        self.rows.buckets[bisect_left(_ROWS, run.batch_rows)] += count
        self.rows.sum += count * run.batch_rows
        totals, queues, ratios = self.total.buckets, self.queue.buckets, self.prediction.buckets
        answered_ns, total_sum, queue_sum, ratio_sum = records[0].ended_ns, 0, 0, 0.0
        for record in records:
            ready_ns = record.ready_ns
            totals[bisect_left(_TOTAL_NS, total_ns := answered_ns - record.arrived_ns)] += 1
            queues[bisect_left(_STAGE_NS, queue_ns := started_ns - ready_ns)] += 1
            ratio = (ended_ns - ready_ns) / (predicted_ns - ready_ns or 1)
            ratios[bisect_left(_RATIOS, ratio)] += 1
            total_sum += total_ns
            queue_sum += queue_ns
            ratio_sum += ratio
        self.total.sum += total_sum
        self.queue.sum += queue_sum
        self.prediction.sum += ratio_sum


class _Histogram:
    """Renders a histogram from a template, twenty times as fast as the client library."""

    def __init__(self, name: str, about: str, bounds: Sequence[float], unit: float = 1) -> None:
        self.header = f"# HELP {name} {about}\n# TYPE {name} histogram\n"
        self._unit = unit
        limits = [*(str(float(bound)) for bound in bounds), "+Inf"]
        lines = [f'{name}_bucket{{@,le="{limit}"}} %d.0' for limit in limits]
        self._template = "\n".join([*lines, f"{name}_count{{@}} %d.0", f"{name}_sum{{@}} %r\n"])

    def text(self, labels: str, counts: _Counts) -> str:
        running = list(accumulate(counts.buckets))
        numbers = (*running, running[-1], counts.sum / self._unit)
        return (self._template % numbers).replace("@", labels)


_HISTOGRAMS = {
    "total": _Histogram(
        "duolane_request_seconds", "From a request's first byte to its answer.", _SECONDS, 1e9
    ),
    "queue": _Histogram(
        "duolane_queue_seconds", "From a request's admission to its run.", _STAGE_SECONDS, 1e9
    ),
    "run": _Histogram(
        "duolane_run_seconds", "The run that a request rode in, less pauses.", _STAGE_SECONDS, 1e9
    ),
    "rows": _Histogram("duolane_batch_rows", "Rows in the batch that a request rode in.", _ROWS),
    "prediction": _Histogram(
        "duolane_prediction_error_ratio",
        "A request's time from admission to the end of its run, over what was predicted.",
        _RATIOS,
    ),
}


def lanes_as_text(lanes: Mapping[LaneKey, LaneMetrics]) -> Iterator[str]:
    # The characters of a model's name need no escaping.
    labelled = [
        (f'backend="{backend}",mode="{mode}",model="{model}"', lane)
        for (model, mode, backend), lane in lanes.items()
    ]
    yield "# HELP duolane_answers_total Answered requests.\n# TYPE duolane_answers_total counter\n"
    for labels, lane in labelled:
        yield f'duolane_answers_total{{{labels},outcome="on_time"}} {lane.answers - lane.late}.0\n'
        yield f'duolane_answers_total{{{labels},outcome="late"}} {lane.late}.0\n'
    name = "duolane_precision_answers_total"
    yield f"# HELP {name} Answers, by the precision that ran.\n# TYPE {name} counter\n"
    for labels, lane in labelled:
        for precision, count in list(lane.precisions.items()):
            yield f'{name}{{{labels},precision="{precision}"}} {count}.0\n'
    name = "duolane_tokens_total"
    yield f"# HELP {name} Tokens of packed sequences, as they are costed.\n# TYPE {name} counter\n"
    for labels, lane in labelled:
        if lane.tokens:
            yield f"{name}{{{labels}}} {lane.tokens}.0\n"
    for field, histogram in _HISTOGRAMS.items():
        yield histogram.header
        for labels, lane in labelled:
            yield histogram.text(labels, getattr(lane, field))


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
        self._busy_ns = {(d, w.mode): 0 for w in workers for d in w.devices or (w.device,)}
        self._errors: Counter[tuple[str, str]] = Counter()
        self._late_causes: Counter[tuple[str, str]] = Counter()
        self._steps = StepMetrics()
        self._pressure = Pressure(monotonic_ns())
        self._other_requests = 0  # than the answers that `_lanes` still counts
        self._crowded_out = 0
        index.model_deleted.connect(self._forget)
        dispatcher.run_ended.connect(self._count_run)

    def count_answers(self, run: Completion, records: Sequence[Record]) -> None:
        """Count answers, unless the model was deleted: its series must not come back."""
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

    def count_generation(self, model: str, served: GenerationServed) -> None:
        """Count it among the answers. Its tokens and its pace have metrics of their own."""
        if model not in self._models:
            return
        lane = self._lanes[model, served.mode, served.backend]
        lane.precisions[served.precision] += 1
        lane.total.buckets[bisect_left(_TOTAL_NS, total_ns := served.total_ms * 1e6)] += 1
        lane.total.sum += total_ns
        if served.miss_cause:
            lane.late += 1
            self._late_causes[model, served.miss_cause] += 1

    def count_steps(self, record: Record) -> None:
        """Count the steps that a pipeline ran, whether it then answered or failed."""
        if record.steps and record.model in self._models:
            is_late = record.served and record.served.miss_cause
            outcome = "failed" if record.error else "late" if is_late else "on_time"
            self._steps.count(record.model, record.steps, outcome)

    def count_error(self, model: str, code: str) -> None:
        if model in self._models:
            self._errors[model, code] += 1
        if code in _CROWDED_OUT:
            self._other_requests += 1
            self._crowded_out += 1

    def _forget(self, model: str) -> None:
        self._steps.forget(model)
        for lane in [lane for lane in self._lanes if lane[0] == model]:
            self._other_requests += self._lanes.pop(lane).answers
        for counter in (self._errors, self._late_causes):
            for key in [key for key in counter if key[0] == model]:
                del counter[key]

    def _count_run(self, run: EndedRun) -> None:
        worker = run.target.worker
        for device in worker.devices or (worker.device,):
            key = device, worker.mode
            self._busy_ns[key] = self._busy_ns.get(key, 0) + run.busy_ns

    async def render(self) -> bytes:
        """Render /metrics in slices, so that requests are served in between."""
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
        yield from self._steps.collect()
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
