"""The FastAPI application: every route but inference, the schema, and /docs."""

import re
from typing import Any
from urllib.parse import unquote

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from duolane.models.config.problems import explain
from duolane.models.errors import BadInput, DuolaneError, NotFound
from duolane.models.names import check_name
from duolane.server.admin import aliases, operations, quantize, uploads
from duolane.server.admin import models as admin
from duolane.server.auth.gate import Gate
from duolane.server.dashboard import routes as dashboard
from duolane.server.protocols import openapi, permissions
from duolane.server.protocols.endpoints import INFERENCE, ROUTED_BY_BODY
from duolane.server.protocols.oip import metadata as v2_metadata
from duolane.server.protocols.oip import repository as v2_repository
from duolane.server.protocols.oip import statistics as v2_statistics
from duolane.server.protocols.openai import errors as openai_errors
from duolane.server.protocols.openai import models as openai_models
from duolane.server.protocols.tf import metadata as tf_metadata
from duolane.server.telemetry.metrics import Metrics
from duolane.server.transport.asgi import REQUEST_ID
from duolane.server.transport.status import (
    HTTP_STATUS,
    MethodNotAllowed,
    error_reply,
    for_the_caller,
)

_SUMMARY = "Upload an ONNX model, then send it requests that say when the answer is needed."

# A name with a slash in it matches no route, yet deserves better than a 404.
_MODEL_PATH = re.compile(r"(?:/v2|/v2/repository)?/models/((?:\.\./)*[^/]+)")


def make_control_plane(gate: Gate, *others: object) -> FastAPI:
    """Its routes find these objects by their types: see `dependencies.provided`."""
    app = FastAPIOffline(
        title="Duolane",
        summary=_SUMMARY,
        version=v2_metadata.VERSION,
        redoc_url=None,
        dependencies=[Depends(permissions.authorize)],
        responses=openapi.ERRORS,
        # Left alone, the page would send the schema's address to swagger.io.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.provided = {type(each): each for each in (gate, *others)}
    for route in app.routes:  # so far, only those of /docs
        if isinstance(route, APIRoute):
            permissions.needs("public")(route.endpoint)
    # Statistics come before metadata, which would take /v2/models/stats for a model.
    for module in (
        admin,
        uploads,
        aliases,
        quantize,
        v2_statistics,
        v2_metadata,
        v2_repository,
        openai_models,
        tf_metadata,
        operations,
        permissions,
    ):
        app.include_router(module.router)
    dashboard.mount(app)
    for kind in (DuolaneError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)

    inferred = app.openapi

    def schema() -> dict[str, Any]:
        document = inferred()
        document = document | {"paths": openapi.inference_paths() | document["paths"]}
        return openapi.with_keys(document) if gate.keys else document

    app.openapi = schema  # type: ignore[method-assign]  # FastAPI's documented way to extend it
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        name, complaint = explain(error.errors(), {"query": dict(request.query_params)})
        error = BadInput(f"The parameter {name.removeprefix('query.')!r:.40} {complaint}.")
    elif isinstance(error, HTTPException):
        error = _no_route(request, error)
    counts = request.app.state.provided[Metrics].api_errors
    make_reply = openai_errors.error_reply if _reads_openai_errors(request) else error_reply
    reply = make_reply(for_the_caller(error, counts, request.scope[REQUEST_ID]))
    headers = dict(line.split(": ") for line in reply.headers.decode().splitlines())
    return Response(reply.body, reply.status, headers)


def _reads_openai_errors(request: Request) -> bool:
    """TF Serving's clients share /v1/models/NAME with OpenAI's, and read `error` as a string."""
    path, agent = request.scope["path"], request.headers.get("user-agent", "")
    is_openai = path.startswith("/v1/") and agent.removeprefix("Async").startswith("OpenAI/")
    return is_openai or path == "/v1/models" or request.scope["raw_path"] in ROUTED_BY_BODY


def _no_route(request: Request, error: HTTPException) -> DuolaneError:
    path = request.scope["path"]
    if found := _MODEL_PATH.match(request.scope["raw_path"].decode("latin-1")):
        try:
            check_name(unquote(found[1]))
        except BadInput as bad_name:
            return bad_name
    if path.startswith("/v1/") and path.endswith((":classify", ":regress", ":explain")):
        return NotFound(f":{path.rpartition(':')[2]} is not supported. Use :predict.")
    is_inference = any(pattern.fullmatch(path) for pattern, _ in INFERENCE)
    is_inference |= request.scope["raw_path"] in ROUTED_BY_BODY
    if is_inference or error.status_code == HTTP_STATUS[MethodNotAllowed.code]:
        return MethodNotAllowed(f"{path!r:.200} does not take {request.method}. See /docs.")
    return NotFound(f"There is no route {path!r:.200}. See /docs.")
