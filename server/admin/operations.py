"""What operators look at: metrics and devices."""

from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from duolane.backends.catalog import Inventory
from duolane.models.errors import Forbidden
from duolane.server.protocols.dependencies import (
    TheSettings,
    provided,
)
from duolane.server.protocols.permissions import Caller, needs
from duolane.server.telemetry.metrics import Metrics

router = APIRouter()


class DeviceDescription(BaseModel):
    """A device that an engine has found."""

    backend: str = Field(description="The engine.")
    name: str = Field(description="The device's own name.")
    kind: str = Field(description="Such as `cpu` or `gpu`.")
    driver: str = Field(description="Its driver and that driver's version.")
    hardware: str = Field(description="Devices with the same value are one piece of hardware.")
    used: bool = Field(description="Whether a lane runs on it.")


class Devices(BaseModel):
    """The devices of this replica."""

    devices: list[DeviceDescription] = Field(
        description="Those that are used, and those that are not."
    )
    notes: list[str] = Field(description="Why a device or an engine is not used.")


@router.get("/metrics", response_class=PlainTextResponse)
@needs("metrics", unless=lambda settings: settings.public_metrics)
async def metrics(
    caller: Caller,
    counted: Annotated[Metrics, provided(Metrics)],
    settings: TheSettings,
) -> Response:
    """In Prometheus's text format. The key must be for all models."""
    if not settings.public_metrics and caller.models is not None:
        raise Forbidden("The metrics name every model, and this key is for only some.")
    return Response(await counted.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/devices")
async def devices(inventory: Annotated[Inventory, provided(Inventory)]) -> Devices:
    """What the engines have found, and which of it they use."""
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
