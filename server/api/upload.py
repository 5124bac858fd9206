"""An upload's body, streamed to disk."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from duolane.models.errors import BadInput, BadModel, TooLarge
from duolane.models.store.staging import StagedFile
from duolane.server.api.multipart import MultipartReader, Write, boundary_of

FIELDS = ("model", "config", "samples")
LARGEST_CONFIG = 16 << 20


@dataclass(frozen=True, slots=True)
class Upload:
    model: StagedFile
    config: bytes | None
    samples: StagedFile | None


async def receive_upload(
    request: Request, staging: Path, max_bytes: int, stack: ExitStack
) -> Upload:
    """The staged files last as long as `stack`."""
    files: dict[str, StagedFile] = {}

    def open_part(name: str) -> Write:
        if name not in FIELDS or name in files:
            problem = "is given twice" if name in files else "is unknown"
            raise BadInput(f"The field {name!r:.40} {problem}. Fields: {', '.join(FIELDS)}.")
        files[name] = stack.enter_context(StagedFile(staging))
        return files[name].write

    boundary = boundary_of(request.headers.get("content-type", "").encode("latin-1"))
    reader = MultipartReader(boundary, open_part) if boundary else None
    write = reader.write if reader else open_part("model")
    too_large = TooLarge(f"The upload is over {max_bytes >> 20} MiB (--max-upload-mib).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size = 0
    try:
        async for piece in request.stream():
            size += len(piece)
            if size > max_bytes:
                raise too_large
            await asyncio.to_thread(write, piece)  # a stalling disk must not stall requests
    except ClientDisconnect as error:
        raise BadInput("The upload was cut short.") from error
    if reader:
        reader.finish()
    if "model" not in files:
        raise BadModel("The field `model` is missing. Send it as in -F model=@model.onnx.")
    # A form sends the fields that were left blank, too.
    config, samples = (file if (file := files.get(n)) and file.size else None for n in FIELDS[1:])
    if config and config.size > LARGEST_CONFIG:
        raise TooLarge(f"The config is over {LARGEST_CONFIG >> 20} MiB.")
    return Upload(files["model"], config.path.read_bytes() if config else None, samples)
