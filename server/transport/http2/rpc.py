"""One gRPC call on its HTTP/2 stream: messages in and out, within the limits on its client."""

import asyncio
import struct
from collections.abc import Mapping, Sequence
from time import monotonic_ns

from duolane.models.errors import BadInput, DuolaneError, Overloaded, TooLarge
from duolane.server.auth.grant import Grant
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.buffers import STEP_BYTES, Collector, Piece, cut, in_slices, next_turn
from duolane.server.transport.compression import expand
from duolane.server.transport.http2 import frames, metadata
from duolane.server.transport.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEADERS,
    Code,
    Violation,
    frame,
)
from duolane.server.transport.http2.sender import WINDOW_BYTES, Sender, widened
from duolane.server.transport.port import Pace
from duolane.server.transport.status import GrpcStatus, for_the_caller, stopping

PREFIX = struct.Struct("!?I")  # before each message: whether it is compressed, and its length
PREFIX_BYTES = PREFIX.size
FEW_CALLS = 16  # on one connection. With more, even small messages wait for room in the budget
WRITE_BYTES = 64 << 10

_TOO_LATE = metadata.failure(GrpcStatus.DEADLINE_EXCEEDED, "The call's deadline has passed.")


class Rpc:
    """One call. Its task is cancelled if the client leaves or the deadline passes."""

    task: asyncio.Task[None] | None = None
    id = ""
    message_ns = 0  # when its newest message began
    _caller = ""  # once it is admitted
    deadline_ns: int | None = None
    _is_served = False  # its handler has begun, and would have read what it wants
    _is_answering = False  # its headers are sent
    _is_reading = False
    _is_inside = False  # mid-message, so even a stream may not idle
    _is_writing = False
    _refusal: DuolaneError | None = None  # for whoever next waits for the client
    _arrival: asyncio.Future[None] | None = None
    _widening: asyncio.Future[None] | None = None
    _backlog: Hold | None = None  # what has come while its handler was not reading
    _read_pace: Pace | None = None
    _write_pace: Pace | None = None
    _to_skip_bytes = 0  # of a message that was refused
    _allowed_bytes = WINDOW_BYTES  # that the client may still send

    def __init__(
        self,
        sender: Sender,
        stream: int,
        headers: Mapping[bytes, bytes],
        header_bytes: int,
        window_bytes: int,
        has_ended: bool,
    ) -> None:
        self._sender = sender
        self._stream = stream
        self.headers = headers
        self.header_bytes = header_bytes
        self.arrived_ns = monotonic_ns()
        self._window_bytes = window_bytes  # that we may still send
        self._has_ended = has_ended  # the client's side
        self._received = bytearray()

    # Called by the connection

    def receive(self, data: Piece, counted_bytes: int, is_last: bool) -> None:
        self._allowed_bytes -= counted_bytes
        if self._has_ended or self._allowed_bytes < 0:
            code = Code.STREAM_CLOSED if self._has_ended else Code.FLOW_CONTROL_ERROR
            raise Violation("A stream has more data than it may.", code)
        self._has_ended = is_last
        if self._refusal:
            return
        self._received += data
        if self._read_pace:
            self._read_pace.moved_bytes += len(data)
        if self._is_reading:
            self.wake()
        elif self._is_served:
            self._hold_backlog()

    def widen(self, more_bytes: int) -> None:
        self._window_bytes = widened(self._window_bytes, more_bytes)
        _wake(self._widening)

    def wake(self) -> None:
        _wake(self._arrival)

    def check_pace(self) -> None:
        if self.deadline_ns and monotonic_ns() > self.deadline_ns:
            return self.cancel(_TOO_LATE)
        self._read_pace = self._paced(self._read_pace, self._is_reading and self._is_inside)
        self._write_pace = self._paced(self._write_pace, self._is_writing)
        return None

    def cancel(self, trailers: bytes | None = None) -> None:
        if trailers:
            self.finish(trailers)
        self._forget()
        if self.task:
            self.task.cancel()
            self.task = None  # or its last frames would keep the answer, in a cycle with us

    # Called by the handler

    def hold(self) -> Hold:
        self._is_served = True
        return Hold(self._sender.port.budget, self._caller or self._sender.address)

    def hold_for(self, grant: Grant) -> Hold:
        self._caller = grant.key_id or self._sender.address
        return self.hold()

    async def read(self, hold: Hold, may_idle: bool = False) -> bytes | None:
        """The next message, or None at the end. A stream may go on after `Overloaded`."""
        received = self._received
        if len(received) >= PREFIX_BYTES and not self._to_skip_bytes:
            is_compressed, size_bytes = PREFIX.unpack_from(received)
            end = PREFIX_BYTES + size_bytes
            if end <= len(received) and size_bytes <= SMALL_BYTES and not is_compressed:
                self.message_ns = monotonic_ns()
                return bytes(self._take(end)[PREFIX_BYTES:])
        self._is_reading = True
        try:
            return await self._read_in_pieces(hold, may_idle)
        finally:
            self._is_reading = False

    async def write(self, pieces: Sequence[Piece], hold: Hold, is_last: bool = False) -> None:
        """Send one message, and wait until the client has read nearly all of it."""
        sender, size_bytes = self._sender, sum(map(len, pieces))
        pieces = PREFIX.pack(False, size_bytes), *pieces
        size_bytes += PREFIX_BYTES
        if (
            size_bytes <= min(FRAME_BYTES, self._window_bytes, sender.window_bytes)
            and not sender.is_full
        ):
            data = self._start() + self._data(b"".join(pieces))
            return self.finish(metadata.SUCCESS, data) if is_last else self._send(data)
        if size_bytes <= STEP_BYTES:
            pieces = (b"".join(pieces),)
        self._spare_if_few(hold)
        hold.keep_answer(size_bytes)
        self._is_writing = True
        try:
            await self._write_in_pieces(pieces)
        finally:
            self._is_writing = False
        return self.finish(metadata.SUCCESS) if is_last else None

    def finish(self, trailers: bytes, before: bytes = b"") -> None:
        """Send the trailers. Flow control does not delay them, so they can cut an answer short."""
        if self._forget():
            block = trailers if self._is_answering else metadata.RESPONSE + trailers
            last = before + frame(HEADERS, END_HEADERS | END_STREAM, self._stream, block)
            stop = b"" if self._has_ended else frames.reset(self._stream, Code.NO_ERROR)
            self._sender.write(last + stop)

    def _forget(self) -> bool:
        """Drop the call from its connection, and return whether it was still open."""
        if self._backlog:
            self._backlog.release()
        return self._sender.calls.pop(self._stream, None) is not None

    def _paced(self, pace: Pace | None, is_waiting: bool) -> Pace | None:
        if not is_waiting:
            return None
        if pace and pace.is_too_slow(0):
            self.cancel(metadata.refusal(for_the_caller(pace.refusal(), self._sender.port.errors)))
        return pace or self._sender.port.new_pace()

    def _spare_if_few(self, hold: Hold) -> None:
        if len(self._sender.calls) > FEW_CALLS:
            hold.spared_bytes = 0

    def _hold_backlog(self) -> None:
        self._backlog = backlog = self._backlog or self.hold()
        self._spare_if_few(backlog)
        try:
            backlog.add(len(self._received) - backlog.body_bytes)
        except Overloaded as error:
            self._refusal = error
            self._received.clear()
            backlog.release()

    def _take(self, size_bytes: int) -> bytearray:
        data = self._received[:size_bytes]
        del self._received[:size_bytes]
        if self._backlog and not self._received:
            self._backlog.release()
        return data

    async def _wait_for(self, size_bytes: int, may_idle: bool = False) -> bool:
        """Wait for `size_bytes` to arrive. False if the client ends between messages."""
        while len(self._received) < size_bytes:
            if self._refusal:
                raise self._refusal
            self._is_inside = bool(self._received) or not may_idle
            if self._has_ended:
                if may_idle and not self._received:
                    return False
                raise BadInput("The call ended without a whole request.")
            if not self._is_inside and self._sender.port.readiness.is_closed:
                raise stopping()
            if self._allowed_bytes < WINDOW_BYTES // 2:
                self._sender.write(
                    frames.window_update(self._stream, WINDOW_BYTES - self._allowed_bytes)
                )
                self._allowed_bytes = WINDOW_BYTES
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return True

    async def _read_in_pieces(self, hold: Hold, may_idle: bool) -> bytes | None:
        while self._to_skip_bytes:
            await self._wait_for(1)
            self._to_skip_bytes -= len(self._take(self._to_skip_bytes))
        if not await self._wait_for(PREFIX_BYTES, may_idle):
            return None
        self.message_ns = monotonic_ns()
        is_compressed, size_bytes = PREFIX.unpack(self._take(PREFIX_BYTES))
        most_bytes = self._sender.port.settings.max_body_mib << 20
        if size_bytes > most_bytes:
            raise TooLarge(f"The message is over {most_bytes >> 20} MiB (--max-body-mib).")
        if len(self._received) < size_bytes:
            self._spare_if_few(hold)
        message, self._to_skip_bytes = Collector(size_bytes), size_bytes
        while self._to_skip_bytes:
            await self._wait_for(1)
            piece = self._take(min(self._to_skip_bytes, STEP_BYTES))
            self._to_skip_bytes -= len(piece)
            message.write(piece)
            try:
                # Charge only bytes that have arrived, or a declared size could lock others out.
                hold.check(len(piece) + self._to_skip_bytes)
                hold.add(len(piece))
            except Overloaded as error:
                raise NoRoom(error, message.take()[:FRAME_BYTES]) from None
            if len(piece) == STEP_BYTES and self._received:
                await next_turn()
        self._is_inside = False
        if not is_compressed:
            return message.take()
        if (encoding := self.headers.get(b"grpc-encoding", b"identity")) == b"identity":
            raise BadInput("The message is compressed, but the call has no grpc-encoding.")
        try:
            return await expand(message.take(), encoding, most_bytes, hold.add)
        except Overloaded as error:
            raise NoRoom(error, b"") from None

    async def _write_in_pieces(self, pieces: Sequence[Piece]) -> None:
        sender = self._sender
        self._send(self._start())
        async for piece in in_slices(cut(pieces, WRITE_BYTES)):
            while piece:
                if self._window_bytes <= 0:
                    self._widening = asyncio.get_running_loop().create_future()
                    await self._widening
                elif sender.is_full or sender.window_bytes <= 0:
                    await sender.wait_for_room()
                else:
                    room_bytes = min(self._window_bytes, sender.window_bytes, len(piece))
                    self._send(b"".join(map(self._data, cut([piece[:room_bytes]], FRAME_BYTES))))
                    piece = piece[room_bytes:]

    def _send(self, data: bytes) -> None:
        if (
            self._stream in self._sender.calls
        ):  # a handler's other tasks hear of its end a turn later
            self._sender.write(data)

    def _start(self) -> bytes:
        if self._is_answering:
            return b""
        self._is_answering = True
        return frame(HEADERS, END_HEADERS, self._stream, metadata.RESPONSE)

    def _data(self, payload: Piece) -> bytes:
        size_bytes = len(payload)
        self._window_bytes -= size_bytes
        self._sender.window_bytes -= size_bytes
        if self._write_pace:
            self._write_pace.moved_bytes += size_bytes
        return frame(DATA, 0, self._stream, payload)


class NoRoom(Overloaded):
    """A message was skipped for lack of memory budget. `start` is the part that had arrived."""

    def __init__(self, cause: Overloaded, start: bytes) -> None:
        super().__init__(str(cause), **cause.details)
        self.start = start


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
