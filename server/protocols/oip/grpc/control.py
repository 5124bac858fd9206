"""Every method but inference and loading. Each answers with what its HTTP route would."""

from asyncio import shield
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.json_format import ParseDict

from duolane.models.errors import NotFound
from duolane.server.auth.grant import Grant
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.protocols.oip import metadata as v2_metadata
from duolane.server.protocols.oip import repository as v2_repository
from duolane.server.protocols.oip import statistics as v2_statistics
from duolane.server.protocols.oip.grpc.schema import MESSAGES
from duolane.server.protocols.permissions import Need
from duolane.server.telemetry.readiness import Readiness
from duolane.server.transport.budget import overloaded
from duolane.server.transport.http2.rpc import Rpc
from duolane.server.transport.port import PortState
from duolane.server.transport.status import stopping

HEALTH_SERVICE = "grpc.health.v1.Health"

_STATUS = {True: b"\x08\x01", False: b"\x08\x02"}  # SERVING and NOT_SERVING, in the first field

Fields = dict[str, Any]


class HealthService:
    """The standard grpc.health.v1. As in Triton, it reports on the server, whatever is named."""

    def __init__(self, port: PortState) -> None:
        self._readiness = port.readiness
        self._most_watchers = port.settings.max_connections  # watching needs no key
        self._watchers = 0

    async def check(self, rpc: Rpc) -> None:
        with rpc.hold() as hold:
            await rpc.write([_STATUS[self._readiness.is_ready]], hold, is_last=True)

    async def watch(self, rpc: Rpc) -> None:
        """The status now, and again at each change."""
        if self._watchers >= self._most_watchers:
            raise overloaded(f"There are {self._watchers} watchers already (--max-connections).")
        self._watchers += 1
        readiness, told = self._readiness, None
        try:
            while True:
                if told != readiness.is_ready:
                    told = readiness.is_ready
                    with rpc.hold() as hold:
                        await rpc.write([_STATUS[told]], hold)
                elif readiness.is_closed:
                    raise stopping()
                else:
                    await readiness.next_change()
        finally:
            self._watchers -= 1


@dataclass(frozen=True, slots=True)
class GrpcControl:
    """The objects that the control methods need."""

    readiness: Readiness
    index: VersionIndex
    reconciler: Reconciler
    control: ModelControl
    repository: v2_repository.RepositoryLoads


async def _live(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    return {"live": True}


async def _ready(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    return {"ready": server.readiness.is_ready}


async def _server_metadata(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    return (await v2_metadata.server_metadata()).model_dump()


async def _model_ready(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    try:
        entry = server.index.find(request.name, request.version or None)
    except NotFound:
        return {"ready": False}  # tritonclient would raise any error, where over HTTP it says no
    return {"ready": entry.answers}


async def _model_metadata(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    metadata = await v2_metadata.model_metadata(
        request.name, server.index, server.reconciler, request.version or None
    )
    return metadata.model_dump()


async def _model_config(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    config = await v2_metadata.model_config(
        request.name, server.reconciler, request.version or None
    )
    fields = config.model_dump(exclude_none=True)
    return {"config": ParseDict(fields, MESSAGES["Config"](), ignore_unknown_fields=True)}


async def _statistics(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    if not request.name:
        return (await v2_statistics.all_statistics(server.index, caller)).model_dump()
    statistics = await v2_statistics.model_statistics(
        request.name, server.index, server.reconciler, request.version or None
    )
    return statistics.model_dump()


async def _index(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    entries = v2_repository.list_versions(server.index, caller, request.ready)
    return {"models": [entry.model_dump() for entry in entries]}


async def _unload(server: GrpcControl, caller: Grant, request: Any) -> Fields:
    # Shielded, because a call is cancelled at its deadline, and a change must not stop halfway.
    return await shield(v2_repository.repository_unload(model_of(request) or "", server.control))


def model_of(request: Any) -> str | None:
    """The model that a request of any method is about."""
    if hasattr(request, "model_name"):
        return str(request.model_name or request.repository_name)
    return getattr(request, "name", None) or None


class Method(NamedTuple):
    answer: Callable[[GrpcControl, Grant, Any], Awaitable[Fields]]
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
