"""What operators look at: metrics and devices."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from duolane.models.errors import Forbidden
from duolane.server.dashboard import page
from duolane.server.protocols.dependencies import Server
from duolane.server.protocols.permissions import gate_of, needs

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


@router.get("/", include_in_schema=False)
@needs("public")
async def home(request: Request) -> Response:
    """A page for browsers, and the sign of life that KServe's v1 clients look for."""
    if "text/html" in request.headers.get("accept", ""):
        return page.index()
    return JSONResponse({"status": "alive"}, headers={"vary": "accept"})


@router.get("/metrics", response_class=PlainTextResponse)
@needs("public")
async def metrics(request: Request, server: Server) -> Response:
    """Needs a key that is for all models, unless the server has --public-metrics."""
    if not server.settings.public_metrics:
        grant = gate_of(request).admit(dict(request.headers.raw), "metrics")
        if grant.models is not None:
            raise Forbidden("The metrics name every model, and this key is for only some.")
    return Response(await server.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/devices")
async def devices(server: Server) -> Devices:
    surveys = server.stations.opencl, server.stations.onnx_runtime, server.stations.overlay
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
