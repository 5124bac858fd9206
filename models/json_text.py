"""Text and JSON as people and their tools write them."""

import json
import math
from collections import Counter
from typing import Any

import orjson

from duolane.models.errors import BadInput, DuolaneError


def decode_text(data: bytes, what: str, error: type[DuolaneError] = BadInput) -> str:
    """UTF-8, or the UTF-16 and UTF-32 of Windows tools, with or without a byte order mark."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as problem:
        # Which of the older code pages it is in cannot be told, and a guess would garble it.
        line = data.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{what} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        ) from problem


def parse_json(
    text: bytes, what: str = "The body", error: type[DuolaneError] = BadInput, strict: bool = False
) -> Any:
    """`strict` is slower, and is for files written by hand: it refuses a key that comes twice."""
    if not strict:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass

    def finite(digits: str) -> float:
        if math.isinf(number := float(digits)):
            raise error(f"{what} has the number {digits:.40}, which is too large.")
        return number

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise error(f"{what} has the key {key!r:.40} twice.")
        return members

    # The slower parser also takes NaN and Infinity.
    try:
        decoded = decode_text(text, what, error)
        return json.loads(decoded, parse_float=finite, object_pairs_hook=unique)
    except json.JSONDecodeError as problem:
        place = f"line {problem.lineno}, column {problem.colno}"
        raise error(f"{what} is not valid JSON: {_cause(problem)} ({place}).") from problem
    except RecursionError as problem:
        raise error(f"{what} is nested too deeply.") from problem
    except ValueError as problem:
        raise error(f"{what} is not valid JSON: a number in it is too long.") from problem


def _cause(problem: json.JSONDecodeError) -> str:
    """The parser says what it expected, which hides the usual slips."""
    before, after = problem.doc[: problem.pos].rstrip(), problem.doc[problem.pos :]
    if not problem.doc.strip():
        return "it is empty"
    if after.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "a comma comes after the last item"
    return f"{problem.msg}, found {repr(after[:20]) if after else 'the end'}"
