"""Reports as tables and sentences for a terminal."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table

from duolane.server.loadgen.capacity import Capacity
from duolane.server.loadgen.mix import Mix
from duolane.server.loadgen.report import Report, Tally


def run_table(report: Report) -> Table:
    """One run in detail, with a column for each class."""
    deadlines = {request_class.name: request_class.deadline_ms for request_class in report.mix}
    columns = [
        (name, {"Deadline, ms": _ms(deadlines[name]), **_cells(tally)})
        for name, tally in report.classes.items()
    ]
    if len(columns) > 1:
        columns.append(("all", _cells(report.total)))
    table = _table("", *(name for name, _ in columns))
    table.title = f"{report.rate:,.1f} requests/s for {report.seconds:g} s"
    table.caption = f"Goodput {report.goodput:,.1f} answers/s"
    table.columns[0].justify = "left"
    for label in columns[0][1]:
        table.add_row(label, *(cells.get(label, "") for _, cells in columns))
    return table


def sweep_table(reports: Sequence[Report]) -> Table:
    """Several runs of one mix, with a row for each."""
    names = [request_class.name for request_class in reports[0].mix]
    table = _table("Requests/s", *(f"{n} on time" for n in names), "Late", "Refused", "Goodput/s")
    for report in reports:
        table.add_row(
            f"{report.rate:,.1f}",
            *(f"{t.on_time_share:.1%}" if (t := report.classes.get(n)) else "-" for n in names),
            f"{report.total.late:,}",
            f"{sum(report.total.refused.values()):,}",
            f"{report.goodput:,.1f}",
        )
    return table


def describe(mix: Mix) -> str:
    total = sum(request_class.share for request_class in mix)
    return " and ".join(
        f"{c.share / total:.0%} with "
        + (f"a deadline of {_ms(c.deadline_ms)} ms" if c.deadline_ms else "no deadline")
        for c in mix
    )


def verdict(capacity: Capacity) -> str:
    goal = f"{capacity.target * 100:g}% of each class on time"
    if capacity.held is None:
        return f"No rate kept {goal}, down to {capacity.runs[0].rate:,.1f} requests/s."
    bound = "" if capacity.failed else "at least "
    return f"SLA capacity: {bound}{capacity.held.rate:,.1f} requests/s with {goal}."


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    for header in headers:
        table.add_column(header, justify="right")
    return table


def _cells(tally: Tally) -> dict[str, str]:
    latency, refusal = tally.latency_ms, tally.refusal_ms
    return {
        "Sent": f"{tally.sent:,}",
        "On time": f"{tally.on_time_share:.1%}",
        "Late 200s": f"{tally.late:,}",
        "Refused": _counts({str(status): n for status, n in tally.refused.items()}),
        "Unanswered": f"{tally.unanswered:,}",
        "Median refusal, ms": _ms(refusal.p50 if refusal else None),
        "Latency p50, ms": _ms(latency.p50 if latency else None),
        "Latency p95, ms": _ms(latency.p95 if latency else None),
        "Latency p99, ms": _ms(latency.p99 if latency else None),
        "Lanes": _counts(tally.lanes),
    }


def _counts(counts: Mapping[str, int]) -> str:
    return "\n".join(f"{name}: {count:,}" for name, count in counts.items()) or "-"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value < 100 else 0}f}"
