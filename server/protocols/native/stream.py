"""WebSocket /models/{name}/stream: frames in, and one message out for each, in order.

One frame runs, and only the newest waits. So an answer is never more than one frame behind.
"""

import os
from collections.abc import Sequence

import orjson
from websockets.frames import CloseCode

from duolane.models import errors
from duolane.server.auth.gate import Gate
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.inference.door import Door
from duolane.server.protocols.native.codec import NativeCodec, terms_of
from duolane.server.telemetry.record import Record
from duolane.server.transport import websocket
from duolane.server.transport.buffers import Piece
from duolane.server.transport.http import HttpRequest
from duolane.server.transport.status import Reply, error_reply, for_the_caller

_FATAL = errors.NotFound | errors.Unauthenticated | errors.Forbidden
_DROPPED = errors.Overloaded | errors.RateLimited | errors.DeadlineExceeded


class Streams:
    def __init__(self, gate: Gate, door: Door, index: VersionIndex) -> None:
        self._gate = gate
        self._door = door
        self._index = index

    def open(self, request: HttpRequest, model: str, version: str | None, query: bytes) -> None:
        """Accept a stream, or raise if unauthorized. Later errors are sent as messages."""
        grant = self._gate.admit(request.headers, "infer", model)
        socket = websocket.accept(request, grant.key_id or request.connection.address)
        task = socket.port.tasks.start(self._serve(socket, request.headers, model, version, query))
        socket.lost.add_done_callback(lambda _: task.cancel())

    async def _serve(
        self,
        socket: websocket.WebSocket,
        headers: dict[bytes, bytes],
        model: str,
        version: str | None,
        query: bytes,
    ) -> None:
        """Answer frames until either side closes, the model is gone or the key is revoked."""
        try:
            terms = terms_of(query, headers.get(b"x-deadline-ms"))
            self._index.find(model, version)
        except errors.DuolaneError as error:
            return await _end(socket, for_the_caller(error, socket.port.errors))

        async def no_room() -> bytes:
            raise socket.port.budget.full()

        id, told, traceparent = os.urandom(6).hex(), 0, headers.get(b"traceparent")
        while frame := await socket.receive():
            with frame.hold as hold:
                for number in range(told, frame.number):
                    await socket.send_text(_text(number, {"dropped": True, "reason": "stale"}))
                number, told = frame.number, frame.number + 1
                record = Record(f"{id}-{number}", model, frame.arrived_ns, traceparent)
                codec, body = NativeCodec(terms, number), frame.body
                # Each frame finds its own version, so a stream follows an upload or an alias.
                asking = self._door.ask(
                    record, version, headers, codec, hold, no_room if body is None else body
                )
                del frame, body, record, codec  # or an idle stream would keep its last frame
                if isinstance(answer := await asking, _FATAL):
                    return await _end(socket, answer)
                await socket.send_text(_message(number, answer))
                del answer
        return socket.close(CloseCode.SERVICE_RESTART)


async def _end(socket: websocket.WebSocket, error: errors.DuolaneError) -> None:
    await socket.send_text([error_reply(error).body])
    socket.close(CloseCode.POLICY_VIOLATION, error.code)


def _message(number: int, answer: Reply | errors.DuolaneError) -> Sequence[Piece]:
    if isinstance(answer, Reply):
        return answer.pieces
    if isinstance(answer, _DROPPED):
        return _text(number, {"dropped": True, "reason": answer.code})
    return _text(number, orjson.loads(error_reply(answer).body))


def _text(number: int, fields: dict[str, object]) -> Sequence[Piece]:
    return [orjson.dumps({"frame": number, **fields})]
