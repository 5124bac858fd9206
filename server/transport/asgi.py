"""Runs an ASGI application, which here is FastAPI, for one HTTP request."""

import asyncio
import logging
import re
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from duolane.server.transport.http import HttpRequest

REQUEST_ID = "duolane.request_id"  # its key in the scope
_CONTROLS = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

log = logging.getLogger(__name__)


async def run_asgi(app: ASGIApp, request: HttpRequest, path: bytes, query: bytes) -> None:
    """Serve one request, even after a disconnect, so that no change is left half made."""
    transport, has_body_ended = request.connection.transport, False

    async def receive() -> Message:
        nonlocal has_body_ended
        while has_body_ended and not request.is_over:  # all that can follow is the request's end
            await asyncio.sleep(0.1)
        if (piece := await request.read()) is None:
            return {"type": "http.disconnect"}
        has_body_ended = request.is_received
        return {"type": "http.request", "body": piece, "more_body": not has_body_ended}

    async def send(message: Message) -> None:
        if request.is_over:
            return
        if message["type"] == "http.response.start":
            given = dict(message["headers"])
            if any(map(_CONTROLS.search, given.values())):
                raise ValueError("A header of the answer has a control character.")
            if b"content-length" not in given and message["status"] not in (204, 304):
                request.keep_alive = False  # the end of the connection ends the body
            lines = b"".join(b"%b: %b\r\n" % header for header in given.items())
            request.write_head(message["status"], lines + request.no_lane_headers())
            return
        if request.method != b"HEAD":
            await request.write(message.get("body", b""))
        if not message.get("more_body"):
            request.finish()

    headers = request.headers
    if b"content-length" in headers:
        headers = headers | {b"content-length": b"%d" % request.promised_bytes}
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
        "server": (transport.get_extra_info("sockname") or ("", 0))[:2],
        "method": request.method.decode(),
        "path": unquote(path),
        "root_path": "",
        "raw_path": path,
        "query_string": query,
        "headers": list(headers.items()),
        REQUEST_ID: request.id,
    }
    try:
        await app(scope, receive, send)
    except Exception:
        if not request.is_over:  # otherwise the application has logged it, and answered
            log.exception("Request %r failed unexpectedly.", request.id)
    finally:
        if not request.is_over:
            transport.close()
