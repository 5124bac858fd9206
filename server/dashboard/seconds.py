"""Every request, counted by the second in which it ended."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from math import ceil, log2
from typing import Any, TypeAlias

from msgspec import Struct, field, msgpack

from duolane.server.telemetry.generated import GenerationServed
from duolane.server.telemetry.record import Served

KEPT_SECONDS = 900
KEPT_BYTES = 4 << 20  # with many busy models, this ends the history sooner
_ENTRY_BYTES = 80  # what Python needs for a model's entry, besides the packed counts

# A value is counted under the least n for which it is at most 2 ** (n / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = 16

Counts: TypeAlias = dict[Any, int]


def _counts() -> Counts:
    return defaultdict(int)


class LaneCounts(Struct):
    """The answers of one lane."""

    late: int = 0
    queued_ms: float = 0  # over a second, a thousandth of this is the queue's mean depth
    total_ms: Counts = field(default_factory=_counts)
    deadline_used: Counts = field(default_factory=_counts)
    batch_sizes: Counts = field(default_factory=_counts)

    def add(self, other: "LaneCounts") -> None:
        self.late += other.late
        self.queued_ms += other.queued_ms
        _add(self.total_ms, other.total_ms)
        _add(self.deadline_used, other.deadline_used)
        _add(self.batch_sizes, other.batch_sizes)


class Traffic(Struct):
    lanes: dict[str, LaneCounts] = field(default_factory=lambda: defaultdict(LaneCounts))
    errors: Counts = field(default_factory=_counts)  # by code

    def add(self, other: "Traffic") -> None:
        for mode, lane in other.lanes.items():
            self.lanes[mode].add(lane)
        _add(self.errors, other.errors)

    @property
    def requests(self) -> int:
        answers = sum(sum(lane.batch_sizes.values()) for lane in self.lanes.values())
        return answers + sum(self.errors.values())


_unpack = msgpack.Decoder(Traffic).decode


class Second(Struct, frozen=True):
    ended_ms: float
    length_ms: float
    requests: int
    models: dict[str, bytes]  # each one's Traffic, packed: as objects it takes ten times the room
    busy_ms: dict[int, float]  # by worker

    def traffic(self, is_wanted: Callable[[str], bool]) -> Traffic:
        total = Traffic()
        for name in filter(is_wanted, self.models):
            total.add(_unpack(self.models[name]))
        return total


class Seconds:
    def __init__(self) -> None:
        self._closed: deque[Second] = deque()
        self._size_bytes = 0
        self._models: dict[str, Traffic] = defaultdict(Traffic)
        self._busy_ms: dict[int, float] = defaultdict(float)

    def count_answer(self, model: str, served: Served | GenerationServed) -> None:
        lane = self._models[model].lanes[served.mode]
        total_ms = served.total_ms or 0.001
        lane.total_ms[ceil(log2(total_ms) * STEPS_PER_OCTAVE)] += 1
        lane.batch_sizes[served.batch_size] += 1
        lane.queued_ms += served.queue_ms
        if deadline_ms := served.deadline_ms:
            lane.deadline_used[ceil(log2(total_ms / deadline_ms) * STEPS_PER_OCTAVE)] += 1
        if served.miss_cause:
            lane.late += 1

    def count_error(self, model: str, code: str) -> None:
        self._models[model].errors[code] += 1

    def count_run(self, worker: int, busy_ns: int) -> None:
        self._busy_ms[worker] += busy_ns / 1e6

    def close(self, opened_ms: float, now_ms: float) -> Second:
        """End the second under way."""
        requests = sum(traffic.requests for traffic in self._models.values())
        packed = {name: msgpack.encode(traffic) for name, traffic in self._models.items()}
        second = Second(now_ms, now_ms - opened_ms, requests, packed, self._busy_ms)
        self._models, self._busy_ms = defaultdict(Traffic), defaultdict(float)
        self._closed.append(second)
        self._size_bytes += _size_bytes(packed.values())
        while len(self._closed) > KEPT_SECONDS or self._size_bytes > KEPT_BYTES:
            self._size_bytes -= _size_bytes(self._closed.popleft().models.values())
        return second

    def forget(self, model: str) -> None:
        self._models.pop(model, None)
        gone = [second.models.pop(model) for second in self._closed if model in second.models]
        self._size_bytes -= _size_bytes(gone)

    def since(self, since_ms: float) -> list[Second]:
        return [second for second in self._closed if second.ended_ms > since_ms]


def _size_bytes(packed: Iterable[bytes]) -> int:
    return sum(len(each) + _ENTRY_BYTES for each in packed)


def _add(counts: Counts, more: Counts) -> None:
    for key, count in more.items():
        counts[key] += count
