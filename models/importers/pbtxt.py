"""Protobuf's text format, read without a schema into what its JSON form would be."""

from collections.abc import Collection
from typing import Any

from google.protobuf import text_format

from duolane.models.errors import BadConfig
from duolane.models.json_text import decode_text

_CLOSING = {"{": "}", "<": ">"}


def parse_pbtxt(data: bytes, lists: Collection[str]) -> dict[str, Any]:
    """`lists` names the repeated fields, which look like any other when they are given once."""
    tokens = text_format.Tokenizer(decode_text(data, "config.pbtxt", BadConfig).split("\n"))
    try:
        return _message(tokens, "", lists)
    except (text_format.ParseError, RecursionError) as error:
        raise BadConfig(f"config.pbtxt cannot be read: {error}") from error


def _message(tokens: text_format.Tokenizer, end: str, lists: Collection[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
        name = tokens.ConsumeIdentifier()
        tokens.TryConsume(":")
        value = _value(tokens, lists)
        if name in lists:
            fields.setdefault(name, []).extend(value if isinstance(value, list) else [value])
        else:
            fields[name] = value
        _ = tokens.TryConsume(",") or tokens.TryConsume(";")
    return fields


def _value(tokens: text_format.Tokenizer, lists: Collection[str]) -> Any:
    if tokens.TryConsume("["):
        values = []
        while not tokens.TryConsume("]"):
            values.append(_value(tokens, lists))
            tokens.TryConsume(",")
        return values
    token = tokens.token
    if not token:
        raise text_format.ParseError("it ends too soon.")
    if token[0] in "'\"":
        return tokens.ConsumeString()
    tokens.NextToken()
    return _message(tokens, _CLOSING[token], lists) if token in _CLOSING else token
