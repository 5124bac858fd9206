"""HTTP/1.1 on the httptools parser. A small request is read and answered without a task."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import monotonic_ns
from typing import cast

import httptools
from msgspec import Struct

from duolane.models.errors import BadInput, DuolaneError, TooLarge
from duolane.server.transport.budget import SMALL_BYTES, Hold, overloaded
from duolane.server.transport.buffers import SLICE_NS, STEP_BYTES, Collector, cut, in_slices
from duolane.server.transport.compression import ENCODINGS, compress, expand
from duolane.server.transport.port import (
    BUFFER_BYTES,
    CHECK_EVERY_S,
    LAST_CALL_S,
    PortState,
    request_id,
)
from duolane.server.transport.status import Reply, error_reply, for_the_caller, stopping

KEEP_ALIVE_S = 75  # longer than the usual load balancer's, so that it closes first
MOST_PIPELINED = 128
PORTION_BYTES = 8 << 10  # parsed in one step, unless the body's length is declared
_LENGTH = b"content-length: %d\r\n"
_NO_LANE = b"x-duolane-mode: none\r\nx-duolane-backend: none\r\nserver-timing: total;dur=%.3f\r\n"


class HttpRequest(Struct, eq=False):
    """One request, from its headers' arrival until it is answered or its client leaves."""

    connection: "HttpConnection"
    method: bytes
    url: bytes
    headers: dict[bytes, bytes]
    arrived_ns: int
    keep_alive: bool
    id: str
    hold: Hold
    is_http_1_0: bool = False
    unread: bytes | bytearray = b""  # of its body
    more_headers: bytes = b""  # lines for its answer, whatever that is
    on_disconnect: Callable[[], None] | None = None
    on_abort: Callable[[DuolaneError], None] | None = None  # ends an answer that has begun
    error_reply: Callable[[DuolaneError], Reply] = error_reply  # its protocol's
    is_started: bool = False  # its handler has it
    is_received: bool = False  # all of its body has come
    is_answering: bool = False
    is_over: bool = False  # it is answered, or its client has left
    is_upgrade: bool = False  # to a WebSocket
    _has_continued: bool = False
    _arrival: asyncio.Future[None] | None = None

    @property
    def awaits_continue(self) -> bool:
        """Whether its client holds the body back until it is asked for."""
        is_expected = self.headers.get(b"expect", b"").lower() == b"100-continue"
        return is_expected and not (self._has_continued or self.is_received or self.unread)

    @property
    def promised_bytes(self) -> int:
        """The parser has checked Content-Length, but lets it have any number of zeros in front."""
        return int(self.headers.get(b"content-length", b"").lstrip(b"0") or b"0")

    def small_body(self) -> bytes | None:
        """The body, if it has fully arrived and is small and uncompressed."""
        is_whole = self.is_received and b"content-encoding" not in self.headers
        body = self.unread
        return body if is_whole and type(body) is bytes and len(body) <= SMALL_BYTES else None

    async def read(self) -> bytes | None:
        """The body's next piece: empty at its end, and None if the request is over."""
        if self.awaits_continue and not self.is_over:
            self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._has_continued = True
        while not (self.unread or self.is_received or self.is_over):
            self._arrival = self.connection.loop.create_future()
            await self._arrival
        piece, self.unread = bytes(self.unread), b""
        self.connection.adjust_reading()
        return None if self.is_over else piece

    async def read_body(self) -> bytes:
        """Read and decompress the body, within --max-body-mib and the memory budget."""
        most_bytes, hold = self.connection.port.settings.max_body_mib << 20, self.hold
        too_large = TooLarge(f"The body is over {most_bytes >> 20} MiB (--max-body-mib).")
        if (promised_bytes := self.promised_bytes) > most_bytes:
            raise too_large
        # Charge only bytes that have arrived, or a large Content-Length could lock others out.
        hold.check(promised_bytes)
        body = Collector(promised_bytes or most_bytes)
        while piece := await self.read():
            if body.size_bytes + len(piece) > most_bytes:
                raise too_large
            hold.add(len(piece))
            body.write(piece)
        if piece is None:
            raise BadInput("The body was cut short.")
        encoding = self.headers.get(b"content-encoding", b"")
        return await expand(body.take(), encoding, most_bytes, hold.add)

    def respond(self, reply: Reply | DuolaneError) -> None:
        if self.is_over:
            return
        encoding = self.headers.get(b"accept-encoding")
        if type(reply) is not Reply:
            reply, encoding = self.error_reply(cast(DuolaneError, reply)), None
            reply = Reply(reply.status, reply.headers + self.no_lane_headers(), reply.body)
        body = reply.body
        if reply.more or len(body) > STEP_BYTES or encoding in ENCODINGS:
            if reply.size_bytes > STEP_BYTES or encoding in ENCODINGS:
                self.connection.port.tasks.start(self._respond_in_pieces(reply, encoding))
                return
            body = b"".join(reply.pieces)
        # In one write, since a packet costs more than a small model's run.
        self.write_head(reply.status, reply.headers + _LENGTH % len(body), body)
        self.finish()

    def no_lane_headers(self) -> bytes:
        """For an answer that no model made."""
        return _NO_LANE % ((monotonic_ns() - self.arrived_ns) / 1e6)

    def write_head(self, status: int, headers: bytes, body: bytes = b"") -> None:
        port, self.is_answering = self.connection.port, True
        is_last = port.readiness.is_stopping and not self.connection.has_more_requests
        if is_last or (not self.is_received and self.awaits_continue):
            self.keep_alive = False
        first, id = _first_lines(status, time.time() // 1), self.id.encode()
        last = b"\r\n\r\n" if self.keep_alive else b"\r\nconnection: close\r\n\r\n"
        self.connection.transport.write(
            b"".join((first, headers, self.more_headers, b"x-request-id: ", id, last, body))
        )

    async def write(self, piece: bytes) -> None:
        """Write more of the answer, once the client has read enough of what came before."""
        await self.connection.writable.wait()
        if not self.is_over:
            self.connection.transport.write(piece)

    def finish(self) -> None:
        """Mark the answer as completely written."""
        if not self.is_over:
            self._end()
            self.connection.finish(self)

    def disconnect(self) -> None:
        on_disconnect = self.on_disconnect
        self._end()
        if on_disconnect:
            on_disconnect()

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _end(self) -> None:
        self.is_over, self.unread = True, b""
        self.on_disconnect = self.on_abort = None
        self.hold.release()
        if self._arrival:
            self.wake()

    async def _respond_in_pieces(self, reply: Reply, encoding: bytes | None) -> None:
        """Send a large answer, holding its budget until the client has read nearly all."""
        with self.hold as hold:
            try:
                if encoding and encoding in ENCODINGS:
                    reply = await compress(reply, encoding, hold.add_answer)
                    hold.keep_answer(reply.size_bytes)
            except DuolaneError as error:
                return self.respond(for_the_caller(error, self.connection.port.errors))
            if not self.is_over:
                self.write_head(reply.status, reply.headers + _LENGTH % reply.size_bytes)
            async for piece in in_slices(cut(reply.pieces, STEP_BYTES)):
                if self.is_over:
                    break
                await self.write(bytes(piece))  # a view would keep the whole answer in memory
            return self.finish()


class HttpConnection(asyncio.Protocol):
    """Hands its requests to `handle` one at a time, in the order in which they came."""

    def __init__(self, port: PortState, handle: Callable[[HttpRequest], None]) -> None:
        self.port = port
        self.loop = asyncio.get_running_loop()
        self.writable = asyncio.Event()
        self.writable.set()
        self._handle = handle
        self._budget = port.budget
        self._requests: deque[HttpRequest] = deque()  # not yet answered
        self._incoming: HttpRequest | None = None  # the one whose body is arriving
        self._is_receiving = True  # a request has begun and not ended, or none has come yet
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._arrived_ns = self._checked_ns = 0  # of the newest request, and at the last check
        self._most_head_bytes = port.settings.max_header_kib << 10
        self._head_bytes = 0  # since the last body bytes; the parser buffers them all
        self._unparsed = b""  # left for a later turn of the event loop
        self._is_paused = False
        self._pace = port.new_pace()
        self._idle_s = 0.0
        self._start_parser()

    # Transport callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.address: str = (transport.get_extra_info("peername") or [""])[0]
        self.port.connections.add(self)
        if len(self.port.connections) > (most := self.port.settings.max_connections):
            self._refuse(overloaded(f"There are {most} connections already (--max-connections)."))

    def connection_lost(self, exc: Exception | None) -> None:
        self.port.connections.discard(self)
        self._disconnect()
        del self._parser  # it refers back to us

    def data_received(self, data: bytes) -> None:
        if len(data) > PORTION_BYTES or self._unparsed:
            self._unparsed += data
            self._parse_a_slice()
            return
        self._parse(data)
        if self._unparsed:
            self._parse_a_slice()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self._pace.moved_bytes += BUFFER_BYTES
        self._start_next()

    # Parser callbacks

    def on_message_begin(self) -> None:
        self._arrived_ns = monotonic_ns()
        self._is_receiving = True
        self._url, self._headers = b"", {}

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip(b" \t")

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._head_bytes > self._most_head_bytes:  # some of which may be body
            size = len(self._url) + sum(len(name) + len(text) + 4 for name, text in headers.items())
            if size > self._most_head_bytes:
                self._refuse(error := self._head_too_large())
                raise error  # stops the parser
        self._head_bytes = 0
        keep_alive, is_1_0 = parser.should_keep_alive(), False
        if (not keep_alive or b"connection" in headers) and parser.get_http_version() == "1.0":
            keep_alive, is_1_0 = False, True
        method, id, hold = (
            parser.get_method(),
            request_id(headers),
            Hold(self._budget, self.address),
        )
        self._incoming = request = HttpRequest(
            self, method, self._url, headers, self._arrived_ns, keep_alive, id, hold, is_1_0
        )
        self._requests.append(request)
        self._headers = {}  # or a trailer would pass for a header

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        request = self._incoming
        if request is None or request.is_over:
            return  # a refused body earns its client no time
        self._pace.moved_bytes += len(body)
        if not request.unread:  # most bodies come in one piece, and need no copy
            request.unread = body
        elif isinstance(request.unread, bytearray):
            request.unread += body
        else:
            request.unread = bytearray(request.unread) + body

    def on_message_complete(self) -> None:
        request, self._incoming, self._is_receiving = self._incoming, None, False
        assert request
        request.is_received = True
        if request.is_over and not request.keep_alive:
            self.transport.close()
            raise EOFError  # stops the parser: no request that follows could be answered

    # Called by HttpRequest

    @property
    def has_more_requests(self) -> bool:
        return len(self._requests) > 1

    def finish(self, request: HttpRequest) -> None:
        self._requests.popleft()
        if request.keep_alive:
            if self._requests or self._is_paused:
                self.loop.call_soon(self._start_next)
        elif request.is_received:
            self._disconnect()
            self.transport.close()
        elif not self.transport.is_closing():
            # Closing on a client that is still sending would lose it this early answer.
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.adjust_reading()

    def adjust_reading(self) -> None:
        """Stop reading while the server is behind with what it has."""
        unread_bytes = len(self._incoming.unread) if self._incoming else 0
        is_behind = bool(self._unparsed) or len(self._requests) > 1 or unread_bytes > SMALL_BYTES
        if is_behind != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_behind
            (self.transport.pause_reading if is_behind else self.transport.resume_reading)()

    def hand_over(self, protocol: asyncio.Protocol) -> None:
        """Give the socket to another protocol after an upgrade."""
        self._unparsed = b""
        self.connection_lost(None)
        self.adjust_reading()
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)

    # Called by the server

    def check_pace(self) -> None:
        if self._arrived_ns != self._checked_ns:
            self._checked_ns, self._idle_s = self._arrived_ns, 0
            self._pace.restart()
        if not self._waits_for_the_client():
            self._pace.restart()
            self._idle_s = 0 if self._requests else self._idle_s + CHECK_EVERY_S
            if self._idle_s > KEEP_ALIVE_S:
                self.transport.close()
        elif self._pace.is_too_slow(self.transport.get_write_buffer_size()):
            if self._arrived_ns and self._is_receiving:
                self._refuse(self._pace.refusal())
            self.transport.abort()

    def shutdown(self) -> None:
        if self._requests:
            self._requests[-1].keep_alive = False
        elif self._is_receiving and not self._incoming:
            self._pace.timeout_s = min(self._pace.timeout_s, LAST_CALL_S)
        else:
            self.transport.close()

    def abort(self) -> None:
        if self._requests and (on_abort := self._requests[0].on_abort):
            on_abort(stopping())
        self._refuse(stopping())
        self.transport.abort()

    def _start_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # Or bytes after a request with `Connection: close` would cost that request its answer.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._head_bytes = 0
            self._on_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            return self._refuse(BadInput("The request is not valid HTTP/1.1."))
        if self._head_bytes > self._most_head_bytes:
            return self._refuse(self._head_too_large())
        if len(self._requests) > MOST_PIPELINED:
            return self.transport.abort()
        return self._start_next()

    def _parse_a_slice(self) -> None:
        """Parse for up to SLICE_NS: one read may hold thousands of chunks or requests."""
        ends_ns = monotonic_ns() + SLICE_NS
        while self._unparsed and monotonic_ns() < ends_ns and not self.transport.is_closing():
            data, request = self._unparsed, self._incoming
            is_sized = request and b"content-length" in request.headers
            size_bytes = len(data) if is_sized else PORTION_BYTES
            self._unparsed = data[size_bytes:]
            self._parse(data[:size_bytes])
        if self._unparsed and not self.transport.is_closing():
            self.loop.call_soon(self._parse_a_slice)

    def _on_upgrade(self, rest: bytes) -> None:
        """The parser has stopped after the headers of a request that asks for another protocol."""
        request = self._requests[-1]
        upgrade = request.headers.pop(b"upgrade", b"").lower()
        self._start_parser()
        if upgrade == b"websocket" or not upgrade:  # without the header, its method is CONNECT
            request.is_upgrade, request.keep_alive = bool(upgrade), False
            return
        # Java's client and `curl --http2` offer h2c. It is ignored, and the body is read as usual.
        self._requests.pop()
        lines = b"".join(b"%b: %b\r\n" % header for header in request.headers.items())
        again = b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.url, lines)
        self._unparsed = again + rest + self._unparsed

    def _start_next(self) -> None:
        if self._requests:
            request = self._requests[0]
            if request.is_started:
                request.wake()
            elif self.writable.is_set():  # or answers would pile up for a client that does not read
                request.is_started = True
                self._handle(request)
        if self._is_paused or self._incoming or self._unparsed or len(self._requests) > 1:
            self.adjust_reading()

    def _waits_for_the_client(self) -> bool:
        if not self.writable.is_set() or self.transport.is_closing():
            return True
        request = self._incoming
        waits_for_us = request and request.awaits_continue and not request.is_over
        return self._is_receiving and not (self._is_paused or waits_for_us)

    def _refuse(self, error: DuolaneError) -> None:
        """Close the connection, sending the error first unless that would corrupt an answer."""
        if self.transport.is_closing():
            return
        request = self._requests[0] if self._requests else self._incoming
        if request is None:
            arrived_ns = (self._is_receiving and self._arrived_ns) or monotonic_ns()
            id, hold = request_id(self._headers), Hold(self._budget)
            request = HttpRequest(self, b"", b"", {}, arrived_ns, False, id, hold)
        if request.arrived_ns >= self._arrived_ns and not request.is_answering:
            reply, request.keep_alive = error_reply(for_the_caller(error, self.port.errors)), False
            headers = reply.headers + request.no_lane_headers()
            request.write_head(reply.status, headers + _LENGTH % len(reply.body), reply.body)
        self._disconnect()
        self.transport.close()

    def _disconnect(self) -> None:
        while self._requests:
            self._requests.popleft().disconnect()
        self._incoming = None
        self.writable.set()

    def _head_too_large(self) -> TooLarge:
        most_kib = self._most_head_bytes >> 10
        return TooLarge(f"The URL and headers are over {most_kib} KiB (--max-header-kib).")


@lru_cache(maxsize=16)
def _first_lines(status: int, now_s: float) -> bytes:
    phrase, date = HTTPStatus(status).phrase, formatdate(now_s, usegmt=True)
    return f"HTTP/1.1 {status} {phrase}\r\ndate: {date}\r\n".encode()
