"""Text and JSON from bytes. Only this module works out an encoding.

Windows tools save UTF-16, or UTF-8 with a byte order mark, which must read as plain UTF-8 does.
"""

import codecs
import json
import math
from collections import Counter
from typing import Any

import orjson

from duolane.models.errors import BadInput, DuolaneError

ENCODING_BYTES = 4  # enough to tell UTF-8 from UTF-16 and UTF-32


def text_decoder(head: bytes, errors: str = "strict") -> codecs.IncrementalDecoder:
    """A decoder for the text whose first ENCODING_BYTES, or more, are `head`."""
    return codecs.getincrementaldecoder(json.detect_encoding(head))(errors)


def decode_text(data: bytes, what: str, error: type[DuolaneError] = BadInput) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. `what` names the text in the error."""
    try:
        # A tool that saves a marked file again may add a second mark.
        return text_decoder(data).decode(data, final=True).lstrip("\ufeff")
    except UnicodeDecodeError as problem:
        # Which of the older code pages it is in cannot be told, and a guess would garble it.
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{what} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        ) from problem


def parse_json(body: bytes, what: str = "The body", error: type[DuolaneError] = BadInput) -> Any:
    """Parse a request's body: as `parse_json_file` does, but fast enough for the event loop."""
    # For 256 KiB of numbers orjson takes 0.5 to 1.5 ms and json.loads 4 to 13 ms, which is too long
    # for one step of the loop. For four numbers it is 0.4 against 3.4 microseconds.
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:  # it takes no NaN, no byte order mark and no UTF-16
        return parse_json_file(body, what, error)


def parse_json_file(
    data: bytes, what: str, error: type[DuolaneError] = BadInput, unique_keys: bool = False
) -> Any:
    """Parse JSON in any encoding that `decode_text` takes. NaN and Infinity are numbers.

    `unique_keys` refuses a key that comes twice, which in a file written by hand is a mistake.
    """

    def finite(digits: str) -> float:
        if math.isinf(number := float(digits)):
            raise error(f"{what} has the number {digits:.40}, which is too large.")
        return number

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise error(f"{what} has the key {key!r:.40} twice.")
        return members

    text = decode_text(data, what, error)
    try:
        return json.loads(
            text, parse_float=finite, object_pairs_hook=unique if unique_keys else None
        )
    except json.JSONDecodeError as problem:
        place = f"line {problem.lineno}, column {problem.colno}"
        raise error(f"{what} is not valid JSON: {_cause(problem)} ({place}).") from problem
    except RecursionError as problem:
        raise error(f"{what} is nested too deeply.") from problem
    except ValueError as problem:
        raise error(f"{what} is not valid JSON: a number in it is too long.") from problem


def _cause(problem: json.JSONDecodeError) -> str:
    """Name the common mistakes, for which the parser only says what it expected."""
    before, after = problem.doc[: problem.pos].rstrip(), problem.doc[problem.pos :]
    if not problem.doc.strip():
        return "it is empty"
    if after.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if before.endswith(",") and after.startswith(("]", "}")):
        return "a comma comes after the last item"
    return f"{problem.msg}, found {repr(after[:20]) if after else 'the end'}"
