"""Everything that is counted, and the page that Prometheus reads."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from time import monotonic_ns
from typing import Protocol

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
from duolane.server.scheduling.messages import Mode
from duolane.server.telemetry.lane_metrics import Lane, LaneKey, lanes_as_text
from duolane.server.telemetry.pressure import Pressure, Totals

_PIECES_A_TURN = 64
_CROWDED_OUT = (Overloaded.code, DeadlineExceeded.code)
MISSES = (*_CROWDED_OUT, WorkerFailed.code, NotReady.code)  # the errors that are no caller's fault


class Load(Protocol):
    @property
    def waiting(self) -> int: ...
    @property
    def running(self) -> int: ...
    @property
    def batches(self) -> int: ...


class _Lanes(dict[LaneKey, Lane]):
    """A request may end after its model was deleted, and must not bring the series back."""

    def __init__(self, is_served: Callable[[str], bool]) -> None:
        self._is_served = is_served

    def __missing__(self, key: LaneKey) -> Lane:
        return self.setdefault(key, Lane()) if self._is_served(key[0]) else Lane()


class Metrics:
    def __init__(self, load: Load) -> None:
        self._load = load
        self.lanes: dict[LaneKey, Lane] = _Lanes(self._is_served)
        self.busy_ns: defaultdict[tuple[str, Mode], int] = defaultdict(int)  # by device and lane
        self.api_errors = Counter({DuolaneError.code: 0, StorageFull.code: 0})
        self.models: Callable[[], Collection[str]] = tuple  # the names that may be labels
        self.sources: list[Callable[[], Iterable[Metric]]] = []  # asked at each scrape
        self.on_forget: list[Callable[[str], object]] = []  # told of each deleted model
        self._errors: Counter[tuple[str, str]] = Counter()
        self._late_causes: Counter[tuple[str, str]] = Counter()
        self._pressure = Pressure(monotonic_ns())
        self._other_requests = 0  # than the answers that `lanes` still counts
        self._crowded_out = 0

    def late(self, lane: LaneKey, cause: str, for_waiting: bool) -> None:
        """`for_waiting` if it would have been on time but for other requests."""
        if self._is_served(lane[0]):
            self.lanes[lane].late += 1
            self._late_causes[lane[0], cause] += 1
            self._crowded_out += for_waiting

    def failed(self, model: str, code: str) -> None:
        if self._is_served(model):
            self._errors[model, code] += 1
        if code in _CROWDED_OUT:
            self._other_requests += 1
            self._crowded_out += 1

    def forget(self, model: str) -> None:
        for lane in [lane for lane in self.lanes if lane[0] == model]:
            self._other_requests += self.lanes.pop(lane).answers
        for counter in (self._errors, self._late_causes):
            for key in [key for key in counter if key[0] == model]:
                del counter[key]
        for forget in self.on_forget:
            forget(model)

    async def render(self) -> bytes:
        """In slices, between which requests are served: the page grows with the models."""
        pieces = []
        for count, text in enumerate(lanes_as_text(self.lanes), 1):
            pieces.append(text.encode())
            if count % _PIECES_A_TURN == 0:
                await asyncio.sleep(0)
        return b"".join([*pieces, generate_latest(self)])

    def collect(self) -> Iterator[Metric]:
        # Prometheus cannot see the first rise of a counter that it has not seen at zero.
        unseen = {(model, code): 0 for model in self.models() for code in MISSES}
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
            ((labels, ns / 1e9) for labels, ns in self.busy_ns.items()),
        )
        load = self._load
        yield GaugeMetricFamily("duolane_waiting_requests", "Admitted, not started.", load.waiting)
        yield GaugeMetricFamily("duolane_running_batches", "Running or paused.", load.running)
        yield CounterMetricFamily("duolane_batches", "Runs started.", load.batches)
        yield GaugeMetricFamily(
            "duolane_deadline_pressure",
            "The busiest device's recent use, raised by deadlines lost to the queue.",
            self._pressure.read(self._totals()),
        )
        for source in self.sources:
            yield from source()

    def _is_served(self, model: str) -> bool:
        return model in self.models()

    def _totals(self) -> Totals:
        busy_ns: Counter[str] = Counter()
        for (device, _), ns in self.busy_ns.items():
            busy_ns[device] += ns
        requests = self._other_requests + sum(lane.answers for lane in self.lanes.values())
        return Totals(monotonic_ns(), busy_ns, requests, self._crowded_out)


def counters(
    name: str, about: str, labels: tuple[str, ...], values: Iterable[tuple[tuple[str, ...], float]]
) -> Metric:
    family = CounterMetricFamily(name, about, labels=labels)
    for key, value in values:
        family.add_metric(key, value)
    return family
