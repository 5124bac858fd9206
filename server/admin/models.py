"""Uploading, describing and deleting models."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from duolane.models.config import parse_config
from duolane.models.errors import Forbidden, NotFound
from duolane.models.names import check_name
from duolane.server.admin.description import Description, TheDescriber
from duolane.server.admin.uploads import Activation, Upload
from duolane.server.config import Settings
from duolane.server.deployments.maintenance import Maintenance
from duolane.server.deployments.versions.variants import no_variant
from duolane.server.deployments.versions.warming import Warmer
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import (
    TheControl,
    TheFolder,
    TheIndex,
    TheReconciler,
    TheSettings,
    provided,
)
from duolane.server.protocols.permissions import Caller, needs
from duolane.server.transport.status import ACCEPTED, CREATED, OK
from duolane.server.transport.upload_body import receive_text, receive_upload

router = APIRouter()

ONE_VERSION = "/models/{name}/versions/{version}"
_BYTES = "application/octet-stream"
TheWarmer = Annotated[Warmer, provided(Warmer)]


class UploadOptions(Activation):
    wait: Literal["none", "ready", "tuned"] = Field(
        default="ready",
        description="`ready` answers once it serves, and `tuned` once its kernels are tuned too. "
        "`none` stores it at once and answers 202: if loading then fails, the version "
        "stays until you delete it.",
    )


class ModelList(BaseModel):
    """The models that the caller's key is for."""

    models: list[Description] = Field(
        description="For each model, the version that takes the most requests naming none."
    )
    uploads: list[Upload] = Field(
        description="The background uploads that run on this replica or have just ended, oldest "
        "first. Only for admins."
    )


class Deleted(BaseModel):
    """What was deleted."""

    name: str = Field(description="The model.")
    deleted: list[int] = Field(description="The numbers of its versions that are gone.")


_UNCHANGED: dict[int | str, dict[str, Any]] = {
    OK: {"model": Description, "description": "The newest version is the same, so none was made."}
}
_UPLOADED = _UNCHANGED | {
    ACCEPTED: {"model": Description, "description": "With `wait=none`: it is stored, and loading."}
}


@router.put(
    "/models/{name}", status_code=CREATED, responses=_UPLOADED, openapi_extra=openapi.UPLOAD
)
@router.post(
    "/models/{name}", status_code=CREATED, responses=_UPLOADED, openapi_extra=openapi.UPLOAD
)
async def upload_a_model(
    name: str,
    options: Annotated[UploadOptions, Query()],
    request: Request,
    response: Response,
    maintenance: Annotated[Maintenance, provided(Maintenance)],
    settings: TheSettings,
    data: TheFolder,
    control: TheControl,
    describer: TheDescriber,
    caller: Caller,
) -> Description:
    """Makes a model, or its next version, and answers once it serves. A failure changes nothing.

    Choose an ONNX file as `model`. For one to try with, use "Download a model" below.
    The keys of `config` are listed under "Change the config".
    A JSON body that is a config with a `pipeline` makes a version without a file.
    """
    check_name(name)
    waits = options.wait != "none"
    limit = settings.max_upload_mib << 20
    async with receive_upload(request, data.staging, limit) as bundle:
        entry, is_new = await control.upload(
            name, bundle, options.activate, waits, sees=caller.sees
        )
    if options.wait == "tuned" and entry.deployment and entry.deployment.own_model:
        await maintenance.tune_now(entry.deployment.model)
    if is_new:
        response.status_code = CREATED if waits else ACCEPTED
    else:
        response.status_code = ACCEPTED if entry.status == "loading" else OK
    response.headers["location"] = ONE_VERSION.format(name=name, version=entry.version.number)
    return describer.describe(entry)


@router.patch(
    "/models/{name}/config", status_code=CREATED, responses=_UNCHANGED, openapi_extra=openapi.CONFIG
)
async def change_the_config(
    name: str,
    request: Request,
    response: Response,
    control: TheControl,
    describer: TheDescriber,
    caller: Caller,
) -> Description:
    """Makes a new version with the same file. Keys that are left out stay; null resets one."""
    body = await receive_text(request, "config")
    entry, is_new = await control.reconfigure(
        name, lambda old: parse_config(body, old), caller.sees
    )
    response.status_code = CREATED if is_new else OK
    return describer.describe(entry)


