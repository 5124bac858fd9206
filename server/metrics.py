"""Prometheus metrics. Labels hold only names of served models, so their number is bounded."""

from collections.abc import Iterator
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)


class Load(Protocol):
    """Counts that are kept anyway, and read only when Prometheus asks."""

    @property
    def waiting(self) -> int: ...
    @property
    def running(self) -> int: ...
    @property
    def batches(self) -> int: ...


class _LoadCollector(Collector):
    def __init__(self, load: Load) -> None:
        self._load = load

    def collect(self) -> Iterator[Metric]:
        load = self._load
        yield GaugeMetricFamily("duolane_waiting_requests", "Admitted, not started.", load.waiting)
        yield GaugeMetricFamily("duolane_running_batches", "Running or paused.", load.running)
        yield CounterMetricFamily("duolane_batches", "Runs started.", load.batches)


class Metrics:
    def __init__(self, load: Load) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_LoadCollector(load))
        lane = ("model", "mode", "backend")
        self._answers = Counter(
            "duolane_answers", "Answered requests.", (*lane, "outcome"), registry=registry
        )
        self._errors = Counter(
            "duolane_errors", "Refused or failed requests.", ("model", "code"), registry=registry
        )
        self._seconds = Histogram(
            "duolane_request_seconds",
            "From a request's first byte to its answer.",
            lane,
            buckets=_SECONDS,
            registry=registry,
        )
        self._rows = Histogram(
            "duolane_batch_rows",
            "Rows in the batch that a request rode in.",
            lane,
            buckets=_ROWS,
            registry=registry,
        )
        self._series: dict[tuple[str, str, str], tuple[Counter, Counter, Histogram, Histogram]] = {}

    def answered(
        self, model: str, mode: str, backend: str, on_time: bool, seconds: float, rows: int
    ) -> None:
        lane = model, mode, backend
        if lane not in self._series:  # looking labels up costs more than counting
            self._series[lane] = (
                self._answers.labels(*lane, "late"),
                self._answers.labels(*lane, "on_time"),
                self._seconds.labels(*lane),
                self._rows.labels(*lane),
            )
        late, timely, durations, batches = self._series[lane]
        (timely if on_time else late).inc()
        durations.observe(seconds)
        batches.observe(rows)

    def failed(self, model: str, code: str) -> None:
        self._errors.labels(model, code).inc()

    def forget(self, model: str) -> None:
        self._series = {lane: series for lane, series in self._series.items() if lane[0] != model}
        for metric in (self._answers, self._errors, self._seconds, self._rows):
            metric.remove_by_labels({"model": model})

    def render(self) -> bytes:
        return generate_latest(self._registry)
