"""What the connections of one port share, and the limits on a slow client."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from duolane.server.background import Background
from duolane.server.config import Settings
from duolane.server.telemetry.readiness import Readiness
from duolane.server.transport.budget import Budget
from duolane.server.transport.status import TooSlow

CHECK_EVERY_S = 0.5
# A client that lets a full write buffer empty has taken at least this much.
BUFFER_BYTES = 48 << 10
LAST_CALL_S = 1  # at shutdown, for requests that are on their way

_REQUEST_ID = re.compile(rb"[ -~]{1,200}")
_ID_PREFIX = os.urandom(6).hex()
_ids = itertools.count(1)


class Connection(Protocol):
    """An HTTP/1.1, HTTP/2 or WebSocket connection, as its server sees it."""

    def check_pace(self) -> None:
        """Drop a client that is too slow. Called every CHECK_EVERY_S, in place of timers."""

    def shutdown(self) -> None:
        """Finish what has begun, and then close."""

    def abort(self) -> None:
        """Tell the client that the server is stopping, and close now."""


@dataclass(frozen=True, slots=True)
class PortState:
    settings: Settings
    budget: Budget
    errors: Counter[str]  # sent to callers, by code
    readiness: Readiness
    connections: set[Connection] = field(default_factory=set)
    tasks: Background = field(default_factory=Background)  # which a shutdown waits for

    def new_pace(self) -> "Pace":
        return Pace(self.settings.client_timeout_s, self.settings.min_client_kib_s * 1024)


@dataclass(slots=True)
class Pace:
    """Tells a stalled client from a distant one.

    Waiting for the client uses its time up, and each byte that it moves earns some back.
    """

    timeout_s: float
    least_bytes_per_s: float
    moved_bytes: int = 0
    _owed_s: float = 0
    _unsent_bytes: int = 0

    def restart(self) -> None:
        self._owed_s, self.moved_bytes = 0, 0

    def is_too_slow(self, unsent_bytes: int) -> bool:
        """Asked every CHECK_EVERY_S for as long as the server is waiting for the client."""
        moved_bytes = self.moved_bytes + max(0, self._unsent_bytes - unsent_bytes)
        self.moved_bytes, self._unsent_bytes = 0, unsent_bytes
        self._owed_s = max(0, self._owed_s + CHECK_EVERY_S - moved_bytes / self.least_bytes_per_s)
        return self._owed_s > self.timeout_s

    def refusal(self) -> TooSlow:
        return TooSlow(
            f"The client stalled for {self.timeout_s:g} s (--client-timeout-s), or kept under "
            f"{self.least_bytes_per_s / 1024:g} KiB/s (--min-client-kib-s)."
        )


def request_id(headers: Mapping[bytes, bytes]) -> str:
    """The caller's X-Request-Id if it is safe in a header and a log, or else a new id."""
    id = headers.get(b"x-request-id")
    return id.decode() if id and _REQUEST_ID.fullmatch(id) else f"{_ID_PREFIX}-{next(_ids)}"
