"""Errors as HTTP and gRPC answers. Only this file knows their status codes."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Annotated, TypedDict

import orjson
from msgspec import Meta, Struct

from duolane.models.errors import DuolaneError, NotReady, Unauthenticated
from duolane.server.transport.buffers import Piece

# For each code: its HTTP status, and what /docs says of it.
ERRORS: Mapping[str, tuple[int, str]] = {
    "bad_input": (400, "A parameter or the body is wrong. Mend what the message names."),
    "bad_model": (400, "The model's files cannot be read or run. The message says why."),
    "bad_config": (400, "The config is wrong, or does not suit the model."),
    "unauthenticated": (401, "No valid key came. Send `Authorization: Bearer KEY`."),
    "forbidden": (403, "The key's scope or models, the origin or a server's flag forbids it."),
    "not_found": (404, "What the request names does not exist."),
    "method_not_allowed": (405, "The path takes another method."),
    "too_slow": (408, "The body stopped arriving. Send it again."),
    "conflict": (409, "The model's state forbids it now. The message says what to do first."),
    "too_large": (413, "It is over a limit, which the message names. Send less at a time."),
    "deadline_too_tight": (
        422,
        "Even an idle server could not meet the deadline. Allow over `fastest_ms`.",
    ),
    "overloaded": (429, "The server is too busy for it now. Retry after `retry_after_ms`."),
    "rate_limited": (
        429,
        "The key is over its rate, or keeps crashing workers. Retry after `retry_after_ms`.",
    ),
    "internal": (500, "A bug. The server's log has it under the answer's X-Request-Id."),
    "not_ready": (
        503,
        "The version is loading, unloaded or failed, or the store is down. Retry later.",
    ),
    "worker_failed": (503, "The process that ran it died. Retry once: the input may be the cause."),
    "deadline_exceeded": (
        504,
        "It was admitted, but could not start in time. Retry, or allow longer.",
    ),
    "storage_full": (507, "The disk is full, and nothing was changed. Delete old versions."),
}
HTTP_STATUS: Mapping[str, int] = {code: status for code, (status, _) in ERRORS.items()}

Message = Annotated[str, Meta(description="What is wrong and what to do. Its wording may change.")]
Code = Annotated[str, Meta(description="The kind of error, for programs to act on.")]


class Figures(TypedDict, total=False):
    """The `details` of an error."""

    fastest_ms: Annotated[float, Meta(description="The least time that an idle server needs.")]
    retry_after_ms: Annotated[float, Meta(description="How long to wait before a retry.")]
    predicted_ms: Annotated[float, Meta(description="How long the request would have taken.")]


class Error(Figures):
    """The body of an answer that is not a success."""

    error: Message
    code: Code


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


def _plain_error(message: str, code: str) -> Error:
    return {"error": message, "code": code}


def error_reply(
    error: DuolaneError, fields: Callable[[str, str], Mapping[str, object]] = _plain_error
) -> Reply:
    """`fields` makes the body from the message and the code."""
    headers = JSON
    if isinstance(error, Unauthenticated):
        headers += b"www-authenticate: Bearer\r\n"
    if "retry_after_ms" in error.details:
        headers += b"retry-after: %d\r\n" % math.ceil(error.details["retry_after_ms"] / 1000)
    message = str(error).encode(errors="replace").decode()
    body = orjson.dumps({**fields(message, error.code), **error.details})
    return Reply(HTTP_STATUS[error.code], headers, body)
