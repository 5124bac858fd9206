"""Errors as HTTP and gRPC answers. Only this file knows their status codes."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum

import orjson
from msgspec import Struct

from duolane.models.errors import DuolaneError, NotReady, Unauthenticated
from duolane.server.transport.buffers import Piece

HTTP_STATUS: Mapping[str, int] = {
    "bad_input": 400,
    "bad_model": 400,
    "bad_config": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "too_slow": 408,
    "conflict": 409,
    "too_large": 413,
    "deadline_too_tight": 422,
    "overloaded": 429,
    "rate_limited": 429,
    "internal": 500,
    "not_ready": 503,
    "worker_failed": 503,
    "deadline_exceeded": 504,
    "storage_full": 507,
}


class GrpcStatus(IntEnum):
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_GRPC_STATUS: Mapping[int, GrpcStatus] = {
    400: GrpcStatus.INVALID_ARGUMENT,
    401: GrpcStatus.UNAUTHENTICATED,
    403: GrpcStatus.PERMISSION_DENIED,
    404: GrpcStatus.NOT_FOUND,
    408: GrpcStatus.DEADLINE_EXCEEDED,
    409: GrpcStatus.FAILED_PRECONDITION,
    413: GrpcStatus.RESOURCE_EXHAUSTED,
    422: GrpcStatus.DEADLINE_EXCEEDED,
    429: GrpcStatus.RESOURCE_EXHAUSTED,
    500: GrpcStatus.INTERNAL,
    503: GrpcStatus.UNAVAILABLE,
    504: GrpcStatus.DEADLINE_EXCEEDED,
    507: GrpcStatus.RESOURCE_EXHAUSTED,
}
OK, CREATED, ACCEPTED = 200, 201, 202
JSON = b"content-type: application/json\r\n"  # with a charset, some clients would not parse it

log = logging.getLogger(__name__)


class MethodNotAllowed(DuolaneError):
    code = "method_not_allowed"


class TooSlow(DuolaneError):
    code = "too_slow"


class Reply(Struct, frozen=True):
    """An encoded answer. gRPC and WebSocket send only its body."""

    status: int
    headers: bytes  # whole lines, which are written as they are
    body: bytes
    more: Sequence[Piece] = ()  # the rest of a large body

    @property
    def pieces(self) -> list[Piece]:
        return [self.body, *self.more]

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.more), len(self.body))


def stopping() -> NotReady:
    return NotReady("The server is stopping. Send what it has not answered to another.")


def for_the_caller(error: Exception, counts: Counter[str], id: str = "") -> DuolaneError:
    """Count an error and make it safe to send. An unexpected one is logged and masked."""
    if not isinstance(error, DuolaneError):
        log.error("Request %r failed unexpectedly.", id, exc_info=error, extra={"request_id": id})
        error = DuolaneError("The server failed unexpectedly. Its log has the details.")
    counts[error.code] += 1
    # Their frames hold the request's tensors, in a cycle that only a rare collection would free.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def grpc_status(error: DuolaneError) -> GrpcStatus:
    return _GRPC_STATUS[HTTP_STATUS[error.code]]


def _plain_error(message: str, code: str) -> dict[str, object]:
    return {"error": message, "code": code}


def error_reply(
    error: DuolaneError, fields: Callable[[str, str], dict[str, object]] = _plain_error
) -> Reply:
    """`fields` makes the body from the message and the code."""
    headers = JSON
    if isinstance(error, Unauthenticated):
        headers += b"www-authenticate: Bearer\r\n"
    if "retry_after_ms" in error.details:
        headers += b"retry-after: %d\r\n" % math.ceil(error.details["retry_after_ms"] / 1000)
    message = str(error).encode(errors="replace").decode()
    body = orjson.dumps(fields(message, error.code) | error.details)
    return Reply(HTTP_STATUS[error.code], headers, body)
