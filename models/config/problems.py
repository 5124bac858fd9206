"""Pydantic's validation errors, in words for whoever wrote the JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Problem = Mapping[str, Any]  # one of `ValidationError.errors()`

_LIMITS = {
    "greater_than": "be above {gt:,.12g}",
    "greater_than_equal": "be {ge:,.12g} or more",
    "less_than": "be below {lt:,.12g}",
    "less_than_equal": "be {le:,.12g} or less",
    "too_short": "have {min_length:,} or more entries",
    "too_long": "have at most {max_length:,} entries",
    "string_too_long": "have at most {max_length:,} characters",
    "finite_number": "be a finite number",
}
_KINDS = {  # by the first word of a problem's type
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "a text",
    "tuple": "a list",
    "list": "a list",
    "dict": "an object",
    "model": "an object",
}


def explain(problems: Sequence[Problem], document: object) -> tuple[str, str]:
    """The first wrong value's place in `document`, as in `image.std[1]`, and what is wrong."""
    places = [_place(problem, document) for problem in problems]
    # A union has a problem for each of its forms. The one that got furthest is what was meant.
    place = max((each for each in places if each[: len(places[0])] == places[0]), key=len)
    here = [problem for problem, each in zip(problems, places, strict=True) if each == place]
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return text.removeprefix("."), _complaint(here)


def _place(problem: Problem, document: Any) -> list[str | int]:
    """Its `loc`, without the names that pydantic gives to the forms of a union."""
    place: list[str | int] = []
    for part in problem["loc"]:
        is_key = isinstance(document, dict) and part in document
        if is_key or (isinstance(document, list) and part in range(len(document))):
            place.append(part)
            document = document[part]
    return place


def _complaint(problems: Sequence[Problem]) -> str:
    """For the problems of one value."""
    for problem in problems:
        kind, context = problem["type"], problem.get("ctx", {})
        if kind == "value_error":
            return f"is wrong: {context['error']}"
        if kind == "missing":
            lacking = problem["loc"][-1]
            return "has too few entries" if isinstance(lacking, int) else f"needs `{lacking}`"
        if kind == "extra_forbidden":
            return "is unknown"
        if kind in _LIMITS:
            return f"must {_LIMITS[kind].format(**context)}, not {_shown(problem['input'])}"
    forms = " or ".join(dict.fromkeys(map(_form, problems)))
    must = "needs a key that is" if problems[0]["loc"][-1:] == ("[key]",) else "must be"
    return f"{must} {forms}, not {_shown(problems[0]['input'])}"


def _form(problem: Problem) -> str:
    if problem["type"] == "literal_error":
        return str(problem["ctx"]["expected"])
    return _KINDS.get(problem["type"].partition("_")[0], "of another kind")


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
