"""Triton's repository extension: the index, and loading, uploading and unloading models."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import orjson
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from duolane.models.bundle import Bundle
from duolane.models.config import parse_config
from duolane.models.errors import BadConfig, BadInput, TooLarge
from duolane.models.importers.triton import bundle_from_triton, read_triton_config, triton_settings
from duolane.models.json_text import parse_json
from duolane.models.names import check_name
from duolane.models.registry.store.staging import StagedFile
from duolane.server.auth.grant import Grant
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.protocols import openapi
from duolane.server.protocols.dependencies import (
    TheControl,
    TheIndex,
    provided,
)
from duolane.server.protocols.oip.load_body import FILE, LoadBody, RepositoryRequest
from duolane.server.protocols.permissions import Caller, needs
from duolane.server.transport.budget import SMALL_BYTES
from duolane.server.transport.upload_body import closed_in_a_thread, receive_body, receive_text

router = APIRouter(prefix="/v2/repository")

File: TypeAlias = bytes | memoryview | StagedFile

_INVALID = "The body is not a valid repository request"
_STATES = {"ready": "READY", "loading": "LOADING"}


class IndexEntry(BaseModel):
    """One version of a model."""

    name: str = Field(description="The model.")
    version: str = Field(description="The version's number.")
    state: str = Field(description="`READY`, `LOADING` or `UNAVAILABLE`.")
    reason: str = Field(description="Why it is unavailable, or else empty.")


@dataclass(frozen=True, slots=True)
class RepositoryLoads:
    """Triton's load call, over HTTP or gRPC."""

    control: ModelControl
    staging: Path
    max_upload_mib: int

    async def load(self, name: str, parameters: Mapping[str, object], caller: Grant) -> None:
        check_name(name)
        files = {}
        for key, value in parameters.items():
            if key.startswith(FILE) and isinstance(value, File):
                files[key.removeprefix(FILE)] = value
            elif key != "config" or not isinstance(value, str):
                raise BadInput(
                    f"The parameter {key!r:.200} is unknown or of the wrong type. Send `config` "
                    f"as a string, and files such as `{FILE}1/model.onnx` as bytes."
                )
        text = str(parameters.get("config", ""))
        config = parse_json(text.encode() or b"{}", "The config", BadConfig)
        if (ensemble := read_triton_config(config)).ensemble_scheduling:
            bundle = Bundle(None, config=parse_config(orjson.dumps(ensemble.settings())))
            await self.control.upload(name, bundle, sees=caller.sees)
        elif files:
            await self._upload(name, config, files)
        elif text:
            settings = orjson.dumps(triton_settings(config))
            await self.control.reread(name)
            await self.control.reconfigure(
                name, lambda old: parse_config(settings, old), caller.sees
            )
        else:
            await self.control.load(name)

    async def _upload(self, name: str, config: object, files: Mapping[str, File]) -> None:
        limit_mib = self.max_upload_mib
        if (
            sum(len(data) for data in files.values() if not isinstance(data, StagedFile))
            > limit_mib << 20
        ):
            raise TooLarge(f"The upload is over {limit_mib} MiB (--max-upload-mib).")

        def stage(data: File) -> StagedFile:
            if isinstance(data, StagedFile):
                return data
            staged = stack.enter_context(StagedFile(self.staging))
            staged.write(data)
            staged.close()
            return staged

        async with closed_in_a_thread() as stack:
            staged = {path: await asyncio.to_thread(stage, data) for path, data in files.items()}
            bundle = await asyncio.to_thread(bundle_from_triton, config, staged)
            await self.control.upload(name, bundle)


@router.post("/index", openapi_extra=openapi.INDEX)
@needs("infer")
async def repository_index(request: Request, index: TheIndex, caller: Caller) -> list[IndexEntry]:
    """Every version of every model that the caller's key is for."""
    text = await receive_text(request, "body", SMALL_BYTES)
    return list_versions(index, caller, _parse(text).ready)


@router.post("/models/{name}/load", openapi_extra=openapi.LOAD)
async def repository_load(
    name: str,
    request: Request,
    loads: Annotated[RepositoryLoads, provided(RepositoryLoads)],
    caller: Caller,
) -> dict[str, Any]:
    """Files make a new version, and so does a config alone. With neither, undoes an unload.

    The example holds a whole model, which doubles rows of three numbers.
    """
    async with closed_in_a_thread() as stack:
        body = LoadBody(lambda: stack.enter_context(StagedFile(loads.staging)))
        await receive_body(request, body.write, loads.max_upload_mib << 20)
        await loads.load(name, await asyncio.to_thread(_parameters, body), caller)
    return {}


@router.post("/models/{name}/unload")
async def repository_unload(name: str, control: TheControl) -> dict[str, Any]:
    """Frees its memory and keeps its files. Requests under way finish first."""
    await control.unload(name)
    return {}


def list_versions(index: VersionIndex, caller: Grant, only_ready: bool) -> list[IndexEntry]:
    return [
        IndexEntry(
            name=name,
            version=str(number),
            state=_STATES.get(entry.status, "UNAVAILABLE"),
            reason="" if entry.status in _STATES else entry.failure or entry.status,
        )
        for name, versions in sorted(index.models.items())
        if caller.sees(name)
        for number, entry in versions.items()
        if entry.status == "ready" or not only_ready
    ]


def _parse(text: bytes) -> RepositoryRequest:
    try:
        return msgspec.convert(parse_json(text or b"{}", f"{_INVALID}: it"), RepositoryRequest)
    except msgspec.ValidationError as error:
        raise BadInput(f"{_INVALID}: {error}.") from error


def _parameters(body: LoadBody) -> dict[str, object]:
    return {
        key: body.files[int(value)] if key.startswith(FILE) and isinstance(value, str) else value
        for key, value in (_parse(body.finish()).parameters or {}).items()
    }
