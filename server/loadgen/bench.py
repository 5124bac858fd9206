"""Runs an open-loop load test against a server, and shows its progress."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from duolane.server.loadgen.arrivals import Lengths, Mix, PlannedRequest, plan_requests
from duolane.server.loadgen.client import send_as_planned
from duolane.server.loadgen.report import LoadReport, RequestResult, rate_text, summarize
from duolane.server.loadgen.wire import Address, EncodedRequest

Encode = Callable[[Sequence[PlannedRequest]], Sequence[EncodedRequest]]

_TOLERABLE_LAG = 0.25  # of the tightest deadline


@dataclass(frozen=True, slots=True)
class LoadTest:
    address: Address
    mix: Mix
    encode: Encode
    trace: Sequence[float] | None  # None for Poisson arrivals
    seconds: float
    seed: int
    console: Console
    lengths: Sequence[Lengths] = ()  # of generations

    def report(self, rate: float) -> LoadReport:
        return self.run(rate)[0]

    def run(self, rate: float) -> tuple[LoadReport, list[RequestResult]]:
        mix = self.mix
        planned = plan_requests(mix, self.trace, rate, self.seconds, self.seed, self.lengths)
        label = f"{rate_text(len(planned) / self.seconds)} requests/s"
        with _ProgressBar(label, len(planned), self.console) as bar:
            results = send_as_planned(self.address, planned, self.encode(planned), bar.show)
        report = summarize(results, mix, self.seconds)
        shares = (f"{name} {summary.on_time_share:.1%}" for name, summary in report.classes.items())
        self.console.print(f"{label}, on time: {', '.join(shares)}. {_lag_note(report)}")
        return report, results


class _ProgressBar(Progress):
    """Redraws only in `show`, because a drawing thread would delay the sends."""

    def __init__(self, label: str, total: int, console: Console) -> None:
        counts = "{task.completed:,}/{task.total:,} answered, {task.fields[on_time]:,} on time"
        columns = TextColumn(label), BarColumn(), TextColumn(counts)
        quiet = not console.is_terminal
        super().__init__(
            *columns, console=console, auto_refresh=False, transient=True, disable=quiet
        )
        self._task = self.add_task(label, total=total, on_time=0)
        self._seen = self._on_time = 0

    def show(self, results: Sequence[RequestResult]) -> None:
        self._on_time += sum(result.on_time for result in results[self._seen :])
        self._seen = len(results)
        self.update(self._task, completed=self._seen, on_time=self._on_time, refresh=True)


def _lag_note(report: LoadReport) -> str:
    lag_ms = report.send_lag_ms.p99 if report.send_lag_ms else 0
    note = f"Send lag p99 {lag_ms:.1f} ms"
    if any(c.deadline_ms and lag_ms > _TOLERABLE_LAG * c.deadline_ms for c in report.mix):
        return f"{note}: some misses may be this client's. Give it cores of its own."
    return f"{note}."
