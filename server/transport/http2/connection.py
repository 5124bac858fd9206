"""One HTTP/2 connection: frames from its client, sorted into calls, and limits on that client."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from duolane.server.transport.http2 import frames
from duolane.server.transport.http2.frames import (
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEAD,
    HEAD_BYTES,
    LARGEST,
    Code,
    Violation,
)
from duolane.server.transport.http2.metadata import HeaderReader, refusal
from duolane.server.transport.http2.rpc import Rpc
from duolane.server.transport.http2.sender import WINDOW_BYTES, Sender
from duolane.server.transport.port import CHECK_EVERY_S, LAST_CALL_S, PortState
from duolane.server.transport.status import stopping

MOST_CALLS = 4096  # on one connection; its client holds the others back
TURN_FRAMES = 64  # read in one turn of the event loop
TURN_BYTES = 128 << 10
QUICK_BLOCK_BYTES = 1 << 10  # of headers, decoded in one turn; a larger block goes to a thread
MOST_UNSENT_BYTES = 1 << 20  # past this, a client that does not read is not listened to either
LEAVING_CHECK_S = 0.02

_ALIVE, _LEAVING = b"alive?\0\0", b"leaving\0"


@dataclass(slots=True)
class _Block:
    """Headers that are still arriving, or being decoded."""

    stream: int
    ends_stream: bool
    data: bytearray
    waited_s: float = 0


class Http2Connection(asyncio.Protocol):
    def __init__(
        self,
        port: PortState,
        serve: Callable[[Rpc], Coroutine[Any, Any, None]],
    ) -> None:
        self._port = port
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._header_bytes = port.settings.max_header_kib << 10
        # With some to spare: a call a little over the limit is refused, and not its connection.
        self._headers = HeaderReader(2 * self._header_bytes + FRAME_BYTES)
        self._unread = b""
        self._block: _Block | None = None
        self._is_greeted = self._is_settled = False  # by the client's preface, and its settings
        self._is_behind = False  # frames wait for a later turn
        self._newest = 0  # the number of the client's newest stream
        self._last = LARGEST  # and of the last that will be served
        self._first_window_bytes = frames.FIRST_WINDOW_BYTES
        self._received_bytes = 0  # since the client's window was last topped up
        self._silent_s = self._leaving_s = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        port = self._port
        self._transport = cast(asyncio.Transport, transport)
        self._sender = Sender(self._transport, port)
        self._calls: dict[int, Rpc] = self._sender.calls
        self._port.connections.add(self)
        ours = {
            frames.MAX_CONCURRENT_STREAMS: MOST_CALLS,
            frames.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            frames.MAX_HEADER_LIST_SIZE: min(self._header_bytes, LARGEST),
        }
        opened = frames.window_update(0, LARGEST - frames.FIRST_WINDOW_BYTES)
        self._sender.write(frames.settings(ours) + opened)
        if len(self._port.connections) > (most := port.settings.max_connections):
            problem = f"There are {most} connections already (--max-connections)."
            self._end(Violation(problem, Code.ENHANCE_YOUR_CALM))
        elif port.readiness.is_closed:
            self.shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.connections.discard(self)
        for rpc in list(self._calls.values()):
            rpc.cancel()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._is_settled:
            self._silent_s = 0
        if not self._is_behind:
            self._read_frames()

    def pause_writing(self) -> None:
        self._sender.is_full = True

    def resume_writing(self) -> None:
        self._sender.emptied()
        if not self._is_behind:
            self._transport.resume_reading()

    def check_pace(self) -> None:
        timeout_s = self._port.settings.client_timeout_s
        for rpc in list(self._calls.values()):
            rpc.check_pace()
        was_s, self._silent_s = self._silent_s, self._silent_s + CHECK_EVERY_S
        if self._block:
            self._block.waited_s += CHECK_EVERY_S
        # A client that is reading a long answer may be far from a ping's place in it.
        if self._sender.is_full:
            self._silent_s = 0
        if (
            self._sender.is_stuck()
            or self._silent_s > timeout_s * (2 if self._is_settled else 1) + CHECK_EVERY_S
            or (self._block and self._block.waited_s > timeout_s)
        ):
            self._transport.abort()
        elif self._is_settled and was_s <= timeout_s < self._silent_s:
            self._sender.write(frames.frame(frames.PING, 0, 0, _ALIVE))

    def shutdown(self) -> None:
        """Begin a graceful close. Calls sent before the client acks our ping are served."""
        self._sender.write(frames.goaway(LARGEST) + frames.frame(frames.PING, 0, 0, _LEAVING))
        for rpc in self._calls.values():
            rpc.wake()

        self._check_leaving()

    def _check_leaving(self) -> None:
        """Calls on their way get LAST_CALL_S to come, and then the client as long to leave."""
        if self._transport.is_closing():
            return
        self._loop.call_later(LEAVING_CHECK_S, self._check_leaving)
        if self._calls and self._last < LARGEST:
            self._leaving_s = 0
            return
        self._leaving_s += LEAVING_CHECK_S
        if self._leaving_s > LAST_CALL_S:
            if self._last == LARGEST:
                self._take_no_more()
            else:
                self._transport.close()

    def abort(self) -> None:
        for rpc in list(self._calls.values()):
            rpc.cancel(refusal(stopping()))
        self._transport.abort()

    def _take_no_more(self) -> None:
        if self._last == LARGEST:
            self._last, self._leaving_s = self._newest, 0
            self._sender.write(frames.goaway(self._last))

    def _end(self, violation: Violation) -> None:
        self._sender.write(
            frames.goaway(min(self._newest, self._last), violation.code, str(violation))
        )
        self._transport.close()
        for rpc in list(self._calls.values()):
            rpc.cancel()

    def _read_frames(self) -> None:
        """Read as many frames as one turn of the event loop allows."""
        if self._transport.is_closing():
            return
        try:
            if not (self._is_greeted or self._read_preface()):
                return
            data, at, left = memoryview(self._unread), 0, TURN_FRAMES
            while (start := at + HEAD_BYTES) <= len(data) and not self._is_behind:
                word, flags, stream = HEAD.unpack_from(data, at)
                if (size_bytes := word >> 8) > FRAME_BYTES:
                    raise Violation("A frame is over 16 KiB.", Code.FRAME_SIZE_ERROR)
                if start + size_bytes > len(data):
                    break
                at, left = start + size_bytes, left - 1
                self._on_frame(word & 0xFF, flags, stream & LARGEST, data[start:at])
                if not (left or self._is_behind):
                    self._catch_up_later()
            self._unread = self._unread[at:]
            if at >= TURN_BYTES and not self._is_behind:
                self._catch_up_later()
        except Violation as violation:
            self._end(violation)
        if self._sender.is_full and self._transport.get_write_buffer_size() > MOST_UNSENT_BYTES:
            self._transport.pause_reading()

    def _catch_up_later(self) -> None:
        self._is_behind = True
        self._transport.pause_reading()
        self._loop.call_soon(self._catch_up)

    def _catch_up(self) -> None:
        self._is_behind = False
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._read_frames()

    def _read_preface(self) -> bool:
        if not frames.PREFACE.startswith(self._unread[: len(frames.PREFACE)]):
            raise Violation("This port speaks gRPC. HTTP is on the other (--port).")
        self._is_greeted = len(self._unread) >= len(frames.PREFACE)
        self._unread = self._unread.removeprefix(frames.PREFACE)
        return self._is_greeted

    def _on_frame(self, kind: int, flags: int, stream: int, payload: memoryview) -> None:
        if self._block or kind == frames.CONTINUATION:
            if not self._block or kind != frames.CONTINUATION or stream != self._block.stream:
                raise Violation("A block of headers is out of order.")
            self._on_block(self._block, flags, payload)
        elif not (self._is_settled or kind == frames.SETTINGS):
            raise Violation("The first frame must be SETTINGS.")
        elif kind == frames.HEADERS:
            self._on_headers(flags, stream, payload)
        elif kind in (frames.SETTINGS, frames.PING, frames.GOAWAY):
            if stream:
                raise Violation("A frame for the whole connection names a stream.")
            if kind == frames.SETTINGS:
                self._on_settings(flags, payload)
            elif kind == frames.PING:
                self._on_ping(flags, frames.sized(payload, 8))
        elif kind == frames.DATA:
            self._on_data(flags, stream, payload)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream, int.from_bytes(frames.sized(payload, 4)) & LARGEST)
        elif kind == frames.RST_STREAM:
            frames.sized(payload, 4)
            if rpc := self._call(stream):
                rpc.cancel()
        elif kind == frames.PUSH_PROMISE:
            raise Violation("A client cannot push.")

    def _call(self, stream: int) -> Rpc | None:
        """The stream's call, or None if it has ended, which the client may not know yet."""
        if stream > self._newest or not stream & 1:
            raise Violation("A frame names a stream that was never opened.")
        return self._calls.get(stream)

    def _on_headers(self, flags: int, stream: int, payload: memoryview) -> None:
        if not stream & 1:
            raise Violation("A client's streams have odd numbers.")
        if flags & (frames.PADDED | frames.HAS_PRIORITY):
            payload = frames.unpadded(flags, payload)[5 if flags & frames.HAS_PRIORITY else 0 :]
        ends_stream = bool(flags & END_STREAM)
        if flags & END_HEADERS and len(payload) <= QUICK_BLOCK_BYTES:
            self._open(stream, ends_stream, *self._headers.read(bytes(payload)))
        else:
            self._block = _Block(stream, ends_stream, bytearray())
            self._on_block(self._block, flags, payload)

    def _on_block(self, block: _Block, flags: int, payload: memoryview) -> None:
        block.data += payload
        if len(block.data) > self._headers.most_bytes:
            raise self._headers.too_large()
        if flags & END_HEADERS:
            self._is_behind = True
            self._transport.pause_reading()
            decoding = self._loop.run_in_executor(None, self._headers.read, bytes(block.data))
            decoding.add_done_callback(partial(self._on_decoded, block))

    def _on_decoded(
        self, block: _Block, decoding: asyncio.Future[tuple[Mapping[bytes, bytes], int]]
    ) -> None:
        self._block = None
        try:
            headers, size_bytes = decoding.result()
            if not self._transport.is_closing():
                self._open(block.stream, block.ends_stream, headers, size_bytes)
        except Violation as violation:
            self._end(violation)
        self._catch_up()

    def _open(
        self, stream: int, ends_stream: bool, headers: Mapping[bytes, bytes], size_bytes: int
    ) -> None:
        if stream <= self._newest:  # trailers, which mean nothing to gRPC but the end
            if rpc := self._calls.get(stream):
                rpc.receive(b"", 0, True)
            return
        self._newest = stream
        if stream > self._last or len(self._calls) >= MOST_CALLS:
            self._sender.write(frames.reset(stream, Code.REFUSED_STREAM))
            return
        rpc = Rpc(self._sender, stream, headers, size_bytes, self._first_window_bytes, ends_stream)
        self._calls[stream] = rpc
        rpc.task = self._loop.create_task(self._serve(rpc))

    def _on_data(self, flags: int, stream: int, payload: memoryview) -> None:
        # Only each call's own window holds a client back, so one that is stuck stops no other.
        self._received_bytes += (size_bytes := len(payload))
        if self._received_bytes > WINDOW_BYTES:
            self._sender.write(frames.window_update(0, self._received_bytes))
            self._received_bytes = 0
        if rpc := self._call(stream):
            rpc.receive(frames.unpadded(flags, payload), size_bytes, bool(flags & END_STREAM))

    def _on_window_update(self, stream: int, more_bytes: int) -> None:
        if not more_bytes:
            raise Violation("A window cannot grow by 0.")
        if not stream:
            self._sender.widen(more_bytes)
        elif rpc := self._call(stream):
            rpc.widen(more_bytes)

    def _on_ping(self, flags: int, payload: memoryview) -> None:
        if not flags & frames.ACK:  # however often: clients ping to keep idle streams open
            self._sender.write(frames.frame(frames.PING, frames.ACK, 0, payload))
        elif payload == _LEAVING and self._port.readiness.is_closed:
            self._take_no_more()

    def _on_settings(self, flags: int, payload: memoryview) -> None:
        if flags & frames.ACK:
            frames.sized(payload, 0)
            return
        frames.sized(payload, len(payload) - len(payload) % frames.SETTING.size)
        theirs = dict(frames.SETTING.iter_unpack(payload))
        window_bytes = theirs.get(frames.INITIAL_WINDOW_SIZE, self._first_window_bytes)
        if window_bytes > LARGEST:
            raise Violation("A window is over 2 GiB.", Code.FLOW_CONTROL_ERROR)
        self._is_settled = True
        self._sender.write(frames.frame(frames.SETTINGS, frames.ACK, 0))
        if more_bytes := window_bytes - self._first_window_bytes:
            self._first_window_bytes = window_bytes
            for rpc in self._calls.values():
                rpc.widen(more_bytes)
            self._catch_up_later()  # that may have been a turn's work
