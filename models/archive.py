"""Unpacks an uploaded zip into staged files. An entry's name never becomes a path on disk."""

import io
import stat
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from duolane.models.errors import BadModel, TooLarge
from duolane.models.formats import other_archive
from duolane.models.registry.store.staging import StagedFile

MOST_FILES = 4096
LARGEST_DIRECTORY = 4 << 20

_ENCRYPTED, _UTF8 = 0x1, 0x800
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)
_SYSTEM_FILES = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}


class _LimitedReader(io.BufferedReader):
    """Refuses a huge directory, which `zipfile` would read at once and turn into objects."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > LARGEST_DIRECTORY:
            raise _too_many()
        return super().read(size)


def unzip(path: Path, stage: Callable[[], StagedFile], max_bytes: int) -> dict[str, StagedFile]:
    """The zip's files by name, without those that file managers add, such as .DS_Store."""
    try:
        with _LimitedReader(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            entries = _entries(archive)
            # `zipfile` never gives more of an entry than it declares.
            if sum(entry.file_size for entry in entries.values()) > max_bytes:
                raise TooLarge(f"The zip expands to over {max_bytes >> 20} MiB (--max-upload-mib).")
            return {name: _extract(archive, entry, stage()) for name, entry in entries.items()}
    except _DAMAGED as error:
        raise BadModel(f"The zip is cut short or damaged: {error!s:.200}.") from error


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries: dict[str, zipfile.ZipInfo] = {}
    for entry in archive.infolist():
        name = _name(entry)
        parts = name.split("/")
        if not parts[-1] or parts[-1].startswith("._") or _SYSTEM_FILES.intersection(parts):
            continue
        if problem := "is there twice" if name in entries else _problem(entry):
            raise BadModel(f"In the zip, {name!r:.200} {problem}.")
        entries[name] = entry
    if len(entries) > MOST_FILES:
        raise _too_many()
    has_onnx = any(name.lower().endswith(".onnx") for name in entries)
    if not has_onnx and (what := other_archive(entries)):
        raise BadModel(f"The upload is not an ONNX file: it looks like {what}.")
    return entries


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not entry.flag_bits & _UTF8:  # macOS writes UTF-8 and does not say so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")  # as PowerShell writes them


def _problem(entry: zipfile.ZipInfo) -> str | None:
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a symbolic link. Put the file itself there"
    if entry.flag_bits & _ENCRYPTED:
        return "is encrypted. Zip it without a password"
    # The other methods expand a piece without limit, or cannot be read at all.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is not compressed with plain Deflate. Zip it again, or use `duolane push`"
    return None


def _extract(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, staged: StagedFile) -> StagedFile:
    try:
        with archive.open(entry) as source:
            staged.copy_from(source)
    except _DAMAGED as error:
        raise BadModel(
            f"The zip is cut short or damaged at {_name(entry)!r:.200}: {error!s:.200}."
        ) from error
    return staged


def _too_many() -> TooLarge:
    return TooLarge(f"The zip has more than {MOST_FILES} files. Send fewer.")
