"""A request's SLA, from query parameters, headers and v2 parameters."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, TypedDict, get_args
from urllib.parse import parse_qsl

from msgspec import Meta

from duolane.models.errors import BadInput
from duolane.server.scheduling.messages import Sla

Mode = Literal["auto", "latency", "throughput"]
OnMiss = Literal["reject", "run"]
Precision = Literal["auto", "fp32", "fp16", "int8"]


class SlaParameters(TypedDict, total=False):
    """What every protocol takes in its query."""

    deadline_ms: Annotated[
        float,
        Meta(
            description="The time allowed from the first byte to the answer, or 0 for none. It "
            "decides the lane. The header X-Deadline-Ms sets it too. Without it, the "
            "config's applies."
        ),
    ]
    timeout: Annotated[
        float, Meta(description="The deadline in microseconds, as Triton's clients send it.")
    ]
    mode: Annotated[
        Mode, Meta(description="Pins a lane. `auto`, the default, lets the deadline decide.")
    ]
    on_miss: Annotated[
        OnMiss,
        Meta(
            description="`run` gives a late answer in place of 422, 429 or 504. The default is "
            "`reject`."
        ),
    ]
    priority: Annotated[
        int,
        Meta(
            description="Decides who is refused first. 1 is the most urgent, and 0 or none the "
            "least."
        ),
    ]
    precision: Annotated[
        Precision,
        Meta(
            description="`int8` or `fp16` runs a quantized variant, and `auto` does so only when "
            "deadlines need it. Without it, the uploaded model runs."
        ),
    ]


KEYS = tuple(SlaParameters.__annotations__)
MODES, ON_MISS, PRECISIONS = get_args(Mode), get_args(OnMiss), get_args(Precision)
LONGEST_DEADLINE_MS = 1e9


def sla_of(
    query: bytes, headers: Mapping[bytes, bytes], parameters: Mapping[str, Any] | None
) -> Sla:
    if parameters:
        return parse_sla(parse_query(query), headers, parameters)
    return _without_parameters(query, headers.get(b"x-deadline-ms"))


@lru_cache(maxsize=64)  # most callers send the same again and again
def _without_parameters(query: bytes, header: bytes | None) -> Sla:
    return parse_sla(parse_query(query), {} if header is None else {b"x-deadline-ms": header}, {})


def parse_sla(
    query: Mapping[str, str], headers: Mapping[bytes, bytes], parameters: Mapping[str, Any]
) -> Sla:
    header = headers.get(b"x-deadline-ms")
    deadlines_ms = [] if header is None else [_amount("X-Deadline-Ms", header.decode("latin-1"))]
    for source in (query, parameters):
        if "deadline_ms" in source:
            deadlines_ms.append(_amount("deadline_ms", source["deadline_ms"]))
        if "timeout" in source:
            deadlines_ms.append(_amount("timeout", source["timeout"]) / 1000)
    # The smallest wins, but 0 means none.
    deadline_ms = min(filter(None, deadlines_ms), default=0) if deadlines_ms else None
    given = {**query, **parameters}
    mode = _choice(given, "mode", MODES)
    return Sla(
        deadline_ms=deadline_ms and min(deadline_ms, LONGEST_DEADLINE_MS),
        mode=None if mode == "auto" else mode,
        run_late=_choice(given, "on_miss", ON_MISS) == "run",
        priority=min(whole_number("priority", given.get("priority", 0)), 1 << 32),
        precision=_choice(given, "precision", PRECISIONS) if "precision" in given else None,
    )


def pace_of(query: bytes, **fields: float | None) -> dict[str, float | None]:
    """A generation's promises, each from the body's field or else from the query."""
    given = parse_query(query) | {key: ms for key, ms in fields.items() if ms is not None}
    return {
        key: min(_amount(key, given[key]), LONGEST_DEADLINE_MS) if key in given else None
        for key in fields
    }


def _amount(name: str, value: Any) -> float:
    number = number_or_nan(value)
    if not 0 <= number < math.inf:
        unit = "microseconds" if name == "timeout" else "milliseconds"
        raise BadInput(f"{name} must be a number of {unit}, or 0 for none, not {value!r:.40}.")
    return number


def _choice(given: Mapping[str, Any], name: str, choices: Sequence[str]) -> Any:
    value = given.get(name, choices[0])
    if value not in choices:
        raise BadInput(f"{name} must be one of {', '.join(choices)}, not {value!r:.40}.")
    return value


def parse_query(text: bytes) -> dict[str, str]:
    pairs = parse_qsl(text.decode("latin-1"), keep_blank_values=True)
    query = dict(pairs)
    for key, value in pairs:
        if query[key] != value:
            raise BadInput(f"The parameter {key!r:.40} is given twice, with different values.")
    return query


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
