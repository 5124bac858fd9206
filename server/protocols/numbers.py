"""Numbers in queries, headers and parameters, which may come as text."""

import math
from typing import Any

from duolane.models.errors import BadInput


def whole_number(name: str, value: Any, least: int = 0) -> int:
    number = number_or_nan(value)
    if not (number >= least and number.is_integer()):
        raise BadInput(f"{name} must be a whole number, {least} or more, not {value!r:.40}.")
    return int(number)


def number_or_nan(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
