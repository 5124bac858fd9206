"""Sorts HTTP requests. Inference goes straight to the door, and everything else to FastAPI.

FastAPI would cost several times a small model's run.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp

from duolane.models.errors import BadInput, DuolaneError
from duolane.server.auth.gate import PREFLIGHT_HEADERS, Gate
from duolane.server.inference.call import Call, Codec, RoutingCodec
from duolane.server.inference.door import Door
from duolane.server.protocols.native.codec import NativeCodec
from duolane.server.protocols.native.stream import Streams
from duolane.server.protocols.oip.codec import OipCodec
from duolane.server.protocols.openai import errors as openai_errors
from duolane.server.protocols.openai.codec import EmbeddingCodec, RerankCodec
from duolane.server.protocols.openai.completions.codec import (
    ChatCodec,
    CompletionCodec,
    GenerationCodec,
)
from duolane.server.protocols.tf.codec import TfCodec
from duolane.server.telemetry.record import Record
from duolane.server.transport.asgi import run_asgi
from duolane.server.transport.events import EventStream
from duolane.server.transport.http import HttpRequest
from duolane.server.transport.status import OK, Reply, for_the_caller

_MODEL = r"/models/(.+?)(?:/versions/([^/]+))?"
INFERENCE: tuple[tuple[re.Pattern[str], Callable[[], Codec]], ...] = (
    (re.compile(f"/v2{_MODEL}/infer"), OipCodec),
    (re.compile(f"{_MODEL}/predict"), NativeCodec),
    (re.compile(r"/v1/models/(.+?)(?:/(?:versions|labels)/([^/]+))?:predict"), TfCodec),
)
_WHOLE: Mapping[bytes, Callable[[], RoutingCodec]] = {
    b"/v1/embeddings": EmbeddingCodec,
    b"/v1/rerank": RerankCodec,
    b"/v2/rerank": RerankCodec,
}
_GENERATING: Mapping[bytes, type[GenerationCodec]] = {
    b"/v1/chat/completions": ChatCodec,
    b"/v1/completions": CompletionCodec,
}
ROUTED_BY_BODY = {*_WHOLE, *_GENERATING}
_STREAM = re.compile(f"{_MODEL}/stream")
_PROTOCOLS = ("native", "oip", "openai", "openai.completions", "tf")
BODY_MODULES = [f"{__package__}.{protocol}.body" for protocol in _PROTOCOLS]


class Endpoints:
    def __init__(self, gate: Gate, door: Door, streams: Streams, control_plane: ASGIApp) -> None:
        self._origins = gate.origins
        self._door = door
        self._streams = streams
        self._control_plane = control_plane

    def handle(self, request: HttpRequest) -> None:
        headers, origins = request.headers, self._origins
        if origins.allowed:
            request.more_headers = origins.cors_headers(headers)
        try:
            path, query, codec, model, version = _parse_url(request.url)
            if request.is_upgrade:
                if request.method != b"GET" or not (match := _STREAM.fullmatch(unquote(path))):
                    raise BadInput("Only GET /models/{name}/stream can be a WebSocket.")
                self._streams.open(request, match[1], match[2], query)
            elif codec and request.method == b"POST":
                record = Record(request.id, model, request.arrived_ns, headers.get(b"traceparent"))
                call = Call(record, version, headers, query, codec(), request.hold, request.respond)
                request.on_disconnect, body = call.cancel, request.small_body()
                self._door.serve(call, request.read_body if body is None else body)
            elif path in ROUTED_BY_BODY and request.method == b"POST":
                self._serve_by_body(request, path, query)
            elif request.method == b"OPTIONS" and headers.get(b"origin") in origins.allowed:
                request.respond(Reply(OK, PREFLIGHT_HEADERS, b""))
            else:
                tasks = request.connection.port.tasks
                tasks.start(run_asgi(self._control_plane, request, path, query))
        except DuolaneError as error:
            request.respond(for_the_caller(error, request.connection.port.errors))

    def _serve_by_body(self, request: HttpRequest, path: bytes, query: bytes) -> None:
        on_end: Callable[[Reply | DuolaneError], None]
        if path in _GENERATING:  # whose servable writes through a TokenCodec's methods instead
            events = EventStream(request)
            codec, on_end = cast(RoutingCodec, _GENERATING[path](events)), events.end
        else:
            codec, on_end = _WHOLE[path](), request.respond
        record = Record(request.id, "", request.arrived_ns, request.headers.get(b"traceparent"))
        call = Call(record, None, request.headers, query, codec, request.hold, on_end)
        request.on_disconnect, request.error_reply = call.cancel, openai_errors.error_reply
        self._door.serve_by_body(call, codec, request.read_body)


@lru_cache(maxsize=512)
def _parse_url(url: bytes) -> tuple[bytes, bytes, Callable[[], Codec] | None, str, str | None]:
    """Its path and query and, if it is for inference, its codec, model and version."""
    try:
        parts = httptools.parse_url(url)
        path, query = parts.path or b"/", parts.query or b""
        text = unquote(path.decode("ascii"))
    except (httptools.HttpParserInvalidURLError, UnicodeError) as error:
        raise BadInput("The request is not valid HTTP/1.1.") from error
    for pattern, codec in INFERENCE:
        if match := pattern.fullmatch(text):
            return path, query, codec, match[1], match[2]
    return path, query, None, "", None
