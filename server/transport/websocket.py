"""One WebSocket connection, for a live stream: only its newest unread message is kept."""

import asyncio
import codecs
import logging
from collections.abc import Sequence
from time import monotonic_ns
from typing import cast

from msgspec import Struct
from websockets.datastructures import Headers
from websockets.frames import DATA_OPCODES, CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from duolane.models.errors import BadInput, DuolaneError, Overloaded
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.buffers import STEP_BYTES, Collector, Piece, cut, in_slices
from duolane.server.transport.fragments import Fragmenter
from duolane.server.transport.http import HttpRequest
from duolane.server.transport.port import BUFFER_BYTES, CHECK_EVERY_S, PortState
from duolane.server.transport.status import for_the_caller, stopping

SUBPROTOCOL = "duolane"  # a browser that offers its key as a subprotocol must be given another back
PING_S = 20  # a client that is silent this long is pinged, and after twice this it is dropped
CLOSE_S = 2  # for the client to answer our closing frame

# The library would log frames and headers, API keys among them.
_SILENT = logging.Logger("websockets", logging.CRITICAL + 1)


class Message(Struct, frozen=True):
    number: int
    body: bytes | None  # None if the memory budget had no room for it
    arrived_ns: int
    hold: Hold


def accept(request: HttpRequest, caller: str) -> "WebSocket":
    """Complete the handshake, or raise BadInput."""
    headers = Headers({k.decode(): v.decode("latin-1") for k, v in request.headers.items()})
    headers["upgrade"] = "websocket"
    handshake = ServerProtocol(
        select_subprotocol=lambda _, offered: next((p for p in offered if p == SUBPROTOCOL), None),
        logger=_SILENT,
    )
    response = handshake.accept(Request("/", headers))
    if handshake.handshake_exc:
        raise BadInput(f"The WebSocket handshake is not valid: {handshake.handshake_exc!s:.200}.")
    connection = request.connection
    connection.transport.write(response.serialize())
    connection.hand_over(socket := WebSocket(connection.port, caller))
    return socket


