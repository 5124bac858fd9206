"""An answer that is sent as it is made, as server-sent events."""

from collections import deque
from collections.abc import Callable

from duolane.models.errors import DuolaneError
from duolane.server.transport.buffers import STEP_BYTES
from duolane.server.transport.http import HttpRequest
from duolane.server.transport.status import OK, Reply

# The last two keep nginx and compressing proxies from holding events back.
_HEADERS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache, no-transform\r\nx-accel-buffering: no\r\n"
)
_CHUNKED, _LAST_CHUNK = b"transfer-encoding: chunked\r\n", b"0\r\n\r\n"


def event(data: bytes) -> bytes:
    """`data` must be one line."""
    return b"data: %b\n\n" % data


class EventStream:
    """One request's answer, which is an ordinary one unless `open` is called.

    Sending never waits. What a slow client has not taken is kept here, within the memory budget.
    """

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        self._transport, self._writable = request.connection.transport, request.connection.writable
        self._is_chunked = not request.is_http_1_0  # for which the connection's end is the body's
        self._is_open = self._has_ended = False
        self._backlog: deque[bytes] = deque()
        self._is_draining = False

    def open(self, headers: bytes, on_abort: Callable[[DuolaneError], None]) -> None:
        """Send the head. `on_abort` is called if the server stops before the stream has ended."""
        self._is_open, self._request.on_abort = True, on_abort
        self._request.write_head(OK, _HEADERS + headers + _CHUNKED * self._is_chunked)

    def send(self, events: bytes) -> None:
        """Raises Overloaded if the client is behind, and the budget has no room for that."""
        if self._is_chunked:
            events = b"%x\r\n%b\r\n" % (len(events), events)
        if self._writable.is_set() and not self._backlog:
            self._transport.write(events)
        else:
            self._request.hold.add_answer(len(events))
            self._queue(events)

    def end(self, last: Reply | DuolaneError) -> None:
        """Once it is open, a reply's body is its last events, and an error becomes an event."""
        request = self._request
        if request.is_over or not self._is_open:
            return request.respond(last)
        if isinstance(last, DuolaneError):
            self._backlog.clear()  # a failed call has no share of the budget
            events = event(request.error_reply(last).body)
        else:
            events = last.body
        if self._is_chunked:
            events = b"%x\r\n%b\r\n%b" % (len(events), events, _LAST_CHUNK)
        if self._backlog:
            self._has_ended = True
            return self._queue(events)
        self._transport.write(events)
        return request.finish()

    def _queue(self, events: bytes) -> None:
        self._backlog.append(events)
        if not self._is_draining:
            self._is_draining = True
            self._request.connection.port.tasks.start(self._drain())

    async def _drain(self) -> None:
        request, backlog = self._request, self._backlog
        while backlog and not request.is_over:
            await self._writable.wait()
            piece = bytearray()
            while backlog and len(piece) < STEP_BYTES:
                piece += backlog.popleft()
            if piece and not request.is_over:
                request.hold.drop_answer(len(piece))
                self._transport.write(piece)
        self._is_draining = False
        if self._has_ended:
            request.finish()
