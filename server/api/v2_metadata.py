"""The Open Inference Protocol's health and metadata."""

from importlib import metadata

from fastapi import APIRouter, Response
from pydantic import BaseModel

from duolane.models.errors import NotReady
from duolane.server.api.context import Server
from duolane.server.api.description import TensorDescription
from duolane.server.api.status import HTTP_STATUS, OK

router = APIRouter(tags=["Open Inference Protocol"])

VERSION = metadata.version("duolane")


class Health(BaseModel):
    live: bool = True
    ready: bool


class ServerMetadata(BaseModel):
    name: str = "duolane"
    version: str = VERSION
    extensions: list[str] = ["binary_tensor_data", "schedule_policy", "parameters"]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str = "onnxruntime_onnx"
    inputs: list[TensorDescription]
    outputs: list[TensorDescription]


class ModelReady(BaseModel):
    name: str
    ready: bool


@router.get("/v2/health/live")
async def live(server: Server) -> Health:
    return Health(ready=server.is_ready)


@router.get("/v2/health/ready")
async def ready(response: Response, server: Server) -> Health:
    """Ready once every stored model is warm or has failed. Overload never clears it."""
    response.status_code = _status(server.is_ready)
    return Health(ready=server.is_ready)


@router.get("/v2")
@router.get("/v2/", include_in_schema=False)
async def server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/v2/models/{name}")
@router.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
async def model_metadata(name: str, server: Server, version: str | None = None) -> ModelMetadata:
    _, deployment = server.lifecycle.ready(name, version)
    return ModelMetadata(
        name=name,
        versions=[str(number) for number in server.lifecycle.models[name]],
        inputs=[TensorDescription.of(tensor) for tensor in deployment.spec.inputs],
        outputs=[TensorDescription.of(tensor) for tensor in deployment.spec.outputs],
    )


@router.get("/v2/models/{name}/ready")
@router.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
async def model_ready(
    name: str, response: Response, server: Server, version: str | None = None
) -> ModelReady:
    is_ready = server.lifecycle.find(name, version).state == "ready"
    response.status_code = _status(is_ready)
    return ModelReady(name=name, ready=is_ready)


def _status(is_ready: bool) -> int:
    return OK if is_ready else HTTP_STATUS[NotReady.code]
