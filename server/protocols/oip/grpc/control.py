"""Every method but inference and loading. Each answers with what its HTTP route would."""

from asyncio import shield
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict

from duolane.models.errors import NotFound
from duolane.server.auth.grant import Grant
from duolane.server.protocols.dependencies import Context
from duolane.server.protocols.oip import metadata as v2_metadata
from duolane.server.protocols.oip import repository as v2_repository
from duolane.server.protocols.oip import statistics as v2_statistics
from duolane.server.protocols.oip.grpc.schema import MESSAGES
from duolane.server.protocols.permissions import Need

Fields = dict[str, Any]


async def _live(server: Context, caller: Grant, request: Any) -> Fields:
    return {"live": True}


async def _ready(server: Context, caller: Grant, request: Any) -> Fields:
    return {"ready": server.is_ready}


async def _server_metadata(server: Context, caller: Grant, request: Any) -> Fields:
    return (await v2_metadata.server_metadata()).model_dump()


async def _model_ready(server: Context, caller: Grant, request: Any) -> Fields:
    try:
        served = server.lifecycle.find(request.name, request.version or None)
    except NotFound:
        return {"ready": False}  # tritonclient would raise any error, where over HTTP it says no
    return {"ready": served.state == "ready"}


async def _model_metadata(server: Context, caller: Grant, request: Any) -> Fields:
    metadata = await v2_metadata.model_metadata(request.name, server, request.version or None)
    return metadata.model_dump()


async def _model_config(server: Context, caller: Grant, request: Any) -> Fields:
    config = await v2_metadata.model_config(request.name, server, request.version or None)
    fields = config.model_dump(exclude_none=True)
    return {"config": ParseDict(fields, MESSAGES["Config"](), ignore_unknown_fields=True)}


async def _statistics(server: Context, caller: Grant, request: Any) -> Fields:
    if not request.name:
        return (await v2_statistics.all_statistics(server, caller)).model_dump()
    statistics = await v2_statistics.model_statistics(request.name, server, request.version or None)
    return statistics.model_dump()


async def _index(server: Context, caller: Grant, request: Any) -> Fields:
    entries = v2_repository.index(server, caller, request.ready)
    return {"models": [entry.model_dump() for entry in entries]}


async def _unload(server: Context, caller: Grant, request: Any) -> Fields:
    # Shielded, because a call is cancelled at its deadline, and a change must not stop halfway.
    return await shield(v2_repository.unload_a_model(model_of(request) or "", server))


def model_of(request: Any) -> str | None:
    """The model that a request of any method is about."""
    if hasattr(request, "model_name"):
        return str(request.model_name or request.repository_name)
    return getattr(request, "name", None) or None


class Method(NamedTuple):
    answer: Callable[[Context, Grant, Any], Awaitable[Fields]]
    needs: Need


METHODS: Mapping[str, Method] = {
    "ServerLive": Method(_live, "public"),
    "ServerReady": Method(_ready, "public"),
    "ServerMetadata": Method(_server_metadata, "infer"),
    "ModelReady": Method(_model_ready, "infer"),
    "ModelMetadata": Method(_model_metadata, "infer"),
    "ModelConfig": Method(_model_config, "infer"),
    "ModelStatistics": Method(_statistics, "infer"),
    "RepositoryIndex": Method(_index, "infer"),
    "RepositoryModelUnload": Method(_unload, "admin"),
}
