"""What ASGI does not offer cheaply: a request's first byte, a client leaving, a lean answer."""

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
    _answered_s = 0.0
    _idle_timer: asyncio.TimerHandle | None = None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        scope: Any = self.scope
        scope[ARRIVED_NS] = monotonic_ns()
        scope[CONNECTION] = self

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # a large body pauses it, and then a close goes unseen

    def whole_body(self, scope: Scope) -> bytes | None:
        """If all of it has come already, as a small one has."""
        cycle = self.cycle
        return bytes(cycle.body) if cycle.scope is scope and not cycle.more_body else None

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
        if self.pipeline or cycle.more_body:
            cycle.on_response()
            return
        # uvicorn would set a timer here and cancel it at the next request. One can serve them all.
        self._answered_s = self.loop.time()
        self._idle_timer = self._idle_timer or self._watch_idleness(self.timeout_keep_alive)

    def _watch_idleness(self, wait_s: float) -> asyncio.TimerHandle:
        return self.loop.call_later(wait_s, self._close_if_idle)

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        # Otherwise another request has begun, and its answer will set a timer.
        if self.cycle.response_complete and self.cycle.scope is self.scope:
            left_s = self._answered_s + self.timeout_keep_alive - self.loop.time()
            if left_s > 0:
                self._idle_timer = self._watch_idleness(left_s)
            elif self.timeout_keep_alive_task is None:  # else the last answer was uvicorn's
                self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.watcher:
            self.watcher.cancel()
