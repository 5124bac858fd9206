"""Two things that ASGI does not offer cheaply: a request's first byte, and a client leaving."""

import asyncio
from time import monotonic_ns
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

ARRIVED_NS = "duolane.arrived_ns"
CONNECTION = "duolane.connection"


class Connection(HttpToolsProtocol):
    """Puts ARRIVED_NS and itself, as CONNECTION, in each request's scope."""

    # Cancelled if the client leaves. Waiting on `receive` would cost a second task per request.
    watcher: asyncio.Task[Any] | None = None
    is_lost = False

    def on_message_begin(self) -> None:
        super().on_message_begin()
        scope: Any = self.scope
        scope[ARRIVED_NS] = monotonic_ns()
        scope[CONNECTION] = self

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # a large body pauses it, and then a close goes unseen

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        if self.watcher:
            self.watcher.cancel()
