"""Noticing damage to the files that engines read: stored ones, and those that jobs have left."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from duolane.models.errors import Damaged

_CHECKSUMS = "checksums.json"
_PIECE_BYTES = 1 << 20


def seal(folder: Path) -> None:
    """Record the checksums of what a job has left."""
    files = (path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    (folder / _CHECKSUMS).write_bytes(msgspec.json.encode(checksums))


def verify(source: Path) -> Iterator[None]:
    """Check a stored file, or all that a job left beside `source`. Raises Damaged.

    It yields after each piece, so that a worker can serve in between.
    """
    if (source.parent / _CHECKSUMS).exists():
        yield from verify_folder(source.parent)
        return
    digest = hashlib.sha256()
    with suppress(FileNotFoundError, IsADirectoryError):
        for piece in _pieces(source):
            digest.update(piece)
            yield
    if digest.hexdigest() != source.name:
        raise Damaged(f"The model's file {source.name[:12]}... is damaged or missing.")


def verify_folder(folder: Path) -> Iterator[None]:
    """Check a sealed folder. It is not synced to disk, so even a power cut can damage it."""
    name = _CHECKSUMS
    try:
        checksums = msgspec.json.decode((folder / name).read_bytes(), type=dict[str, int])
        for name, expected in checksums.items():
            checksum = 0
            for piece in _pieces(folder / name):
                checksum = zlib.crc32(piece, checksum)
                yield
            if checksum != expected:
                raise ValueError("another checksum")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Damaged(f"The model's cached file {name!r} is damaged or missing.") from error


def _checksum(path: Path) -> int:
    checksum = 0
    for piece in _pieces(path):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
