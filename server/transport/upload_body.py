"""An upload's body, streamed to disk and sorted into a bundle."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from duolane.models.archive import unzip
from duolane.models.bundle import (
    LARGEST_CONFIG,
    MODEL,
    TOKENIZER,
    Bundle,
    check_file_name,
    gather,
    pipeline_bundle,
    read_text,
)
from duolane.models.errors import BadInput, BadModel, TooLarge
from duolane.models.formats import ZIP_MAGIC
from duolane.models.library import SETTINGS_FILES
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.staging import StagedFile
from duolane.server.transport.multipart import MultipartReader, Write, boundary_of

FIELDS = ("model", "data", "config", "labels", "tokenizer", "samples")


async def receive_text(request: Request, what: str, max_bytes: int = LARGEST_CONFIG) -> bytes:
    too_large = TooLarge(f"The {what} is over {max_bytes >> 10} KiB.")
    return b"".join([piece async for piece in _pieces(request, max_bytes, too_large)])


async def receive_body(request: Request, write: Write, max_bytes: int) -> None:
    too_large = TooLarge(f"The upload is over {max_bytes >> 20} MiB (--max-upload-mib).")
    async for piece in _pieces(request, max_bytes, too_large):
        await asyncio.to_thread(write, piece)  # a slow disk must not stall requests


async def _pieces(request: Request, max_bytes: int, too_large: TooLarge) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    try:
        async for piece in request.stream():
            size += len(piece)
            if size > max_bytes:
                raise too_large
            yield piece
    except ClientDisconnect as error:
        raise BadInput("The body was cut short.") from error


@asynccontextmanager
async def closed_in_a_thread() -> AsyncIterator[ExitStack]:
    """For staged files: removing gigabytes takes a while."""
    stack = ExitStack()
    try:
        yield stack
    finally:
        await asyncio.to_thread(stack.close)


@asynccontextmanager
async def receive_upload(request: Request, staging: Path, max_bytes: int) -> AsyncIterator[Bundle]:
    async with closed_in_a_thread() as stack:
        boundary = boundary_of(request.headers.get("content-type", "").encode("latin-1"))
        form = _Form(boundary, staging, stack)
        await receive_body(request, form.write, max_bytes)
        yield await asyncio.to_thread(form.finish, max_bytes)


class _Form:
    """The fields of a multipart body. Any other body is the field `model`."""

    def __init__(self, boundary: bytes | None, staging: Path, stack: ExitStack) -> None:
        self._staging = staging
        self._stack = stack
        self._fields: dict[str, StagedFile] = {}
        self._data: dict[str, StagedFile] = {}
        self._filenames: dict[str, str] = {}
        self._last: StagedFile | None = None
        self._reader = MultipartReader(boundary, self._open) if boundary else None
        self.write: Write = self._reader.write if self._reader else self._open("model")

    def finish(self, max_bytes: int) -> Bundle:
        if self._reader:
            self._reader.finish()
        if pipeline := self._pipeline():
            return pipeline
        if "model" not in self._fields:
            raise BadModel("The field `model` is missing. Send it as in -F model=@model.onnx.")
        model = self._fields["model"]
        with model.path.open("rb") as start:
            is_zip = start.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        if is_zip:
            bundle = gather(unzip(model.path, self._stage, max_bytes))
        elif self._data.keys().isdisjoint(SETTINGS_FILES):
            bundle = Bundle(model)
        else:  # the files of a library's folder, one by one
            bundle = gather(self._data | {MODEL: model}, MODEL)

        # A form sends the fields that were left blank, too, but with no file name.
        for name, filename in self._filenames.items():
            if filename and not self._fields[name].size:
                raise BadInput(f"The {name} file, {filename!r:.200}, is empty.")
        fields = {name: file for name, file in self._fields.items() if file.size}
        companions = dict(bundle.companions)
        companions |= {check_file_name(n): file for n, file in self._data.items() if file.size}
        if "tokenizer" in fields:
            companions[TOKENIZER] = fields["tokenizer"]
        if "config" in fields:
            bundle = bundle.with_config(read_text(fields["config"], "config"))
        if "labels" in fields:
            labels = parse_labels(read_text(fields["labels"], "labels file"))
            bundle = replace(bundle, labels=labels)
        return replace(bundle, companions=companions, samples=fields.get("samples"))

    def _pipeline(self) -> Bundle | None:
        """A pipeline is a config alone: the whole body, or a form's only field."""
        sent = [(name, file) for name, file in self._fields.items() if file.size]
        if len(sent) != 1 or sent[0][0] not in ("model", "config") or self._data:
            return None
        return pipeline_bundle(sent[0][1])

    def _open(self, field: str) -> Write:
        if field not in FIELDS:
            raise BadInput(f"The field {field!r:.40} is unknown. Fields: {', '.join(FIELDS)}.")
        files, name = self._fields, field
        if field == "data" and self._reader:
            files, name = self._data, self._reader.filename
        elif field != "model" and self._reader:
            self._filenames[field] = self._reader.filename
        if name in files:
            raise BadInput(f"{name!r:.200} is given twice. External data goes in `data` fields.")
        files[name] = self._stage()
        return files[name].write

    def _stage(self) -> StagedFile:
        if self._last:
            self._last.close()
        self._last = self._stack.enter_context(StagedFile(self._staging))
        return self._last
