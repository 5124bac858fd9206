"""The seam between the registry and where its bytes live."""

from pathlib import Path
from typing import Protocol


class Store(Protocol):
    """Immutable values under keys such as `blobs/3f9a`, which never hold a user's text.

    A write is durable when it returns, and readers see all of it or none. Nothing is ever
    overwritten, so that a bucket can offer the same promises as a disk.
    """

    def create(self, key: str, value: bytes) -> bool:
        """False, with nothing changed, if the key exists."""

    def create_from(self, key: str, file: Path) -> bool:
        """Like `create`. The file stays the caller's to remove, but must not change any more."""

    def read(self, key: str) -> bytes: ...

    def local_path(self, key: str) -> Path:
        """The value as a file to read."""

    def keys(self, prefix: str) -> list[str]: ...

    def delete(self, key: str) -> None:
        """Does nothing if the key is absent."""
