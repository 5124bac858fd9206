"""What operators look at: metrics and devices."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from duolane.server.api.context import Server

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
async def home(request: Request) -> Response:
    """A page for browsers, and the sign of life that KServe's v1 clients look for."""
    headers = {"vary": "accept"}
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse("docs", headers=headers)
    return JSONResponse({"status": "alive"}, headers=headers)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(server: Server) -> Response:
    return Response(server.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/devices")
async def devices(server: Server) -> Devices:
    surveys = server.stations.opencl, server.stations.onnx_runtime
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
