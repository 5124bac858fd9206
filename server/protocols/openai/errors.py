"""Errors in the form that the clients of these routes read."""

from typing import Annotated, TypedDict

from msgspec import Meta

from duolane.models.errors import DuolaneError
from duolane.server.transport import status
from duolane.server.transport.status import HTTP_STATUS, Code, Figures, Message, Reply

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class OpenAiCause(TypedDict):
    """An error as OpenAI's clients read it."""

    message: Message
    type: Annotated[str, Meta(description="OpenAI's name for this kind of error.")]
    param: Annotated[str | None, Meta(description="Always null: the message names the field.")]
    code: Code


class OpenAiError(Figures):
    """An error on the routes of OpenAI and Cohere."""

    error: Annotated[OpenAiCause, Meta(description="For OpenAI's clients.")]
    message: Message
    code: Code


def error_reply(error: DuolaneError) -> Reply:
    reply = status.error_reply(error, _fields)
    if wait_ms := error.details.get("retry_after_ms"):  # which OpenAI's client prefers to seconds
        return Reply(reply.status, reply.headers + b"retry-after-ms: %d\r\n" % wait_ms, reply.body)
    return reply


def _fields(message: str, code: str) -> OpenAiError:
    """OpenAI's clients read `error`, and Cohere's `message`."""
    kind = "server_error" if HTTP_STATUS[code] >= 500 else "invalid_request_error"
    kind = _TYPES.get(HTTP_STATUS[code], kind)
    cause: OpenAiCause = {"message": message, "type": kind, "param": None, "code": code}
    return {"error": cause, "message": message, "code": code}
