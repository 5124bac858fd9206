"""The results of load tests: a run's summary, the search for capacity, and their tables."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.table import Table

from duolane.server.loadgen.arrivals import Mix, PlannedRequest, RequestClass

OK = 200
NO_ANSWER = 0  # the connection failed, or the run ended first

TARGET = 0.95  # the share of each class that must be on time
_PRECISION = 1.1  # the search ends when the lowest failed rate is this near the highest held
_MAX_HALVINGS = 3  # a deadline that is missed at an eighth of the guess is not missed for load
_MAX_RUNS = 14


@dataclass(frozen=True, slots=True)
class RequestResult:
    arrival: PlannedRequest
    status: int
    latency_ms: float  # from the planned send time, so a slow client cannot flatter the server
    lane: str | None = None
    send_lag_ms: float = 0
    precision: str | None = None
    first_token_ms: float | None = None  # of a generation, as is the next
    longest_gap_ms: float = 0

    @property
    def on_time(self) -> bool:
        asked = self.arrival.request_class
        return (
            self.status == OK
            and self.latency_ms <= (asked.deadline_ms or math.inf)
            and (self.first_token_ms or 0) <= (asked.first_token_ms or math.inf)
            and self.longest_gap_ms <= (asked.per_token_ms or math.inf)
        )

    @property
    def refused(self) -> bool:
        return self.status not in (OK, NO_ANSWER)


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class ResultSummary:
    """Every request sent is on time, late, refused or unanswered."""

    sent: int
    on_time: int
    late: int
    refused: Mapping[int, int]  # by status
    unanswered: int
    on_time_share: float
    latency_ms: Percentiles | None  # of the 200s
    refusal_ms: Percentiles | None
    lanes: Mapping[str, int]
    first_token_ms: Percentiles | None  # of the generations among the 200s, as is the next
    longest_gap_ms: Percentiles | None


@dataclass(frozen=True, slots=True)
class LoadReport:
    rate: float  # offered, in requests/s
    seconds: float
    goodput: float  # answers on time, per second
    mix: Mix
    classes: Mapping[str, ResultSummary]  # only those that had a request
    total: ResultSummary
    send_lag_ms: Percentiles | None

    @property
    def worst_share(self) -> float:
        """The share on time of the class that fared worst."""
        return min(summary.on_time_share for summary in self.classes.values())


def summarize(results: Sequence[RequestResult], mix: Mix, seconds: float) -> LoadReport:
    """Sums up a run whose arrivals were spread over `seconds`."""
    by_class: dict[str, list[RequestResult]] = {request_class.name: [] for request_class in mix}
    for result in results:
        by_class[result.arrival.request_class.name].append(result)
    # A backlog is worked off after the last arrival. Leaving that time out would credit a short
    # run with more goodput than the server can sustain.
    finishes_s = [o.arrival.at_s + o.latency_ms / 1000 for o in results if o.on_time]
    return LoadReport(
        rate=len(results) / seconds,
        seconds=seconds,
        goodput=len(finishes_s) / max([seconds, *finishes_s]),
        mix=mix,
        classes={name: _summary(members) for name, members in by_class.items() if members},
        total=_summary(results),
        send_lag_ms=percentiles(result.send_lag_ms for result in results),
    )


def _summary(results: Sequence[RequestResult]) -> ResultSummary:
    served = [result for result in results if result.status == OK]
    refused = [result for result in results if result.refused]
    generated = [result for result in served if result.first_token_ms is not None]
    on_time = sum(result.on_time for result in served)
    return ResultSummary(
        sent=len(results),
        on_time=on_time,
        late=len(served) - on_time,
        refused=dict(Counter(sorted(result.status for result in refused))),
        unanswered=len(results) - len(served) - len(refused),
        on_time_share=on_time / len(results),
        latency_ms=percentiles(result.latency_ms for result in served),
        refusal_ms=percentiles(result.latency_ms for result in refused),
        lanes=dict(Counter(sorted(result.lane for result in served if result.lane))),
        first_token_ms=percentiles(result.first_token_ms or 0 for result in generated),
        longest_gap_ms=percentiles(result.longest_gap_ms for result in generated),
    )


def percentiles(values: Iterable[float]) -> Percentiles | None:
    """By nearest rank, so that each is a value that occurred."""
    ranked = sorted(values)
    if not ranked:
        return None
    return Percentiles(*(ranked[math.ceil(len(ranked) * p / 100) - 1] for p in (50, 95, 99, 100)))


@dataclass(frozen=True, slots=True)
class Capacity:
    """The SLA capacity is the highest rate at which each class has its `target` share on time."""

    target: float
    held: LoadReport | None  # the fastest run that met the target, if any did
    failed: LoadReport | None  # the slowest run that missed it, if any did
    runs: Sequence[LoadReport]  # by rate


def find_capacity(
    run_at: Callable[[float], LoadReport], guess: float, target: float = TARGET
) -> Capacity:
    """Doubles or halves the rate from `guess` until the capacity is bracketed, then bisects."""
    runs: dict[float, LoadReport] = {}
    held, failed = 0.0, math.inf
    rate = guess
    while len(runs) < _MAX_RUNS and failed > held * _PRECISION and rate >= guess / 2**_MAX_HALVINGS:
        runs[rate] = run_at(rate)
        if runs[rate].worst_share >= target:
            held = rate
        else:
            failed = rate
        rate = _next_rate(held, failed)
    return Capacity(target, runs.get(held), runs.get(failed), [runs[r] for r in sorted(runs)])


def _next_rate(held: float, failed: float) -> float:
    if failed == math.inf:
        return held * 2
    return math.sqrt(held * failed) if held else failed / 2


def run_table(report: LoadReport) -> Table:
    """One run in detail, with a column for each class."""
    deadlines = {request_class.name: request_class.deadline_ms for request_class in report.mix}
    columns = [
        (name, {"Deadline, ms": _ms(deadlines[name]), **_cells(summary)})
        for name, summary in report.classes.items()
    ]
    if len(columns) > 1:
        columns.append(("all", _cells(report.total)))
    table = _table("", *(name for name, _ in columns))
    table.title = f"{rate_text(report.rate)} requests/s for {report.seconds:g} s"
    table.caption = f"Goodput {rate_text(report.goodput)} answers/s"
    table.columns[0].justify = "left"
    for label in columns[0][1]:
        table.add_row(label, *(cells.get(label, "") for _, cells in columns))
    return table


def sweep_table(reports: Sequence[LoadReport]) -> Table:
    """Several runs of one mix, with a row for each."""
    names = [request_class.name for request_class in reports[0].mix]
    table = _table("Requests/s", *(f"{n} on time" for n in names), "Late", "Refused", "Goodput/s")
    for report in reports:
        table.add_row(
            rate_text(report.rate),
            *(f"{t.on_time_share:.1%}" if (t := report.classes.get(n)) else "-" for n in names),
            f"{report.total.late:,}",
            f"{sum(report.total.refused.values()):,}",
            rate_text(report.goodput),
        )
    return table


def describe_mix(mix: Mix) -> str:
    total = sum(request_class.share for request_class in mix)
    return " and ".join(f"{c.share / total:.0%} with {_describe_sla(c)}" for c in mix)


def _describe_sla(asked: RequestClass) -> str:
    parts = {
        "a deadline of": asked.deadline_ms,
        "the first token within": asked.first_token_ms,
        "a token every": asked.per_token_ms,
    }
    return ", ".join(f"{what} {_ms(ms)} ms" for what, ms in parts.items() if ms) or "no deadline"


def verdict(capacity: Capacity) -> str:
    goal = f"{capacity.target * 100:g}% of each class on time"
    if capacity.held is None:
        return f"No rate kept {goal}, down to {rate_text(capacity.runs[0].rate)} requests/s."
    bound = "" if capacity.failed else "at least "
    return f"SLA capacity: {bound}{rate_text(capacity.held.rate)} requests/s with {goal}."


def rate_text(rate: float) -> str:
    return f"{rate:,.{2 if 0 < rate < 2 else 1}f}"


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    for header in headers:
        table.add_column(header, justify="right")
    return table


def _cells(summary: ResultSummary) -> dict[str, str]:
    latency, refusal = summary.latency_ms, summary.refusal_ms
    paces = {"First token": summary.first_token_ms, "Longest gap": summary.longest_gap_ms}
    return {
        "Sent": f"{summary.sent:,}",
        "On time": f"{summary.on_time_share:.1%}",
        "Late 200s": f"{summary.late:,}",
        "Refused": _counts({str(status): n for status, n in summary.refused.items()}),
        "Unanswered": f"{summary.unanswered:,}",
        "Median refusal, ms": _ms(refusal.p50 if refusal else None),
        "Latency p50, ms": _ms(latency.p50 if latency else None),
        "Latency p95, ms": _ms(latency.p95 if latency else None),
        "Latency p99, ms": _ms(latency.p99 if latency else None),
        **{f"{name} p50, p95, ms": f"{_ms(p.p50)}, {_ms(p.p95)}" for name, p in paces.items() if p},
        "Lanes": _counts(summary.lanes),
    }


def _counts(counts: Mapping[str, int]) -> str:
    return "\n".join(f"{name}: {count:,}" for name, count in counts.items()) or "-"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value < 100 else 0}f}"
