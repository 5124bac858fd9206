"""Uploading, describing and deleting models."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict

from duolane.models.config import parse_config
from duolane.models.errors import Forbidden, NotFound
from duolane.models.names import check_name
from duolane.server.admin.description import Description
from duolane.server.deployments.versions.variants import no_variant
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import Server
from duolane.server.protocols.permissions import Caller, needs
from duolane.server.transport.status import ACCEPTED, CREATED, OK
from duolane.server.transport.upload_body import receive_text, receive_upload

router = APIRouter(tags=["Models"])

ONE_VERSION = "/models/{name}/versions/{version}"
_BYTES = "application/octet-stream"


class UploadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    wait: Literal["none", "ready", "tuned"] = "ready"
    activate: bool = True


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

    Without a config, the newest version's is kept. With `wait=none` the answer is 202, and its
    `Location` tells how loading goes. `activate=false` stages the version without traffic.
    """
    check_name(name)
    waits = options.wait != "none"
    limit = server.settings.max_upload_mib << 20
    async with receive_upload(request, server.staging, limit) as bundle:
        served, is_new = await server.lifecycle.upload(name, bundle, options.activate, waits)
    if options.wait == "tuned" and served.deployment:
        await server.upkeep.tune_now(served.deployment.model)
    if is_new:
        response.status_code = CREATED if waits else ACCEPTED
    else:
        response.status_code = ACCEPTED if served.state == "loading" else OK
    response.headers["location"] = ONE_VERSION.format(name=name, version=served.version.number)
    return server.describe(served)


@router.patch("/models/{name}/config", status_code=CREATED, openapi_extra=openapi.CONFIG)
async def change_the_config(
    name: str, request: Request, response: Response, server: Server
) -> Description:
    """Makes a new version with the same file. Keys that are left out stay; null resets one."""
    body = await receive_text(request, "config")
    served, is_new = await server.lifecycle.reconfigure(name, lambda old: parse_config(body, old))
    response.status_code = CREATED if is_new else OK
    return server.describe(served)


@router.get("/models")
async def list_models(server: Server, caller: Caller) -> ModelList:
    """The version of each model that takes requests naming none."""
    names = sorted(filter(caller.sees, server.lifecycle.models))
    return ModelList(models=[server.describe(server.lifecycle.find(name)) for name in names])


@router.get("/models/{name}")
async def describe_a_model(name: str, server: Server) -> Description:
    return server.describe(server.lifecycle.find(name))


@router.get(ONE_VERSION)
async def describe_a_version(name: str, version: str, server: Server) -> Description:
    await server.lifecycle.open(served := server.lifecycle.find(name, version))
    return server.describe(served)


@router.get("/models/{name}/file", response_class=FileResponse)
@needs("admin")
async def download_a_model(name: str, server: Server, precision: str | None = None) -> FileResponse:
    return await _file(server, name, None, precision)


@router.get(f"{ONE_VERSION}/file", response_class=FileResponse)
@needs("admin")
async def download_a_version(
    name: str, version: str, server: Server, precision: str | None = None
) -> FileResponse:
    return await _file(server, name, version, precision)


@router.get(f"{ONE_VERSION}/files/{{file:path}}", response_class=FileResponse)
@needs("admin")
async def download_a_file_beside_the_model(
    name: str, version: str, file: str, server: Server
) -> FileResponse:
    _check_downloads(server)
    companions = server.lifecycle.find(name, version).version.contents.companions
    if file not in companions:
        raise NotFound(f"The version has no file {file!r:.200}. Its description lists them.")
    return FileResponse(await server.lifecycle.file(companions[file]), media_type=_BYTES)


@router.post("/models/{name}/unload")
@router.post(f"{ONE_VERSION}/unload", include_in_schema=False)
async def unload_a_model(name: str, server: Server, version: str | None = None) -> Description:
    """Frees the memory of one version or all, and keeps them stored."""
    await server.lifecycle.unload(name, version)
    return server.describe(server.lifecycle.find(name, version))


@router.post("/models/{name}/load")
@router.post(f"{ONE_VERSION}/load", include_in_schema=False)
async def load_a_model(name: str, server: Server, version: str | None = None) -> Description:
    """Loads what is unloaded or has failed."""
    await server.lifecycle.load(name, version)
    return server.describe(server.lifecycle.find(name, version))


@router.delete("/models/{name}")
async def delete_a_model(name: str, server: Server) -> Deleted:
    """Requests under way finish first. Version numbers are never used again."""
    return Deleted(name=name, deleted=await server.lifecycle.delete(name))


@router.delete(ONE_VERSION)
async def delete_a_version(name: str, version: str, server: Server) -> Deleted:
    """Answers 409 if an alias names it."""
    return Deleted(name=name, deleted=await server.lifecycle.delete(name, version))


def _check_downloads(server: Server) -> None:
    if server.settings.no_downloads:
        raise Forbidden("This server gives out no model's files (--no-downloads).")


async def _file(
    server: Server, name: str, version: str | None, precision: str | None
) -> FileResponse:
    _check_downloads(server)
    served = server.lifecycle.find(name, version)
    if precision in served.variants:
        path = await server.lifecycle.file(served.variants[precision].file)
        return FileResponse(path, media_type=_BYTES, filename=f"{name}.{precision}.onnx")
    await server.lifecycle.open(served)
    if precision and not (served.deployment and served.deployment.spec.precision == precision):
        raise no_variant(served, precision)
    path = await server.lifecycle.file(served.version.contents.file)
    return FileResponse(path, media_type=_BYTES, filename=f"{name}.onnx")
