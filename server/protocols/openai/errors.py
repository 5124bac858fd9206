"""Errors in the form that the clients of these routes read."""

from duolane.models.errors import DuolaneError
from duolane.server.transport import status
from duolane.server.transport.status import HTTP_STATUS, Reply

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def error_reply(error: DuolaneError) -> Reply:
    reply = status.error_reply(error, _fields)
    if wait_ms := error.details.get("retry_after_ms"):  # which OpenAI's client prefers to seconds
        return Reply(reply.status, reply.headers + b"retry-after-ms: %d\r\n" % wait_ms, reply.body)
    return reply


def _fields(message: str, code: str) -> dict[str, object]:
    """OpenAI's clients read `error`, and Cohere's `message`."""
    kind = "server_error" if HTTP_STATUS[code] >= 500 else "invalid_request_error"
    error = {"message": message, "type": _TYPES.get(HTTP_STATUS[code], kind), "param": None}
    return {"error": error | {"code": code}, "message": message, "code": code}