@router.get("/models")
async def list_models(
    index: TheIndex, control: TheControl, describer: TheDescriber, caller: Caller
) -> ModelList:
    """The version of each model that takes requests naming none."""
    names = sorted(filter(caller.sees, index.models))
    uploads = control.uploads.all() if caller.scope == "admin" else []
    return ModelList(
        models=[describer.describe(index.find(name)) for name in names],
        uploads=[Upload.of(job) for job in uploads if caller.sees(job.name)],
    )


@router.get("/models/{name}")
async def describe_a_model(name: str, index: TheIndex, describer: TheDescriber) -> Description:
    """The version that takes the most requests naming none: its inputs, its task and its costs."""
    return describer.describe(index.find(name))


@router.get(ONE_VERSION)
async def describe_a_version(
    name: str, version: str, index: TheIndex, reconciler: TheReconciler, describer: TheDescriber
) -> Description:
    """For an alias that is split, the version with the most traffic."""
    await reconciler.open(entry := index.find(name, version))
    return describer.describe(entry)


@router.get("/models/{name}/file", response_class=FileResponse, openapi_extra=openapi.DOWNLOAD)
@router.get(f"{ONE_VERSION}/file", response_class=FileResponse, openapi_extra=openapi.DOWNLOAD)
@needs("admin")
async def download_a_model(
    name: str,
    request: Request,
    warmer: TheWarmer,
    settings: TheSettings,
    index: TheIndex,
    reconciler: TheReconciler,
    precision: Annotated[str | None, Query(description="`int8` or `fp16`, for a variant.")] = None,
) -> FileResponse:
    """Its ONNX file, or that of a quantized variant."""
    _check_downloads(settings)
    entry = index.find(name, request.path_params.get("version"))
    if entry.version.contents.config.pipeline:
        raise NotFound(f"{entry.label} is a pipeline, which has no file. See its `config`.")
    if precision in entry.variants:
        path = await warmer.file(entry.variants[precision].file)
        return FileResponse(path, media_type=_BYTES, filename=f"{name}.{precision}.onnx")
    await reconciler.open(entry)
    if precision and not (entry.deployment and entry.deployment.spec.precision == precision):
        raise no_variant(entry, precision)
    path = await warmer.file(entry.version.contents.file)
    return FileResponse(path, media_type=_BYTES, filename=f"{name}.onnx")


@router.get(
    f"{ONE_VERSION}/files/{{file:path}}",
    response_class=FileResponse,
    openapi_extra=openapi.DOWNLOAD,
)
@needs("admin")
async def download_a_file_beside_the_model(
    name: str, version: str, file: str, warmer: TheWarmer, settings: TheSettings, index: TheIndex
) -> FileResponse:
    """External data, or the tokenizer. The demo's model has neither."""
    _check_downloads(settings)
    companions = index.find(name, version).version.contents.companions
    if file not in companions:
        raise NotFound(f"The version has no file {file!r:.200}. Its description lists them.")
    return FileResponse(await warmer.file(companions[file]), media_type=_BYTES)


@router.post("/models/{name}/unload")
@router.post(f"{ONE_VERSION}/unload", include_in_schema=False)
async def unload_a_model(
    name: str,
    index: TheIndex,
    control: TheControl,
    describer: TheDescriber,
    version: str | None = None,
) -> Description:
    """Frees the memory of one version or all, and keeps them stored."""
    await control.unload(name, version)
    return describer.describe(index.find(name, version))


@router.post("/models/{name}/load")
@router.post(f"{ONE_VERSION}/load", include_in_schema=False)
async def load_a_model(
    name: str,
    index: TheIndex,
    control: TheControl,
    describer: TheDescriber,
    version: str | None = None,
) -> Description:
    """Loads what is unloaded or has failed."""
    await control.load(name, version)
    return describer.describe(index.find(name, version))


@router.delete("/models/{name}")
async def delete_a_model(name: str, control: TheControl, caller: Caller) -> Deleted:
    """Requests under way finish first. Version numbers are never used again.

    Answers 409 if a pipeline needs it.
    """
    return Deleted(name=name, deleted=await control.delete(name, sees=caller.sees))


@router.delete(ONE_VERSION)
async def delete_a_version(name: str, version: str, control: TheControl, caller: Caller) -> Deleted:
    """Answers 409 if an alias or a pipeline names it."""
    return Deleted(name=name, deleted=await control.delete(name, version, caller.sees))


def _check_downloads(settings: Settings) -> None:
    if settings.no_downloads:
        raise Forbidden("This server gives out no model's files (--no-downloads).")
