"""What ASGI does not offer cheaply: a request's first byte, a client leaving, a single write."""

import asyncio
from time import monotonic_ns
from typing import Any

from starlette.types import Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from duolane.server.api.status import Reply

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

    async def answer(self, scope: Scope, reply: Reply, send: Send) -> None:
        """Header values must be known to be safe, since they are not checked here."""
        headers = [*reply.headers, (b"content-length", b"%d" % len(reply.body))]
        cycle = self.cycle
        is_plain = cycle.keep_alive and not (cycle.disconnected or self.flow.write_paused)
        if not (is_plain and cycle.scope is scope):
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            await send({"type": "http.response.body", "body": reply.body})
            return
        # ASGI would send the head and the body apart, and a packet costs more than a small model.
        head = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        self.transport.write(b"".join((STATUS_LINE[reply.status], head, b"\r\n\r\n", reply.body)))
        cycle.response_started = cycle.response_complete = True
        cycle.on_response()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        if self.watcher:
            self.watcher.cancel()
