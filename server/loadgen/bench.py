"""A load test as a person watches it: progress while it runs, a table when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from duolane.server.loadgen.arrivals import poisson, replay
from duolane.server.loadgen.client import Requests, open_loop
from duolane.server.loadgen.mix import assign
from duolane.server.loadgen.report import Outcome, Report, summarize
from duolane.server.loadgen.wire import Address

_TOLERABLE_LAG = 0.25  # of the tightest deadline


@dataclass(frozen=True, slots=True)
class Bench:
    address: Address
    requests: Requests
    trace: Sequence[float] | None  # None for Poisson arrivals
    seconds: float
    seed: int
    console: Console

    def report(self, rate: float) -> Report:
        return self.run(rate)[0]

    def run(self, rate: float) -> tuple[Report, list[Outcome]]:
        mix = list(self.requests)
        if self.trace:
            times = replay(self.trace, rate, self.seconds)
        else:
            times = poisson(rate, self.seconds, self.seed)
        label = f"{len(times) / self.seconds:,.1f} requests/s"
        with _Meter(label, len(times), self.console) as meter:
            outcomes = open_loop(
                self.address, assign(times, mix, self.seed), self.requests, meter.show
            )
        report = summarize(outcomes, mix, self.seconds)
        shares = (f"{name} {tally.on_time_share:.1%}" for name, tally in report.classes.items())
        self.console.print(f"{label}, on time: {', '.join(shares)}. {_lag_note(report)}")
        return report, outcomes


class _Meter(Progress):
    """Draws only when shown outcomes: a drawing thread would hold up the sends."""

    def __init__(self, label: str, total: int, console: Console) -> None:
        counts = "{task.completed:,}/{task.total:,} answered, {task.fields[on_time]:,} on time"
        columns = TextColumn(label), BarColumn(), TextColumn(counts)
        quiet = not console.is_terminal
        super().__init__(
            *columns, console=console, auto_refresh=False, transient=True, disable=quiet
        )
        self._task = self.add_task(label, total=total, on_time=0)
        self._seen = self._on_time = 0

    def show(self, outcomes: Sequence[Outcome]) -> None:
        self._on_time += sum(outcome.on_time for outcome in outcomes[self._seen :])
        self._seen = len(outcomes)
        self.update(self._task, completed=self._seen, on_time=self._on_time, refresh=True)


def _lag_note(report: Report) -> str:
    lag_ms = report.send_lag_ms.p99 if report.send_lag_ms else 0
    note = f"Send lag p99 {lag_ms:.1f} ms"
    if any(c.deadline_ms and lag_ms > _TOLERABLE_LAG * c.deadline_ms for c in report.mix):
        return f"{note}: some misses may be this client's. Give it cores of its own."
    return f"{note}."
