"""Making, following and removing a version's INT8 or FP16 variant."""

import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from duolane.models.errors import BadInput
from duolane.models.quantize.report import Floor, Order, Precision
from duolane.models.registry.store.disk import reporting_a_full_disk
from duolane.models.registry.store.staging import StagedFile
from duolane.server.admin.description import Describer, TheDescriber, VariantDescription
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.deployments.versions.variants import Variants, no_variant
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import (
    TheFolder,
    TheIndex,
    TheReconciler,
    TheSettings,
    provided,
)
from duolane.server.transport.multipart import MultipartReader, Write, boundary_of
from duolane.server.transport.status import ACCEPTED
from duolane.server.transport.upload_body import closed_in_a_thread, receive_body

router = APIRouter()

DEFAULT_VERSION = "/models/{name}/quantize"
ONE_VERSION = "/models/{name}/versions/{version}/quantize"
FIELD = "samples"
TheVariants = Annotated[Variants, provided(Variants)]


class Which(BaseModel):
    model_config = ConfigDict(extra="forbid")

    precision: Precision = Field(
        default="int8", description="That of the variant. `fp16` needs a device that supports it."
    )


class QuantizeOptions(Which, Floor):
    wait: Literal["none", "ready"] = Field(
        default="ready",
        description="`ready` answers once the variant serves, and `none` at once with 202.",
    )


class Removed(BaseModel):
    """The variant or the job that was removed."""

    name: str = Field(description="The model.")
    version: int = Field(description="Its version.")
    precision: Precision = Field(description="That of the variant or the job.")


_STARTED: dict[int | str, dict[str, Any]] = {
    ACCEPTED: {"model": VariantDescription, "description": "With `wait=none`: the job has begun."}
}


@router.post(DEFAULT_VERSION, responses=_STARTED, openapi_extra=openapi.SAMPLES)
@router.post(ONE_VERSION, responses=_STARTED, openapi_extra=openapi.SAMPLES)
async def quantize_a_model(
    name: str,
    options: Annotated[QuantizeOptions, Query()],
    request: Request,
    response: Response,
    settings: TheSettings,
    data: TheFolder,
    index: TheIndex,
    reconciler: TheReconciler,
    describer: TheDescriber,
    variants: TheVariants,
) -> VariantDescription:
    """Adds a variant to the version, and answers with its report once it serves.

    The samples are images, files with a text on each line, or arrays. Layers stay in float until
    `min_agreement`, `min_cosine` and `max_error` are met. With `wait=none` the answer is 202, and
    its `Location` tells the progress.

    A language model gets 8-bit weights, and a report of its next-token agreement and perplexity.
    Its texts only judge the result. Without any, a short built-in text does.
    """
    entry, precision = _version(index, name, request), options.precision
    await reconciler.warm(entry)
    needs_samples = not (variants.check(entry, precision).config.generate and precision == "int8")
    async with closed_in_a_thread() as files:
        with reporting_a_full_disk():
            folder = Path(files.enter_context(tempfile.TemporaryDirectory(dir=data.staging)))
        samples = await _receive(request, folder, settings.max_upload_mib << 20)
        if needs_samples and not any(path.stat().st_size for _, path in samples):
            raise BadInput(
                "No samples came. Send a zip of images, a file with a text on each line, or a "
                ".npz, as in -F samples=@photos.zip."
            )
        floor = Floor(**options.model_dump(include=set(Floor.model_fields)))
        variants.start(entry, Order(precision, floor, folder, samples), files)
    path = ONE_VERSION.format(name=name, version=entry.version.number)
    response.headers["location"] = f"{path}?precision={precision}"
    if options.wait == "none":
        response.status_code = ACCEPTED
    else:
        await variants.finish(entry, precision)
    return _describe(describer, entry, precision)


@router.get(DEFAULT_VERSION)
@router.get(ONE_VERSION)
async def describe_a_variant(
    name: str,
    which: Annotated[Which, Query()],
    request: Request,
    index: TheIndex,
    describer: TheDescriber,
) -> VariantDescription:
    """The progress of its job, or its report."""
    return _describe(describer, _version(index, name, request), which.precision)


@router.delete(DEFAULT_VERSION)
@router.delete(ONE_VERSION)
async def remove_a_variant(
    name: str,
    which: Annotated[Which, Query()],
    request: Request,
    index: TheIndex,
    variants: TheVariants,
) -> Removed:
    """Cancels the job if one is running. Otherwise removes the variant."""
    entry = _version(index, name, request)
    await variants.remove(entry, which.precision)
    return Removed(name=name, version=entry.version.number, precision=which.precision)


@router.delete(f"{DEFAULT_VERSION}/job")
@router.delete(f"{ONE_VERSION}/job")
async def cancel_quantizing(
    name: str,
    which: Annotated[Which, Query()],
    request: Request,
    index: TheIndex,
    variants: TheVariants,
) -> Removed:
    """Cancels the running job, or forgets the failed one. It never removes a variant.

    It needs a job, as from quantizing with `wait=none`, and answers 404 without one.
    """
    entry = _version(index, name, request)
    await variants.cancel(entry, which.precision)
    return Removed(name=name, version=entry.version.number, precision=which.precision)


def _version(index: VersionIndex, name: str, request: Request) -> VersionEntry:
    return index.find(name, request.path_params.get("version"))


def _describe(describer: Describer, entry: VersionEntry, precision: str) -> VariantDescription:
    if described := describer.describe(entry).variants.get(precision):
        return described
    raise no_variant(entry, precision)


async def _receive(request: Request, folder: Path, max_bytes: int) -> list[tuple[str, Path]]:
    """The files in the field `samples`, with their names. Any other body is one such file."""
    files: list[tuple[str, StagedFile]] = []

    def open_part(field: str) -> Write:
        if field != FIELD:
            raise BadInput(
                f"The field {field!r:.40} is unknown. Send `{FIELD}`, and options in the query."
            )
        if files:
            files[-1][1].close()
        files.append((reader.filename if reader else "", StagedFile(folder)))
        return files[-1][1].write

    boundary = boundary_of(request.headers.get("content-type", "").encode("latin-1"))
    reader = MultipartReader(boundary, open_part) if boundary else None
    try:
        write = reader.write if reader else open_part(FIELD)
        await receive_body(request, write, max_bytes)
    finally:
        if files:
            files[-1][1].close()
    if not any(name or file.size for name, file in files):  # as a form that was left blank
        return []
    if reader:
        reader.finish()
    return [(name or FIELD, file.path) for name, file in files]
