"""What operators look at: metrics and devices."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from duolane.backends.catalog import Inventory
from duolane.models.errors import Forbidden
from duolane.server.protocols.dependencies import (
    TheGate,
    TheSettings,
    provided,
)
from duolane.server.protocols.permissions import needs
from duolane.server.telemetry.metrics import Metrics

router = APIRouter(tags=["Operations"])


class DeviceDescription(BaseModel):
    backend: str
    name: str
    kind: str
    driver: str
    hardware: str
    used: bool


class Devices(BaseModel):
    devices: list[DeviceDescription]
    notes: list[str]


@router.get("/metrics", response_class=PlainTextResponse)
@needs("public")
async def metrics(
    request: Request,
    gate: TheGate,
    counted: Annotated[Metrics, provided(Metrics)],
    settings: TheSettings,
) -> Response:
    """Needs a key that is for all models, unless the server has --public-metrics."""
    if not settings.public_metrics:
        grant = gate.admit(dict(request.headers.raw), "metrics")
        if grant.models is not None:
            raise Forbidden("The metrics name every model, and this key is for only some.")
    return Response(await counted.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/devices")
async def devices(inventory: Annotated[Inventory, provided(Inventory)]) -> Devices:
    surveys = inventory.kernels, inventory.sessions, inventory.boards
    return Devices(
        devices=[
            DeviceDescription(
                backend=device.backend,
                name=device.name,
                kind=device.kind,
                driver=device.driver,
                hardware=device.hardware,
                used=device in survey.chosen,
            )
            for survey in surveys
            for device in survey.found
        ],
        notes=[note for survey in surveys for note in survey.notes],
    )
