"""Validation of model names and aliases."""

import re

from duolane.models.errors import BadInput

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
RESERVED_NAME = "stats"  # /v2/models/stats is a route of the Open Inference Protocol


def check_name(name: str) -> None:
    _check_spelling(name, "model name")
    if name == RESERVED_NAME:
        raise BadInput(f"The model name {name!r} is reserved. Choose another.")


def check_alias(alias: str) -> None:
    _check_spelling(alias, "alias")
    if alias.isdecimal():
        raise BadInput(f"The alias {alias!r} would be taken for a version. Put a letter in it.")


def _check_spelling(text: str, what: str) -> None:
    if not re.fullmatch(NAME_PATTERN, text):
        raise BadInput(
            f"{text!r:.150} is not a valid {what}. Use up to 128 letters, digits, '.', '_' "
            "and '-', starting with a letter or a digit."
        )
