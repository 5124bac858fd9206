"""WebSocket /models/{name}/stream: frames in, and one message out for each, in order."""

import asyncio
import os
from contextlib import suppress
from time import monotonic_ns
from typing import Any

import orjson
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from msgspec import Struct, structs

from duolane.models.errors import (
    DeadlineExceeded,
    DuolaneError,
    Forbidden,
    NotFound,
    Overloaded,
    RateLimited,
    Unauthenticated,
)
from duolane.server.inference.body_reader import Intake
from duolane.server.protocols.common import Incoming
from duolane.server.protocols.dependencies import Context
from duolane.server.protocols.encoding import filled
from duolane.server.protocols.endpoints import parse_query
from duolane.server.protocols.native.codec import Terms, answer_body, parse_terms
from duolane.server.protocols.permissions import gate_of
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.buffers import Piece
from duolane.server.transport.http import CONNECTION
from duolane.server.transport.status import error_reply, for_the_caller
from duolane.server.transport.websocket import SocketConnection

router = APIRouter()

PROTOCOL = "duolane"  # a browser that offers its key as a subprotocol must be given another back


class Frame(Struct, frozen=True):
    number: int
    body: bytes | None  # None if there was no room for it
    arrived_ns: int
    hold: Hold


@router.websocket("/models/{name}/stream")
@router.websocket("/models/{name}/versions/{version}/stream")
async def stream(socket: WebSocket) -> None:
    server: Context = socket.app.state.context
    # Accepted even to be refused: a browser shows its page nothing of a failed handshake.
    await socket.accept(PROTOCOL if PROTOCOL in socket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect):
        try:
            query = parse_query(socket.scope["query_string"])
            await Stream(socket, server, parse_terms(query, dict(socket.headers.raw))).serve()
        except DuolaneError as error:
            reply = error_reply(for_the_caller(error, server.metrics.api_errors))
            await socket.send_text(reply.body.decode())
            await socket.close(status.WS_1008_POLICY_VIOLATION, error.code)


class Stream:
    """One frame runs, and only the newest waits. So a frame is never more than one behind."""

    def __init__(self, socket: WebSocket, server: Context, terms: Terms) -> None:
        self._socket = socket
        self._server = server
        self._terms = terms
        self._model = socket.path_params["name"], socket.path_params.get("version")
        self._gate, self._headers = gate_of(socket), dict(socket.headers.raw)
        self._intake: Intake = socket.app.state.intake
        self._connection: SocketConnection = socket.scope[CONNECTION]
        self._caller = self._connection.known_as(self._gate.identify(self._headers).key_id)
        self._id = os.urandom(6).hex()
        self._waiting: asyncio.Queue[Frame] = asyncio.Queue(maxsize=1)

    async def serve(self) -> None:
        """Until either side ends it. Raises if the model is gone, or the key no longer opens it."""
        self._server.lifecycle.find(*self._model)
        tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._answer())]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            self._drop_waiting()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _receive(self) -> None:
        number = 0
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._drop_waiting()
            body = message.pop("bytes")
            frame = Frame(number, body, monotonic_ns(), Hold(self._intake.budget))
            frame.hold.caller, frame.hold.model = self._caller, self._model[0]
            try:
                if len(body) > SMALL_BYTES:
                    frame.hold.add(len(body))
            except Overloaded:
                frame = structs.replace(frame, body=None)
            self._waiting.put_nowait(frame)
            number += 1
            del body, frame  # or an idle stream would keep its last one
        if self._server.is_stopping:
            await self._waiting.join()
            await self._socket.close(status.WS_1012_SERVICE_RESTART)

    def _drop_waiting(self) -> None:
        if self._waiting.full():
            self._waiting.get_nowait().hold.release()
            self._waiting.task_done()

    async def _answer(self) -> None:
        told, send = 0, self._connection.send_text
        while True:
            frame = await self._waiting.get()
            with frame.hold:
                for number in range(told, frame.number):
                    await send([_text(number, {"dropped": True, "reason": "stale"})])
                told, answer = frame.number + 1, await self._infer(frame)
                del frame  # its body no longer counts against the budget
                await send(answer)
            self._waiting.task_done()
            del answer

    async def _infer(self, frame: Frame) -> list[Piece]:
        service, id = self._server.service, f"{self._id}-{frame.number}"
        try:
            grant = self._gate.admit(self._headers, "infer", self._model[0])
            if frame.body is None:
                raise self._intake.budget.full()
            self._intake.budget.check_room_to_answer(self._caller, self._model[0])
            incoming = Incoming({}, {}, frame.body, self._intake, grant, frame.hold)
            # Each frame finds its own version, so a stream follows an upload or an alias.
            call = await service.begin(
                id,
                frame.arrived_ns,
                *self._model,
                self._headers.get(b"traceparent"),
                self._caller,
            )
            answer, large = await answer_body(service, call, self._terms, incoming)
            text = _text(frame.number, answer)
            pieces: list[Piece] = filled(text, [large]) if large else [text]
            if large or frame.hold.body_bytes or len(text) > SMALL_BYTES:
                frame.hold.keep_answer(sum(map(len, pieces)))
            return pieces
        except (NotFound, Unauthenticated, Forbidden):
            raise
        except Exception as problem:
            frame.hold.release()
            error = for_the_caller(problem, self._server.metrics.api_errors, id)
            self._server.reporter.turned_away(
                id, frame.arrived_ns, self._model[0], self._headers.get(b"traceparent"), error
            )
            if isinstance(error, Overloaded | RateLimited | DeadlineExceeded):
                return [_text(frame.number, {"dropped": True, "reason": error.code})]
            return [_text(frame.number, orjson.loads(error_reply(error).body))]


def _text(number: int, message: dict[str, Any]) -> bytes:
    return orjson.dumps({"frame": number, **message})
