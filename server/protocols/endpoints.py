"""The ASGI entrance. It answers inference itself: a framework costs more than a small model."""

import asyncio
import re
from functools import lru_cache
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duolane.models.errors import BadInput
from duolane.server.auth.gate import Gate
from duolane.server.inference.body_reader import Intake
from duolane.server.protocols.common import ID, Handler, Incoming, no_lane_headers, request_id
from duolane.server.protocols.dependencies import Context
from duolane.server.protocols.native.codec import predict
from duolane.server.protocols.oip.codec import infer
from duolane.server.protocols.tf import codec as tf_predict
from duolane.server.transport.budget import SMALL_BYTES, Hold
from duolane.server.transport.buffers import Collector
from duolane.server.transport.compression import ENCODINGS, compress, expand
from duolane.server.transport.http import ARRIVED_NS, CONNECTION, Connection
from duolane.server.transport.status import Reply, error_reply, for_the_caller

_MODEL = r"/models/(.+?)(?:/versions/([^/]+))?"
ROUTES: tuple[tuple[re.Pattern[str], Handler], ...] = (
    (re.compile(f"/v2{_MODEL}/infer"), infer),
    (re.compile(f"{_MODEL}/predict"), predict),
    (re.compile(r"/v1/models/(.+?)(?:/(?:versions|labels)/([^/]+))?:predict"), tf_predict.predict),
)


@lru_cache(maxsize=512)
def _find_route(path: str) -> tuple[Handler, str, str | None] | None:
    """Its handler, model and version."""
    for pattern, handler in ROUTES:
        if match := pattern.fullmatch(path):
            return handler, match[1], match[2]
    return None


class Front:
    def __init__(self, context: Context, gate: Gate, intake: Intake, control: ASGIApp) -> None:
        self._service = context.service
        self._errors = context.metrics.api_errors
        self._gate = gate
        self._origins = gate.origins if gate.origins.allowed else None
        self._control = control
        self._intake = intake
        self._budget = intake.budget
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        id = request_id(headers)
        labels = [(b"x-request-id", id)]
        if self._origins:
            labels += self._origins.cors_headers(headers)
        method = scope.get("method")  # a WebSocket has none
        if method == "POST" and (route := _find_route(scope["path"])):
            with Hold(self._budget) as hold:
                if reply := await self._infer(route, id, scope, headers, receive, hold):
                    reply.headers.extend(labels)
                    await scope[CONNECTION].answer(scope, reply, send)
        elif method == "OPTIONS" and (reply := self._gate.origins.preflight(headers)):
            reply.headers.extend(labels)
            await scope[CONNECTION].answer(scope, reply, send)
        else:
            scope[ID] = id.decode()
            await self._pass_on(scope, receive, send, labels)

    async def _pass_on(
        self, scope: Scope, receive: Receive, send: Send, labels: list[tuple[bytes, bytes]]
    ) -> None:
        async def send_labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message["headers"],
                    *no_lane_headers(scope[ARRIVED_NS]),
                    *labels,
                ]
            await send(message)

        try:
            await self._control(scope, receive, send_labelled)
        except asyncio.CancelledError:
            if not self._context.is_stopping:  # then its caller has been told
                raise

    async def _infer(
        self,
        route: tuple[Handler, str, str | None],
        id: bytes,
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        hold: Hold,
    ) -> Reply | None:
        """None if the client has left."""
        handler, model, version = route
        connection: Connection = scope[CONNECTION]
        connection.watcher = asyncio.current_task(connection.loop)  # unnamed, it is a syscall
        try:
            grant = self._gate.admit(headers, "infer", model)
            hold.caller = caller = grant.key_id or connection.address
            if self._budget.unread:
                self._budget.check_room_to_answer(caller, model)
            body = connection.small_body(scope)
            if body is None:
                body = await self._read_body(headers, receive, hold)
            if encoding := headers.get(b"content-encoding"):
                body = await expand(body, encoding, self._intake.limits.body_bytes, hold.add)
            if connection.is_lost:
                return None
            call = await self._service.begin(
                id.decode(), scope[ARRIVED_NS], model, version, headers.get(b"traceparent"), caller
            )
            query = parse_query(scope["query_string"])
            reply = await handler(
                self._service, call, Incoming(query, headers, body, self._intake, grant, hold)
            )
            if (accepted := headers.get(b"accept-encoding")) in ENCODINGS:
                reply = await compress(reply, accepted, hold.add_answer)
            if reply.more or hold.body_bytes or len(reply.body) > SMALL_BYTES:
                hold.model = model
                hold.keep_answer(sum(map(len, reply.more), len(reply.body)))
            return reply
        except asyncio.CancelledError:
            if connection.is_lost:
                return None
            raise
        except Exception as problem:
            hold.release()
            error = for_the_caller(problem, self._errors, id.decode())
            self._context.reporter.turned_away(
                id.decode(), scope[ARRIVED_NS], model, headers.get(b"traceparent"), error
            )
            reply = error_reply(error)
            reply.headers.extend(no_lane_headers(scope[ARRIVED_NS]))
            return reply
        finally:
            connection.watcher = None

    async def _read_body(self, headers: dict[bytes, bytes], receive: Receive, hold: Hold) -> bytes:
        # Only what has come is held, or promising a body would be enough to keep others out.
        limits, promised_bytes = self._intake.limits, int(headers.get(b"content-length", 0))
        limits.check_body(promised_bytes)
        hold.check(promised_bytes)
        body = Collector(promised_bytes or limits.body_bytes)
        while True:
            message = await receive()
            piece = message.get("body", b"")
            limits.check_body(body.size_bytes + len(piece))
            hold.add(len(piece))
            body.write(piece)
            if not message.get("more_body"):
                return body.take()


def parse_query(text: bytes) -> dict[str, str]:
    if not text:
        return {}
    pairs = parse_qsl(text.decode("latin-1"), keep_blank_values=True)
    query = dict(pairs)
    for key, value in pairs:
        if query[key] != value:
            raise BadInput(f"The parameter {key!r:.40} is given twice, with different values.")
    return query
