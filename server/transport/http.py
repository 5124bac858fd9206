"""One HTTP connection: limits on its client, and what ASGI does not offer cheaply.

That is a request's first byte, a client leaving, and a lean answer.
"""

import asyncio
from time import monotonic_ns
from typing import Any

from starlette.types import Scope, Send
from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from duolane.models.errors import BadInput, DuolaneError, TooLarge
from duolane.server.inference.body_reader import LARGE_BYTES
from duolane.server.protocols.common import no_lane_headers, request_id
from duolane.server.protocols.dependencies import Context
from duolane.server.transport.budget import SMALL_BYTES, overloaded
from duolane.server.transport.buffers import cut
from duolane.server.transport.pace import BUFFER_BYTES, CHECK_EVERY_S, Pace
from duolane.server.transport.slices import SLICE_NS, STEP_BYTES, in_slices
from duolane.server.transport.status import Reply, error_reply, for_the_caller

ARRIVED_NS = "duolane.arrived_ns"
CONNECTION = "duolane.connection"

MOST_PIPELINED = 128
PORTION_BYTES = 8 << 10  # parsed in one step, unless the body's length is declared
LAST_CALL_S = 1  # at shutdown, for a client that has connected and not yet sent its headers


class Connection(HttpToolsProtocol):
    """Puts ARRIVED_NS and itself, as CONNECTION, in each request's scope.

    uvicorn's `scope` is the newest request's from its first byte, and its `cycle` from the end of
    its headers. So while they disagree, headers are arriving, and `cycle` is the request before.
    """

    # Cancelled if the client leaves. Waiting on `receive` would cost a second task per request.
    watcher: asyncio.Task[Any] | None = None
    is_lost = False
    _is_last = False  # the newest request ends the connection, once it is both read and answered
    _running: RequestResponseCycle | None = None  # older than `cycle`, if requests are pipelined

    def __init__(self, context: Context, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._settings = settings = context.settings
        self._errors = context.metrics.api_errors
        self._pace = Pace(settings.client_timeout_s, settings.min_client_kib_s * 1024)
        self._most_loose_bytes = settings.max_header_kib << 10
        self._loose_bytes = 0  # since the last that were body: the parser keeps them all
        self._is_receiving = True  # a request has begun and not ended, or none has come yet
        self._checked_scope = self.scope
        self._idle_s = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.address = self.client[0] if self.client else ""
        if len(self.connections) > (most := self._settings.max_connections):
            self.refuse(overloaded(f"There are {most} connections already (--max-connections)."))

    def data_received(self, data: bytes, is_portion: bool = False) -> None:
        if len(data) > PORTION_BYTES and not is_portion:
            self._parse_in_slices(data)
            return
        self._loose_bytes += len(data)
        super().data_received(data)
        if self._loose_bytes > self._most_loose_bytes:
            self.refuse(self._head_too_large())
        elif self.pipeline and len(self.pipeline) > MOST_PIPELINED:
            self.transport.abort()

    def _parse_in_slices(self, data: bytes) -> None:
        """Tiny chunks of a body, or pipelined requests, may be tens of thousands in one read."""
        ends_ns = monotonic_ns() + SLICE_NS
        while data and monotonic_ns() < ends_ns and self._is_listening():
            is_sized = self._is_receiving and b"content-length" in dict(self.headers or ())
            size_bytes = len(data) if is_sized else PORTION_BYTES
            self.data_received(data[:size_bytes], is_portion=True)
            data = data[size_bytes:]
        if data and self._is_listening():
            self.transport.pause_reading()
            self.flow.read_paused = False  # or uvicorn would resume, and more would pile up
            self.loop.call_soon(self._parse_on, data)

    def _parse_on(self, data: bytes) -> None:
        if not self._is_listening():
            return
        self.transport.resume_reading()
        if self.pipeline:
            self.flow.pause_reading()
        self._parse_in_slices(data)

    def _is_listening(self) -> bool:
        return not self.transport.is_closing() and self.transport.get_protocol() is self

    def on_message_begin(self) -> None:
        super().on_message_begin()
        scope: Any = self.scope
        scope[ARRIVED_NS] = monotonic_ns()
        scope[CONNECTION] = self
        self._is_receiving = True

    def on_headers_complete(self) -> None:
        if self._loose_bytes > self._most_loose_bytes:  # some of which may be body
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > self._most_loose_bytes:
                self.refuse(error := self._head_too_large())
                raise error  # stops the parser
        self._loose_bytes = 0
        super().on_headers_complete()
        # Closing on a client that is still sending would lose it an early refusal. So uvicorn
        # is told to keep the connection until the body has ended.
        if self.cycle and not self.cycle.keep_alive:
            self.cycle.keep_alive = self._is_last = True

    def on_body(self, body: bytes) -> None:
        self._loose_bytes = 0
        if self.cycle and not self.cycle.response_complete:  # a refused one earns no more time
            self._pace.moved_bytes += len(body)
            super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving = False
        if self._is_last:
            super().shutdown()
        if not self.pipeline:
            self.flow.resume_reading()  # a large body pauses it, and then a close goes unseen

    def on_response_complete(self) -> None:
        super().on_response_complete()
        transport, is_early = self.transport, self._is_last and self.cycle.response_complete
        if is_early and not transport.is_closing() and transport.can_write_eof():
            transport.write_eof()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._pace.moved_bytes += BUFFER_BYTES

    def send_400_response(self, msg: str) -> None:
        self.refuse(BadInput("The request is not valid HTTP/1.1."))

    def small_body(self, scope: Scope) -> bytes | None:
        """If all of it has come already."""
        cycle = self.cycle
        is_whole = cycle.scope is scope and not cycle.more_body
        return bytes(cycle.body) if is_whole and len(cycle.body) <= SMALL_BYTES else None

    async def answer(self, scope: Scope, reply: Reply, send: Send) -> None:
        """Header values must be known to be safe, since they are not checked here."""
        cycle, body = self.cycle, reply.body
        size_bytes = len(body)
        if reply.more:
            size_bytes += sum(map(len, reply.more))
            if size_bytes <= LARGE_BYTES:
                body = b"".join((body, *reply.more))
        headers = [*reply.headers, (b"content-length", b"%d" % size_bytes)]
        is_plain = cycle.keep_alive and not (cycle.disconnected or self.flow.write_paused)
        if is_plain and cycle.scope is scope and size_bytes <= LARGE_BYTES:
            # ASGI would send head and body apart, and a packet costs more than a small model.
            self._write(reply.status, cycle.default_headers + headers, body)
            cycle.response_started = cycle.response_complete = True
            if self.pipeline or cycle.more_body:  # otherwise, all that it does is set a timer
                cycle.on_response()
            return
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        # In pieces, so that this lasts until the client has taken nearly all of it.
        async for piece in in_slices(cut((reply.body, *reply.more), STEP_BYTES)):
            if self.is_lost:
                return
            # A copy, or what the transport has yet to send would keep the whole answer.
            await send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
        await send({"type": "http.response.body"})

    def check_pace(self) -> None:
        """Called every CHECK_EVERY_S, which spares each request a timer."""
        if self.scope is not self._checked_scope:
            self._checked_scope, self._idle_s = self.scope, 0
            self._pace.restart()
        if not self._waits_for_the_client():
            self._pace.restart()
            if self.cycle.response_complete:
                self._idle_s += CHECK_EVERY_S
                if self._idle_s > self.timeout_keep_alive:
                    self.transport.close()
        elif self._pace.is_too_slow(self.transport.get_write_buffer_size()):
            if self.scope and self._is_receiving:
                self.refuse(self._pace.refusal())
            self.transport.abort()

    def refuse(self, error: DuolaneError) -> None:
        """End the connection, saying why unless that would be taken for part of another answer."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        is_newest = cycle and cycle.scope is self.scope and not self.pipeline
        is_due = not cycle or (not cycle.response_started if is_newest else cycle.response_complete)
        if is_due:  # the next answer is this request's, and none of it is written
            reply = error_reply(for_the_caller(error, self._errors))
            scope: Any = self.scope or {"headers": [], ARRIVED_NS: monotonic_ns()}
            headers = [
                *reply.headers,
                *no_lane_headers(scope[ARRIVED_NS]),
                (b"x-request-id", request_id(dict(scope["headers"]))),
                (b"content-length", b"%d" % len(reply.body)),
                (b"connection", b"close"),
            ]
            self._write(reply.status, headers, reply.body)
        if cycle:
            cycle.disconnected = True
        self.transport.close()

    def shutdown(self) -> None:
        if self._is_receiving and not (self.cycle and self.cycle.scope is self.scope):
            self._pace.timeout_s = min(self._pace.timeout_s, LAST_CALL_S)
        else:
            super().shutdown()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._running:  # uvicorn tells only the newest of pipelined requests
            self._running.disconnected = True
        self.is_lost = True
        if self.watcher:
            self.watcher.cancel()

    def _waits_for_the_client(self) -> bool:
        if self.flow.write_paused or self.transport.is_closing():
            return True
        cycle = self.cycle
        waits_for_us = cycle and cycle.waiting_for_100_continue and not cycle.response_complete
        return self._is_receiving and not (self.flow.read_paused or waits_for_us)

    def _write(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        head = b"\r\n".join(map(b": ".join, headers))
        self.transport.write(b"".join((STATUS_LINE[status], head, b"\r\n\r\n", body)))

    def _head_too_large(self) -> TooLarge:
        most_kib = self._settings.max_header_kib
        return TooLarge(f"The URL and headers are over {most_kib} KiB (--max-header-kib).")
