"""The OpenCL engine's cache on disk, which several processes share.

programs/   binaries, by device, driver and source
pocl/       PoCL's own cache, one for each process, from which it runs the programs that we load
tuning/     the fastest option for each kind of layer, by device
"""

import hashlib
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import msgspec

PROGRAMS, TUNING = "programs", "tuning"
_ALL_POCL = "pocl"

# PoCL runs what it finds in its cache, damaged or not. So each process begins with an empty one,
# which PoCL fills from our checked binaries.
POCL = f"{_ALL_POCL}/{os.getpid()}-{uuid.uuid4().hex[:8]}"

PROGRAMS_BYTES = 256 << 20
SPARE_ENTRIES = 32  # for a process's programs that are not, or not yet, part of a stored plan
_HEADER_BYTES = 256  # of a PoCL binary, which names its place in the cache there

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Finding:
    """The tuning result for one kind of layer: the fastest option, and all that were tried."""

    best: str
    tried: frozenset[str]


Findings: TypeAlias = dict[str, Finding]  # by a layer's signature


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, "staged").write_bytes(content)
        Path(scratch, "staged").replace(path)


def encode(findings: Findings) -> bytes:
    """JSON, and its checksum on a second line."""
    text = msgspec.json.encode(findings, order="deterministic")
    return b"%s\n%s" % (text, hashlib.sha256(text).hexdigest().encode())


def decode(stored: bytes) -> Findings:
    """The findings that `encode` stored, or none if they are damaged."""
    text, _, checksum = stored.partition(b"\n")
    if checksum == hashlib.sha256(text).hexdigest().encode():
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(text, type=Findings)
    log.warning("Some tuning results are damaged. Their layers will be tuned again.")
    return {}


def read_findings(path: Path) -> Findings:
    try:
        findings = decode(path.read_bytes())
    except OSError:
        return {}
    if not findings:
        path.unlink(missing_ok=True)
    return findings


def write_findings(path: Path, findings: Findings) -> None:
    write_atomically(path, encode(findings))


def merge(several: Iterable[Findings]) -> Findings:
    """For each layer, the finding that tried the most options, whatever the order of `several`."""
    entries = [entry for findings in several for entry in findings.items()]
    entries.sort(key=lambda entry: (len(entry[1].tried), entry[1].best, sorted(entry[1].tried)))
    return dict(entries)


def forget_unchecked(cache_dir: Path) -> None:
    """Remove the PoCL caches that earlier processes left. Call it while no process uses one."""
    shutil.rmtree(cache_dir / _ALL_POCL, ignore_errors=True)


def trim(cache_dir: Path) -> None:
    """Delete old programs. Every new model or input shape adds one, of up to a few MiB."""
    with suppress(FileNotFoundError):  # another builder is trimming too
        room_bytes = PROGRAMS_BYTES
        for path in _newest_first(cache_dir.glob(f"{PROGRAMS}/*")):
            if (room_bytes := room_bytes - path.stat().st_size) < 0:
                _remove(path)
    with suppress(FileNotFoundError):
        _trim_pocl(cache_dir)


def _trim_pocl(cache_dir: Path) -> None:
    """Delete ended processes' caches, and running ones' old entries that no stored plan uses.

    A running worker may reopen a kernel's file at any time, so the entries of plans must stay.
    """
    older = []
    for folder in cache_dir.glob(f"{_ALL_POCL}/*"):
        if Path("/proc", folder.name.partition("-")[0]).exists():
            older += _newest_first(folder.glob("*/*"))[SPARE_ENTRIES:]
        else:
            _remove(folder)
    if older:
        headers = b"".join(map(_header, cache_dir.rglob("program.bin")))
        for path in older:
            if f"{path.parent.name}/{path.name}".encode() not in headers:
                _remove(path)


def _header(binary: Path) -> bytes:
    with binary.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: -path.stat().st_mtime)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
