"""JSON as people and their tools write it."""

import json
from typing import Any

import orjson

from duolane.models.errors import BadInput, DuolaneError


def parse_json(text: bytes, what: str = "The body", error: type[DuolaneError] = BadInput) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    # The slower parser also takes a byte order mark, UTF-16, NaN and Infinity.
    try:
        return json.loads(text)
    except json.JSONDecodeError as problem:
        place = f"line {problem.lineno}, column {problem.colno}"
        raise error(f"{what} is not valid JSON: {problem.msg} ({place}).") from problem
    except RecursionError as problem:
        raise error(f"{what} is nested too deeply.") from problem
    except UnicodeDecodeError as problem:
        raise error(f"{what} is not valid JSON: it is not UTF-8 or UTF-16 text.") from problem
    except ValueError as problem:
        raise error(f"{what} is not valid JSON: a number in it is too long.") from problem
