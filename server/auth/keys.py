"""The API keys in force, and which of them a request carries."""

import base64
import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from duolane.models.errors import SetupError, Unauthenticated
from duolane.models.json_text import decode_text
from duolane.server.auth.grant import Grant
from duolane.server.auth.key_file import parse_keys

SAFE_LENGTH = 16
BEARER_PROTOCOL = b"bearer."  # a page cannot give a WebSocket headers, only subprotocols

log = logging.getLogger(__name__)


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
        """Follow the file. While it is unreadable or wrong, the keys stay as they were."""
        try:
            if self._load():
                log.info("Read %d API keys from %s.", len(self._grants), self._path)
            self._complaint = ""
        except SetupError as error:
            if str(error) != self._complaint:
                log.error("%s The earlier keys stay in force.", error)
            self._complaint = str(error)

    def _load(self) -> bool:
        """Whether the file has changed."""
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
