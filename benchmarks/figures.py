"""What every server benchmark shares: its flags, and its figures as Markdown and JSON."""

import os
import signal
import statistics
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import orjson
from platformdirs import user_cache_path

from duolane.server.loadgen.report import LoadReport

Item = TypeVar("Item")


def flags(name: str, about: str | None, *, rounds: int, seconds: float | None) -> ArgumentParser:
    # Being ended from outside must unwind like Ctrl-C does, or the servers would live on.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = ArgumentParser(
        f"python -m benchmarks.{name}", None, about, formatter_class=ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=rounds, help="interleaved repetitions")
    if seconds is not None:
        parser.add_argument("--seconds", type=float, default=seconds, help="the length of each run")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path(os.path.relpath(Path(__file__).parent / "results" / f"{name}.json")),
        help="where every round's figures go",
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        default=user_cache_path("duolane") / "benchmarks" / "data",
        help="keeps Duolane's compiled plans from one benchmark to the next",
    )
    return parser


def in_turn(items: Iterable[Item], round_: int) -> list[Item]:
    """Rotated by one each round, so that none always runs first."""
    ordered = list(items)
    first = round_ % len(ordered)
    return ordered[first:] + ordered[:first]


def on_time(report: LoadReport) -> dict[str, float]:
    return {f"{name} on time, %": 100 * t.on_time_share for name, t in report.classes.items()}


class Figures:
    """Rows of measurements, each repeated over rounds. The JSON is kept current as they come."""

    def __init__(self, path: Path, *labels: str) -> None:
        self._path = path
        self._labels = labels
        self._rows: dict[tuple[object, ...], dict[str, list[float]]] = {}
        self._notes: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: tuple[object, ...], figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._rows.setdefault(row, defaultdict(list))[name].append(value)
        shown = "; ".join(f"{name} {_number(value)}" for name, value in figures.items())
        print(*row, f"| {shown}", file=sys.stderr)
        self._save()

    def note(self, sentence: str) -> None:
        self._notes.append(sentence)
        self._save()

    def median(self, row: tuple[object, ...], name: str) -> float:
        return statistics.median(self._rows[row][name])

    def markdown(self) -> str:
        names = list(dict.fromkeys(name for figures in self._rows.values() for name in figures))
        header = [*self._labels, *map(_heading, names)]
        table = [header, ["---"] * len(header)]
        for row, figures in self._rows.items():
            table.append([*map(str, row), *(_summary(figures.get(name, ())) for name in names)])
        lines = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
        return "\n\n".join([lines, "Each cell is the median of the rounds (range).", *self._notes])

    def _save(self) -> None:
        rows = [
            {**dict(zip(self._labels, row, strict=True)), **figures}
            for row, figures in self._rows.items()
        ]
        document = {"arguments": sys.argv[1:], "rows": rows, "notes": self._notes}
        self._path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))


def _heading(name: str) -> str:
    return name if name[1].isdigit() else name[0].upper() + name[1:]  # p50 stays as it is


def _summary(values: Sequence[float]) -> str:
    if not values:
        return ""
    median, low, high = (_number(pick(values)) for pick in (statistics.median, min, max))
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    if abs(value) >= 100 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