class WebSocket(asyncio.Protocol):
    def __init__(self, port: PortState, caller: str) -> None:
        self.port = port
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._most_bytes = port.settings.max_body_mib << 20
        self._protocol = Protocol(Side.SERVER, max_size=self._most_bytes, logger=_SILENT)
        self._fragmenter = Fragmenter(self._most_bytes)
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._pieces: Collector | None = None  # of a message that has come in several frames
        self._partial = Hold(port.budget, caller)  # for a message that is still arriving
        self._is_behind = self._is_text = self._is_stopping = False
        self._messages = 0
        self._newest: Message | None = None
        self._arrival, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._pace = port.new_pace()
        self._silent_s = 0.0
        self.lost = self._loop.create_future()

    async def receive(self) -> Message | None:
        """The newest message, or None once the server is stopping and none is left."""
        while not (self._newest or self._is_stopping):
            self._arrival.clear()
            await self._arrival.wait()
        message, self._newest = self._newest, None
        return message

    async def send_text(self, pieces: Sequence[Piece]) -> None:
        """One message. A large one goes in fragments, as fast as the client takes them."""
        left_bytes, send = sum(map(len, pieces)), self._protocol.send_text
        whole = [b"".join(pieces)] if left_bytes <= STEP_BYTES else pieces
        async for piece in in_slices(cut(whole, STEP_BYTES)):
            await self._writable.wait()
            if self._protocol.state is not State.OPEN:
                return
            left_bytes -= len(piece)
            send(piece, not left_bytes)
            self._flush()
            send = self._protocol.send_continuation  # type: ignore[assignment]

    def close(self, code: CloseCode, reason: str = "") -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code, reason)
            self._flush()
            self._loop.call_later(CLOSE_S, self._transport.close)

    # Transport callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.port.connections.add(self)
        self._is_stopping = self.port.readiness.is_closed

    def connection_lost(self, exc: Exception | None) -> None:
        self.port.connections.discard(self)
        self._protocol.receive_eof()
        self._partial.release()
        self._replace_newest(None)
        self._pieces, self._fragmenter = None, Fragmenter(0)
        self._writable.set()
        self.lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._silent_s = 0
        if self._writable.is_set():  # sending does not make up for not reading
            self._pace.moved_bytes += len(data)
        self._fragmenter.feed(data)
        if not self._is_behind:
            self._parse()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        self._pace.moved_bytes += BUFFER_BYTES

    # Called by the server

    def check_pace(self) -> None:
        if self._partial.body_bytes or self._transport.is_closing() or not self._writable.is_set():
            self._silent_s = 0
            if self._pace.is_too_slow(self._transport.get_write_buffer_size()):
                self._refuse(self._pace.refusal())
                self._transport.abort()
            return
        self._pace.restart()
        self._silent_s += CHECK_EVERY_S
        if self._silent_s > 2 * PING_S:
            self._fail(CloseCode.INTERNAL_ERROR, "keepalive ping timeout")
        elif self._silent_s == PING_S and self._protocol.state is State.OPEN:
            self._protocol.send_ping(b"")
            self._flush()

    def shutdown(self) -> None:
        self._is_stopping = True
        self._arrival.set()

    def abort(self) -> None:
        self._refuse(stopping())
        self._transport.abort()

    def _parse(self) -> None:
        """Parse as many frames as one turn of the event loop allows."""
        if self._transport.is_closing():
            return
        self._protocol.receive_data(self._fragmenter.take())
        self._flush(with_pongs=self._writable.is_set())  # or they would pile up, unread
        for frame in self._protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                self._on_data(frame)
        self._count_what_is_partial()
        was_behind, self._is_behind = self._is_behind, self._fragmenter.was_busy
        if self._transport.is_closing():
            return
        if self._is_behind:
            self._transport.pause_reading()
            self._loop.call_soon(self._parse)
        elif was_behind:
            self._transport.resume_reading()

    def _on_data(self, frame: Frame) -> None:
        """Text is passed on as bytes too, once it is checked."""
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        try:
            if self._is_text:
                self._utf8.decode(frame.data, frame.fin)
        except UnicodeDecodeError:
            self._fail(CloseCode.INVALID_DATA, "The text is not UTF-8.")
            return
        if frame.fin and not self._pieces:
            self._on_message(bytes(frame.data))
            return
        self._pieces = pieces = self._pieces or Collector(self._most_bytes)
        pieces.write(frame.data)
        if frame.fin:
            self._pieces = None
            self._on_message(pieces.take())

    def _on_message(self, body: bytes) -> None:
        if self._is_stopping or self._protocol.state is not State.OPEN:
            return
        self._partial.release()
        self._replace_newest(None)
        hold = Hold(self.port.budget, self._caller)
        try:
            hold.add(len(body) if len(body) > SMALL_BYTES else 0)
        except Overloaded:
            self._replace_newest(Message(self._messages, None, monotonic_ns(), hold))
        else:
            self._replace_newest(Message(self._messages, body, monotonic_ns(), hold))
        self._messages += 1
        self._arrival.set()

    def _replace_newest(self, message: Message | None) -> None:
        if self._newest:
            self._newest.hold.release()
        self._newest = message

    def _count_what_is_partial(self) -> None:
        size_bytes = self._fragmenter.waiting_bytes
        size_bytes += self._pieces.size_bytes if self._pieces else 0
        if size_bytes < self._partial.body_bytes:
            self._partial.release()
        try:
            self._partial.add(size_bytes - self._partial.body_bytes)
        except Overloaded as error:
            self._refuse(error)

    def _flush(self, with_pongs: bool = True) -> None:
        for data in self._protocol.data_to_send():
            if not data:  # the library's sign that the connection is over
                self._transport.close()
            elif not self._transport.is_closing() and (
                with_pongs or self._protocol.state is not State.OPEN
            ):
                self._transport.write(data)

    def _refuse(self, error: DuolaneError) -> None:
        self._fail(CloseCode.TRY_AGAIN_LATER, for_the_caller(error, self.port.errors).code)

    def _fail(self, code: CloseCode, reason: str) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.fail(code, reason)
            self._flush()
        self._transport.close()
