"""Uploading, describing and deleting models."""

from contextlib import ExitStack
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict

from duolane.models.config import parse_config
from duolane.models.errors import TooLarge
from duolane.models.registry import check_name
from duolane.server.api import openapi
from duolane.server.api.context import Server
from duolane.server.api.description import Description
from duolane.server.api.status import CREATED, OK
from duolane.server.api.upload import LARGEST_CONFIG, receive_upload

router = APIRouter(tags=["Models"])

ONE_VERSION = "/models/{name}/versions/{version}"


class UploadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    wait: Literal["ready", "tuned"] = "ready"


class ModelList(BaseModel):
    models: list[Description]


class Deleted(BaseModel):
    name: str
    deleted: list[int]


@router.put("/models/{name}", status_code=CREATED, openapi_extra=openapi.UPLOAD)
@router.post("/models/{name}", status_code=CREATED, openapi_extra=openapi.UPLOAD)
async def upload_a_model(
    name: str,
    options: Annotated[UploadOptions, Query()],
    request: Request,
    response: Response,
    server: Server,
) -> Description:
    """Answers 201 once both lanes are warm, or 200 if the newest version is the same.

    Without a config, the newest version's is kept.
    """
    check_name(name)
    with ExitStack() as stack:
        limit = server.settings.max_upload_mib << 20
        upload = await receive_upload(request, server.staging, limit, stack)
        config = parse_config(upload.config) if upload.config else None
        served, is_new = await server.lifecycle.upload(name, upload.model, config, upload.samples)
    if options.wait == "tuned":
        await server.lifecycle.tune_now(served)
    response.status_code = CREATED if is_new else OK
    return server.describe(served)


@router.patch("/models/{name}/config", status_code=CREATED, openapi_extra=openapi.CONFIG)
async def change_the_config(
    name: str, request: Request, response: Response, server: Server
) -> Description:
    """Makes a new version with the same file. Keys that are left out stay; null resets one."""
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > LARGEST_CONFIG:
            raise TooLarge(f"The config is over {LARGEST_CONFIG >> 20} MiB.")
    served, is_new = await server.lifecycle.reconfigure(name, lambda old: parse_config(body, old))
    response.status_code = CREATED if is_new else OK
    return server.describe(served)


@router.get("/models")
async def list_models(server: Server) -> ModelList:
    """The version of each model that takes requests naming none."""
    lifecycle = server.lifecycle
    return ModelList(models=[server.describe(lifecycle.find(n)) for n in sorted(lifecycle.models)])


@router.get("/models/{name}")
async def describe_a_model(name: str, server: Server) -> Description:
    return server.describe(server.lifecycle.find(name))


@router.get(ONE_VERSION)
async def describe_a_version(name: str, version: str, server: Server) -> Description:
    return server.describe(server.lifecycle.find(name, version))


@router.get("/models/{name}/file", response_class=FileResponse)
async def download_a_model(name: str, server: Server) -> FileResponse:
    return _file(server, name, None)


@router.get(f"{ONE_VERSION}/file", response_class=FileResponse)
async def download_a_version(name: str, version: str, server: Server) -> FileResponse:
    return _file(server, name, version)


@router.delete("/models/{name}")
async def delete_a_model(name: str, server: Server) -> Deleted:
    """Requests under way finish first. Version numbers are never used again."""
    return Deleted(name=name, deleted=await server.lifecycle.delete(name))


@router.delete(ONE_VERSION)
async def delete_a_version(name: str, version: str, server: Server) -> Deleted:
    return Deleted(name=name, deleted=await server.lifecycle.delete(name, version))


def _file(server: Server, name: str, version: str | None) -> FileResponse:
    path = server.registry.path(server.lifecycle.find(name, version).version.contents.file)
    return FileResponse(path, media_type="application/octet-stream", filename=f"{name}.onnx")
