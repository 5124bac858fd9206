"""Uploading in the background: starting an upload, following it and cancelling it."""

from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from duolane.models.names import check_name
from duolane.server.deployments.versions.uploads import UploadJob, UploadState
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import TheControl, TheFolder, TheSettings
from duolane.server.protocols.permissions import Caller, needs
from duolane.server.transport.status import ACCEPTED
from duolane.server.transport.upload_body import receive_upload

router = APIRouter()

ONE_UPLOAD = "/models/{name}/uploads/{id}"


class Activation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    activate: bool = Field(
        True, description="With `false` the version is staged: only requests that name it get it."
    )


class Upload(BaseModel):
    """An upload that loads in the background. It is stored and numbered only if it loads."""

    id: str = Field(description="Names it in the routes under `/models/{name}/uploads`.")
    name: str = Field(description="The model.")
    created: datetime = Field(description="When its last byte arrived.")
    activate: bool = Field(description="Whether it was sent to take traffic, or else staged.")
    state: UploadState = Field(description="One that failed or was cancelled has left nothing.")
    progress: str | None = Field(description="The step that its loading has reached.")
    version: int | None = Field(description="The version that it became, once it is ready.")
    is_new: bool | None = Field(description="`false` if the newest version was the same already.")
    reason: str | None = Field(description="Why it failed.")
    code: str | None = Field(description="The code of the error that it failed with.")

    @classmethod
    def of(cls, job: UploadJob) -> Self:
        return cls(
            id=job.id,
            name=job.name,
            created=job.created,
            activate=job.activate,
            state=job.state,
            progress=job.progress if job.state == "loading" else None,
            version=job.version,
            is_new=job.is_new,
            reason=str(job.failure) if job.failure else None,
            code=job.failure.code if job.failure else None,
        )


@router.post("/models/{name}/uploads", status_code=ACCEPTED, openapi_extra=openapi.UPLOAD)
async def upload_in_the_background(
    name: str,
    options: Annotated[Activation, Query()],
    request: Request,
    response: Response,
    settings: TheSettings,
    data: TheFolder,
    control: TheControl,
    caller: Caller,
) -> Upload:
    """Answers once the files have arrived. `Location` then tells how loading goes.

    If it fails or is cancelled, nothing is stored and no version number is used.
    """
    check_name(name)
    control.uploads.check_room()
    async with AsyncExitStack() as files:
        receiving = receive_upload(request, data.staging, settings.max_upload_mib << 20)
        bundle = await files.enter_async_context(receiving)
        add = partial(control.upload, name, bundle, options.activate, True, sees=caller.sees)
        job = control.uploads.start(name, options.activate, add, files)
    response.headers["location"] = ONE_UPLOAD.format(name=name, id=job.id)
    return Upload.of(job)


@router.get(ONE_UPLOAD)
@needs("admin")
async def describe_an_upload(name: str, id: str, control: TheControl) -> Upload:
    """Only the replica that got it knows it, for up to 10 minutes after it ends."""
    return Upload.of(control.uploads.find(name, id))


@router.post(f"{ONE_UPLOAD}/cancel")
async def cancel_an_upload(name: str, id: str, control: TheControl) -> Upload:
    """Never deletes a version: it answers 409 if the upload has become one."""
    await control.uploads.cancel(job := control.uploads.find(name, id))
    return Upload.of(job)


@router.delete(ONE_UPLOAD)
async def forget_an_upload(name: str, id: str, control: TheControl) -> Upload:
    """Takes an upload that has ended off the list. Any version that it made stays."""
    control.uploads.forget(job := control.uploads.find(name, id))
    return Upload.of(job)
