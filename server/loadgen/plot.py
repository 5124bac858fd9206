"""Plots of a load test. Without matplotlib, the import raises an error that names the extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from duolane.models.errors import BadInput, SetupError
from duolane.server.loadgen.arrivals import Mix
from duolane.server.loadgen.report import OK, Capacity, RequestResult

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise SetupError("A plot needs matplotlib: in a clone, pip install '.[plot]'") from error

_FORMATS = (".png", ".svg", ".pdf")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"The plot's name, {path}, must end in one of {', '.join(_FORMATS)}.")


@contextmanager
def panels(path: Path, count: int, title: str) -> Iterator[list[Axes]]:
    """Axes side by side, saved to `path` with the first one's legend."""
    figure = Figure(figsize=(max(8, 4 * count), 4), layout="constrained")
    figure.suptitle(title)
    row = [figure.add_subplot(1, count, position + 1) for position in range(count)]
    yield row
    for axes in row:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = row[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)


def plot_capacity(capacity: Capacity, title: str, path: Path) -> None:
    """The share on time and the goodput, against the rate."""
    runs = capacity.runs
    with panels(path, 2, title) as (shares, goodput):
        for name in (request_class.name for request_class in runs[0].mix):
            having = [run for run in runs if name in run.classes]
            percents = [100 * run.classes[name].on_time_share for run in having]
            shares.plot([run.rate for run in having], percents, "o-", label=name)
        shares.axhline(100 * capacity.target, color="grey", linestyle=":", label="target")
        shares.set(xlabel="Requests/s", ylabel="On time, %", ylim=(0, 103))
        goodput.plot([run.rate for run in runs], [run.goodput for run in runs], "ko-")
        goodput.set(xlabel="Requests/s", ylabel="Answers on time per second", ylim=(0, None))


def plot_run(results: Sequence[RequestResult], mix: Mix, title: str, path: Path) -> None:
    """Each request's latency over the run, under its deadline's line."""

    def scatter(
        axes: Axes, points: Sequence[RequestResult], label: str, color: str, mark: str
    ) -> None:
        if points:
            times_s = [result.arrival.at_s for result in points]
            latencies_ms = [result.latency_ms for result in points]
            axes.scatter(times_s, latencies_ms, 14, color, marker=mark, label=label)

    with panels(path, 1, title) as (axes,):
        for index, request_class in enumerate(mix):
            name, color = request_class.name, f"C{index}"
            members = [o for o in results if o.arrival.request_class == request_class]
            scatter(axes, [o for o in members if o.status == OK], name, color, ".")
            scatter(axes, [o for o in members if o.status != OK], f"{name}, failed", color, "x")
            if request_class.deadline_ms:
                axes.axhline(request_class.deadline_ms, color=color, linestyle=":")
        axes.set(xlabel="Planned send time, s", ylabel="Latency, ms", yscale="log")
