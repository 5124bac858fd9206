"""The error answers: a schema for each status, and the statuses that a route can give."""

from collections.abc import Iterable

from duolane.server.protocols.openai.errors import OpenAiError
from duolane.server.protocols.openapi.parts import JSON, Json, header, ref
from duolane.server.protocols.permissions import Rule
from duolane.server.transport.status import ERRORS, HTTP_STATUS, Figures, MethodNotAllowed

_ALWAYS = ("bad_input", "internal")
_WITH_A_KEY = ("unauthenticated", "forbidden", "rate_limited")
_OF_A_MODEL = ("not_found", "not_ready")
_WITH_A_BODY = ("too_slow", "too_large", "overloaded")
_OF_A_CHANGE = ("bad_model", "bad_config", "conflict", "worker_failed", "storage_full")
_OF_INFERENCE = (*_OF_A_MODEL, "deadline_too_tight", "worker_failed", "deadline_exceeded")
_OF_ROUTES = [code for code in ERRORS if code != MethodNotAllowed.code]

# The figures that each status has. True if it always does.
_FIGURES = {422: {"fastest_ms": True}, 429: {"retry_after_ms": True, "predicted_ms": False}}
_HEADERS = {429: {"Retry-After": header("`retry_after_ms`, rounded up to seconds.")}}


def error_schemas(error: Json) -> Json:
    """`Error400` and so on: the schema of any error, narrowed to what each status has."""
    schemas = {}
    for status, codes in _by_status(_OF_ROUTES).items():
        figures = _FIGURES.get(status, {})
        properties = {
            key: schema
            for key, schema in error["properties"].items()
            if key in figures or key not in Figures.__annotations__
        }
        schemas[f"Error{status}"] = {
            "type": "object",
            "title": f"Error{status}",
            "description": _meanings(codes),
            "properties": properties | {"code": properties["code"] | {"enum": codes}},
            "required": [*error["required"], *filter(figures.get, figures)],
        }
    return schemas


def error_responses(path: str, operation: Json, rule: Rule, infers: bool, is_openai: bool) -> Json:
    codes = set(_ALWAYS)
    for applies, more in (
        (rule.scope != "public" or path == "/access", _WITH_A_KEY),
        ("{name}" in path, _OF_A_MODEL),
        ("requestBody" in operation, _WITH_A_BODY),
        (rule.changes, _OF_A_CHANGE),
        (infers, _OF_INFERENCE),
    ):
        codes.update(more if applies else ())
    return {
        str(status): {
            "description": _meanings(its_codes),
            "content": {JSON: {"schema": ref(OpenAiError if is_openai else f"Error{status}")}},
        }
        | ({"headers": _HEADERS[status]} if status in _HEADERS else {})
        for status, its_codes in _by_status(code for code in ERRORS if code in codes).items()
    }


def _by_status(codes: Iterable[str]) -> dict[int, list[str]]:
    grouped: dict[int, list[str]] = {}
    for code in codes:
        grouped.setdefault(HTTP_STATUS[code], []).append(code)
    return grouped


def _meanings(codes: Iterable[str]) -> str:
    return "\n\n".join(f"`{code}`: {ERRORS[code][1]}" for code in codes)
