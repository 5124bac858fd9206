"""What one model has answered on one lane, and its histograms as text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

from duolane.server.execution.dispatcher import Completion
from duolane.server.telemetry.record import Record

LaneKey: TypeAlias = tuple[str, str, str]  # model, mode, backend

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_STAGE_SECONDS = (0.0001, 0.00025, 0.0005, *_SECONDS)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_RATIOS = (0.25, 0.5, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0)

_TOTAL_NS = tuple(round(bound * 1e9) for bound in _SECONDS)
_STAGE_NS = tuple(round(bound * 1e9) for bound in _STAGE_SECONDS)


class _Counts:
    __slots__ = ("buckets", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.buckets = [0] * (len(bounds) + 1)
        self.sum: float = 0


class LaneMetrics:
    __slots__ = ("late", "precisions", "prediction", "queue", "rows", "run", "total")

    def __init__(self) -> None:
        self.late = 0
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
        """The histograms are written out, because a call would cost as much as all of this."""
        count, started_ns, ended_ns = len(records), run.started_ns, run.ended_ns
        run_ns, predicted_ns = ended_ns - started_ns - run.paused_ns, run.admitted.finish_ns
        self.precisions[run.target.precision] += count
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
    """Fills in a template. The client library would hold the event loop twenty times as long."""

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
    for field, histogram in _HISTOGRAMS.items():
        yield histogram.header
        for labels, lane in labelled:
            yield histogram.text(labels, getattr(lane, field))
