"""How a FastAPI route gets the objects that it works with: it names each in its signature."""

from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import Request

from duolane.server.auth.gate import Gate
from duolane.server.config import Settings
from duolane.server.config.data_folder import DataFolder
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler


def provided(kind: type) -> Any:
    """A dependency on the one object of this type that the application was made with."""

    async def find(request: Request) -> object:
        return request.app.state.provided[kind]

    return Depends(find)


TheSettings = Annotated[Settings, provided(Settings)]
TheFolder = Annotated[DataFolder, provided(DataFolder)]
TheGate = Annotated[Gate, provided(Gate)]
TheIndex = Annotated[VersionIndex, provided(VersionIndex)]
TheReconciler = Annotated[Reconciler, provided(Reconciler)]
TheControl = Annotated[ModelControl, provided(ModelControl)]
