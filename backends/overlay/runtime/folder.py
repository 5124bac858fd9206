"""A built model on disk. Each file starts with the SHA-256 of a fingerprint and of the rest.

program.bin   the instructions, the packed weights and the edges, as MessagePack
engine.bin    the engine as the driver compiled it, unless the server was given a binary
"""

import hashlib
from collections.abc import Generator
from pathlib import Path

from duolane.models.errors import UnsupportedModel

PROGRAM, ENGINE = "program.bin", "engine.bin"
_CHUNK_BYTES = 2 << 20  # a few milliseconds of reading


def write_sealed(path: Path, fingerprint: str, content: bytes) -> None:
    path.write_bytes(hashlib.sha256(fingerprint.encode() + content).digest() + content)


def read_sealed(path: Path, fingerprint: str) -> Generator[None, None, bytes]:
    digest, chunks = hashlib.sha256(fingerprint.encode()), []
    try:
        with path.open("rb") as file:
            seal = file.read(digest.digest_size)
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                chunks.append(chunk)
                yield
    except OSError as error:
        raise UnsupportedModel(f"The built plan is damaged: {path.name} cannot be read.") from error
    if seal != digest.digest():
        raise UnsupportedModel(
            f"The plan's {path.name} is damaged, or was built for another device or overlay."
        )
    return b"".join(chunks)
