"""Every method but inference. Each answers with what its HTTP route would."""

from asyncio import shield
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from duolane.models.errors import NotFound
from duolane.server.api import v2_metadata, v2_repository, v2_statistics
from duolane.server.api.context import Context
from duolane.server.api.v2_grpc.schema import values_of

Fields = dict[str, Any]


async def _live(server: Context, request: Any) -> Fields:
    return {"live": True}


async def _ready(server: Context, request: Any) -> Fields:
    return {"ready": server.is_ready}


async def _server_metadata(server: Context, request: Any) -> Fields:
    return (await v2_metadata.server_metadata()).model_dump()


async def _model_ready(server: Context, request: Any) -> Fields:
    try:
        served = server.lifecycle.find(request.name, request.version or None)
    except NotFound:
        return {"ready": False}  # tritonclient would raise any error, where over HTTP it says no
    return {"ready": served.state == "ready"}


async def _model_metadata(server: Context, request: Any) -> Fields:
    metadata = await v2_metadata.model_metadata(request.name, server, request.version or None)
    return metadata.model_dump()


async def _model_config(server: Context, request: Any) -> Fields:
    config = await v2_metadata.model_config(request.name, server, request.version or None)
    return {"config": config.model_dump()}


async def _statistics(server: Context, request: Any) -> Fields:
    if not request.name:
        return (await v2_statistics.all_statistics(server)).model_dump()
    statistics = await v2_statistics.model_statistics(request.name, server, request.version or None)
    return statistics.model_dump()


async def _index(server: Context, request: Any) -> Fields:
    return {"models": [entry.model_dump() for entry in v2_repository.index(server, request.ready)]}


async def _load(server: Context, request: Any) -> Fields:
    # Shielded, because gRPC cancels a call at its deadline, and a change must not stop halfway.
    await shield(v2_repository.load(server, _model_name(request), values_of(request.parameters)))
    return {}


async def _unload(server: Context, request: Any) -> Fields:
    return await shield(v2_repository.unload_a_model(_model_name(request), server))


def _model_name(request: Any) -> str:
    return str(request.model_name or request.repository_name)


METHODS: Mapping[str, Callable[[Context, Any], Awaitable[Fields]]] = {
    "ServerLive": _live,
    "ServerReady": _ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _statistics,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}
