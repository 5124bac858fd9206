"""One WebSocket connection: limits on its client, and a shutdown that lets frames finish."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any, cast

from starlette.status import (
    WS_1006_ABNORMAL_CLOSURE,
    WS_1007_INVALID_FRAME_PAYLOAD_DATA,
    WS_1012_SERVICE_RESTART,
    WS_1013_TRY_AGAIN_LATER,
)
from starlette.websockets import WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State

from duolane.models.errors import DuolaneError, Overloaded
from duolane.server.protocols.dependencies import Context
from duolane.server.transport.budget import Budget, Hold
from duolane.server.transport.buffers import Collector, Piece, cut
from duolane.server.transport.fragments import Fragmenter
from duolane.server.transport.http import CONNECTION
from duolane.server.transport.pace import BUFFER_BYTES, Pace
from duolane.server.transport.slices import STEP_BYTES, in_slices
from duolane.server.transport.status import for_the_caller


class SocketConnection(WebSocketsSansIOProtocol):
    def __init__(self, context: Context, budget: Budget, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        settings = context.settings
        self._errors = context.metrics.api_errors
        self._pace = Pace(settings.client_timeout_s, settings.min_client_kib_s * 1024)
        self._most_bytes = settings.max_body_mib << 20
        self._fragmenter = Fragmenter(self._most_bytes)
        self._message: Collector | None = None  # one that has come in several frames so far
        self._partial = Hold(budget)  # a message that is still arriving
        self._is_behind = self._is_text = False
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def known_as(self, key_id: str) -> str:
        """Names the caller, by its key if it has one."""
        self._partial.release()
        self._partial.caller = key_id or (self.client[0] if self.client else "")
        return self._partial.caller

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            cast(Any, self.scope)[CONNECTION] = self

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            return super().data_received(data)
        if self.writable.is_set():  # sending does not make up for not reading
            self._pace.moved_bytes += len(data)
        self._fragmenter.feed(data)
        return None if self._is_behind else self._parse()

    def _parse(self) -> None:
        """One turn's worth of frames."""
        if self.transport.is_closing():
            return
        frames = self._fragmenter.take()
        super().data_received(frames)
        if self._message or self._fragmenter.waiting_bytes or self._partial.body_bytes:
            self._count_what_is_partial()
        was_behind, self._is_behind = self._is_behind, self._fragmenter.was_busy
        if self._is_behind:
            self.transport.pause_reading()
            self.loop.call_soon(self._parse)
        elif was_behind and not self.read_paused:
            self.transport.resume_reading()

    def _count_what_is_partial(self) -> None:
        size_bytes = self._fragmenter.waiting_bytes + (
            self._message.size_bytes if self._message else 0
        )
        if size_bytes < self._partial.body_bytes:
            self._partial.release()
        try:
            self._partial.add(size_bytes - self._partial.body_bytes)
        except Overloaded as error:
            self.refuse(error)

    def handle_bytes(self, event: Frame) -> None:
        """Text is passed on as bytes too, once it is checked."""
        if event.opcode is not Opcode.CONT:
            self._is_text = event.opcode is Opcode.TEXT
        try:
            if self._is_text:
                self._utf8.decode(event.data, event.fin)
        except UnicodeDecodeError:
            return self._fail(WS_1007_INVALID_FRAME_PAYLOAD_DATA, "The text is not UTF-8.")
        if event.fin and not self._message:
            self.frames = [bytes(event.data)]
        else:
            self._message = self._message or Collector(self._most_bytes)
            self._message.write(event.data)
            if not event.fin:
                return None
            self.frames, self._message = [self._message.take()], None
        return self.send_receive_event_to_app()

    handle_text = handle_cont = handle_bytes

    async def send_text(self, pieces: Sequence[Piece]) -> None:
        """One message. A large one goes in fragments, as fast as the client takes them."""
        left_bytes = sum(map(len, pieces))
        if left_bytes <= STEP_BYTES:
            return await self._send_frame(self.conn.send_text, b"".join(pieces), True)
        send = self.conn.send_text
        async for piece in in_slices(cut(pieces, STEP_BYTES)):
            left_bytes -= len(piece)
            await self._send_frame(send, piece, not left_bytes)
            send = self.conn.send_continuation  # type: ignore[assignment]
        return None

    async def _send_frame(
        self, send: Callable[[Piece, bool], None], data: Piece, is_last: bool
    ) -> None:
        await self.writable.wait()
        if self.disconnected or self.close_sent or self.conn.state is not State.OPEN:
            raise WebSocketDisconnect(WS_1006_ABNORMAL_CLOSURE)
        send(data, is_last)
        self.transport.write(b"".join(self.conn.data_to_send()))

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:  # pongs would pile up for a client that does not read
            self.conn.data_to_send()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._pace.moved_bytes += BUFFER_BYTES

    def check_pace(self) -> None:
        is_receiving = self._partial.body_bytes and not self.read_paused
        if not (is_receiving or self.transport.is_closing()) and self.writable.is_set():
            self._pace.restart()
        elif self._pace.is_too_slow(self.transport.get_write_buffer_size()):
            self.refuse(self._pace.refusal())
            self.transport.abort()

    def refuse(self, error: DuolaneError) -> None:
        self._fail(WS_1013_TRY_AGAIN_LATER, for_the_caller(error, self._errors).code)

    def _fail(self, code: int, reason: str) -> None:
        if self.handshake_complete and not (self.close_sent or self.transport.is_closing()):
            self.conn.fail(code, reason)
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.close_sent = True
        self.disconnected = True
        self.transport.close()

    def shutdown(self) -> None:
        """The route hears of it after the frames that have come, and closes when it is done."""
        if self.close_sent:
            super().shutdown()
        else:
            self.close_timeout = 1
            self.queue.put_nowait({"type": "websocket.disconnect", "code": WS_1012_SERVICE_RESTART})

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._partial.release()
        self._message = None
        self.conn.reader.discard()
