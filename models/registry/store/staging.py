"""A temporary file that holds an upload until it is stored."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import IO, Self

from duolane.models.registry.store.disk import PIECE_BYTES, reporting_a_full_disk


class StagedFile:
    """A file that is hashed as it is written, and removed when its `with` block ends."""

    def __init__(self, folder: Path) -> None:
        with reporting_a_full_disk():
            self._descriptor, name = tempfile.mkstemp(dir=folder)
        self.path = Path(name)
        self.size = 0
        self._is_open = True
        self._hash = hashlib.sha256()

    def write(self, piece: bytes | memoryview) -> None:
        self._hash.update(piece)
        self.size += len(piece)
        rest = memoryview(piece)
        with reporting_a_full_disk():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def copy_from(self, source: IO[bytes]) -> None:
        while piece := source.read(PIECE_BYTES):
            self.write(piece)
        self.close()

    def close(self) -> None:
        """End the writing. An upload may have more files than a process can keep open."""
        if self._is_open:
            self._is_open = False
            os.close(self._descriptor)

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.path.unlink()
