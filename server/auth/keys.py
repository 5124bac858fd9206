"""API keys: their file, and which of them a request carries.

No error quotes the file, since any word in the wrong place may be a key.
"""

import base64
import hashlib
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from duolane.models.errors import SetupError, Unauthenticated
from duolane.models.json_text import decode_text
from duolane.server.auth.grant import SCOPES, Grant, Rate

SAFE_LENGTH = 16
BEARER_PROTOCOL = b"bearer."  # a page cannot give a WebSocket headers, only subprotocols

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"(?:^|\s)#.*")
_KEY = re.compile(r"[!-~]{1,512}")
_QUOTED = re.compile(r"([\"']).*\1|<.*>")
_MODEL = re.compile(r"[A-Za-z0-9._*-]{1,128}")
_WHOLE = re.compile(r"[0-9]{1,9}")
_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,6})?")


class Keys:
    def __init__(self, path: Path) -> None:
        self._path = path.expanduser()
        self._secret = os.urandom(32)
        self._grants: dict[bytes, Grant] = {}
        self._seen: bytes | None = None
        self._complaint = ""
        self._load()
        if not self._grants:
            raise SetupError(f"--api-keys {path} has no keys. Add a line such as `admin KEY`.")

    def identify(self, headers: Mapping[bytes, bytes]) -> Grant:
        key = presented_key(headers)
        if grant := self._grants.get(self._digest(key)):
            return grant
        raise Unauthenticated(
            "The API key is not valid."
            if key
            else "This server needs an API key. Send it as `Authorization: Bearer KEY`."
        )

    def refresh(self) -> None:
        """Reload the key file. If it is unreadable or invalid, keep the old keys."""
        try:
            if self._load():
                log.info("Read %d API keys from %s.", len(self._grants), self._path)
            self._complaint = ""
        except SetupError as error:
            if str(error) != self._complaint:
                log.error("%s The earlier keys stay in force.", error)
            self._complaint = str(error)

    def _load(self) -> bool:
        """Read the key file, and return whether it had changed."""
        try:
            data = self._path.read_bytes()
            if (seen := self._digest(data)) == self._seen:
                return False
            # A file is empty for a moment while it is saved. A comment alone revokes every key.
            if not decode_text(data, "It", SetupError).strip(" \t\r\n\0"):
                raise SetupError("It is empty. Add a line such as `admin KEY`.")
            grants = parse_keys(data)
        except OSError as error:
            # Not named: the value may be a key, given in place of a file of keys.
            raise SetupError(f"The --api-keys file cannot be read: {error.strerror}.") from None
        except SetupError as error:
            raise SetupError(f"--api-keys {self._path}: {error}") from None
        if any(len(key) < SAFE_LENGTH for key in grants):
            log.warning("An API key is under %d characters, so it may be guessed.", SAFE_LENGTH)
        new = {
            self._digest(key): replace(grant, key_id=f"key-{self._digest(key)[:8].hex()}")
            for key, grant in grants.items()
        }
        # A grant that is the same keeps what it has spent of its rate.
        self._grants = new | {d: old for d, old in self._grants.items() if new.get(d) == old}
        self._seen = seen
        return True

    def _digest(self, key: bytes) -> bytes:
        # Only digests under a secret are compared, so the time taken says nothing of how near a
        # guess is. Unlike `compare_digest` on each key, it also does not grow with their number.
        return hashlib.blake2s(key, key=self._secret).digest()


def presented_key(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return key.strip()
    for protocol in map(bytes.strip, headers.get(b"sec-websocket-protocol", b"").split(b",")):
        if protocol.startswith(BEARER_PROTOCOL):
            try:
                return base64.urlsafe_b64decode(protocol.removeprefix(BEARER_PROTOCOL) + b"==")
            except ValueError:
                raise Unauthenticated("The key after `bearer.` must be in base64url.") from None
    return b""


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
