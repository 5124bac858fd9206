"""Parses the API key file. No error quotes the file, since any misplaced word may be a key."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from duolane.models.errors import SetupError
from duolane.models.json_text import decode_text
from duolane.server.auth.grant import SCOPES, Grant, Rate

_COMMENT = re.compile(r"(?:^|\s)#.*")
_KEY = re.compile(r"[!-~]{1,512}")
_QUOTED = re.compile(r"([\"']).*\1|<.*>")
_MODEL = re.compile(r"[A-Za-z0-9._*-]{1,128}")
_WHOLE = re.compile(r"[0-9]{1,9}")
_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,6})?")


def parse_keys(data: bytes) -> dict[bytes, Grant]:
    grants: dict[bytes, Grant] = {}
    for number, line in enumerate(re.split(r"\r*\n|\r", decode_text(data, "It", SetupError)), 1):
        # Files that were joined have a byte order mark in the middle.
        if words := _COMMENT.sub("", line.lstrip("\ufeff")).split():
            try:
                key, grant = _parse_line(words)
                if grants.setdefault(key, grant) is not grant:
                    raise SetupError("its key is on an earlier line too.")
            except SetupError as error:
                raise SetupError(f"Line {number}: {error}") from None
    return grants


def _parse_line(words: list[str]) -> tuple[bytes, Grant]:
    scope = next((scope for scope in SCOPES if scope == words[0].lower()), None)
    if scope is None or len(words) < 2 or words[1].startswith(tuple(f"{o}=" for o in _OPTIONS)):
        raise SetupError(f"expected `SCOPE KEY`, where SCOPE is one of {', '.join(SCOPES)}.")
    if not _KEY.fullmatch(words[1]) or _QUOTED.fullmatch(words[1]):
        raise SetupError("a key is up to 512 visible ASCII characters, with no quotes around it.")
    options = _parse_options(" ".join(words[2:]))
    if "burst" in options and "rate" not in options:
        raise SetupError("burst= needs rate=.")
    if "models" in options and scope == "metrics":
        raise SetupError("the metrics are those of all models, so leave models= out.")
    per_s = options.get("rate")
    rate = Rate(per_s, options.get("burst", math.ceil(per_s))) if per_s else None
    return words[1].encode(), Grant(scope, options.get("models"), rate, options.get("priority", 1))


def _parse_options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in re.sub(r" ?([,=]) ?", r"\1", text).split():
        name, _, value = word.partition("=")
        if name not in _OPTIONS or name in options:
            raise SetupError(f"after the key, expected each of {'=, '.join(_OPTIONS)}= only once.")
        read, expected = _OPTIONS[name]
        options[name] = read(value)
        if options[name] is None:
            raise SetupError(f"{name}= must be {expected}.")
    return options


def _models(text: str) -> tuple[str, ...] | None:
    names = tuple(text.split(","))
    return names if all(map(_MODEL.fullmatch, names)) else None


def _whole(text: str) -> int | None:
    return int(text) if _WHOLE.fullmatch(text) else None


def _above_zero(text: str) -> float | None:
    return float(text) or None if _DECIMAL.fullmatch(text) else None


# Each option's parser, which gives None for a bad value, and what it expects.
_OPTIONS: Mapping[str, tuple[Callable[[str], Any], str]] = {
    "models": (_models, "names separated by commas, as in resnet18,team-*"),
    "rate": (_above_zero, "a number of requests per second, above 0"),
    "burst": (lambda text: _whole(text) or None, "a whole number, 1 or more"),
    "priority": (_whole, "a whole number, 0 or more"),
}
