"""Reads arrival times from a file, however an editor or a spreadsheet saved it."""

import csv
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from duolane.models.errors import BadInput
from duolane.models.json_text import text_decoder
from duolane.server.loadgen.arrivals import Lengths

COLUMN = "TIMESTAMP"
LENGTH_COLUMNS = "CONTEXTTOKENS", "GENERATEDTOKENS"
_DELIMITERS = ",;\t|"

Line = tuple[int, str]  # its number in the file, and its text


def read_trace(path: Path) -> list[float]:
    """Ascending times, counted from the earliest.

    The file is a CSV with a TIMESTAMP column, or has one time on each line. Times are ISO 8601
    dates, which become seconds, or plain numbers, which keep their unit.
    """
    lines = _read_lines(path)
    try:
        return _offsets(list(_time_cells(lines)))
    except (ValueError, csv.Error) as error:
        raise BadInput(f"Cannot use the trace {path}: {error}.") from error


def read_lengths(path: Path, scale: float = 1) -> list[Lengths]:
    """Its LENGTH_COLUMNS times `scale`, in the file's order. Empty if it has no such columns."""
    lines = _read_lines(path)
    try:
        prompts, answers = (
            [max(1, round(scale * _count(*cell))) for cell in _named_column(lines, name) or ()]
            for name in LENGTH_COLUMNS
        )
    except (ValueError, csv.Error) as error:
        raise BadInput(f"Cannot use the trace {path}: {error}.") from error
    return list(map(Lengths, prompts, answers))


def _read_lines(path: Path) -> list[Line]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the trace {path}: {error.strerror}.") from error
    # Times are ASCII, so another code page can only spoil columns that are not read.
    text = text_decoder(data, errors="replace").decode(data, final=True)
    return [
        (number, line)
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(_DELIMITERS + ' "') and not line.startswith("#")
    ]


def _time_cells(lines: Sequence[Line]) -> Iterator[Line]:
    whole = ((number, line.strip().strip('"')) for number, line in lines)
    return _named_column(lines, COLUMN) or whole


def _named_column(lines: Sequence[Line], wanted: str) -> Iterator[Line] | None:
    for position, (_, header) in enumerate(lines):
        if wanted not in header.upper():
            continue
        delimiter = max(_DELIMITERS, key=header.count)
        names = [name.upper() for name in _cells(header, delimiter)]
        if wanted in names:
            return _column(lines[position + 1 :], delimiter, names, names.index(wanted))
    return None


def _column(
    rows: Sequence[Line], delimiter: str, names: Sequence[str], index: int
) -> Iterator[Line]:
    for number, row in rows:
        cells = _cells(row, delimiter)
        if any(cells[len(names) :]):
            raise ValueError(f"line {number} has {len(cells)} fields and the header {len(names)}")
        cell = cells[index] if index < len(cells) else ""
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        yield number, cell.replace(",", ".") if delimiter == ";" else cell


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _offsets(cells: Sequence[Line]) -> list[float]:
    are_numbers = bool(cells) and _is_number(cells[0][1])
    times = sorted(_time(number, cell, are_numbers) for number, cell in cells)
    if len(set(times)) < 2:
        raise ValueError("it needs at least two different times")
    return [time - times[0] for time in times]


def _time(number: int, cell: str, are_numbers: bool) -> float:
    if _is_number(cell) != are_numbers:
        raise ValueError(f"line {number} has {cell[:60]!r}, unlike the first time in the file")
    if are_numbers:
        return float(cell)
    try:
        date = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError(
            f"line {number} has {cell[:60]!r}, which is not a time. Write times as "
            f"2025-01-31 18:17:03.98 or 12.5, one to a line or in a column named {COLUMN}"
        ) from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _count(number: int, cell: str) -> float:
    if not _is_number(cell) or not 0 <= float(cell) < 1e9:
        raise ValueError(f"line {number} has {cell[:60]!r}, which is not a number of tokens")
    return float(cell)


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False
