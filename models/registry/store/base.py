"""The interface of a key-value store, which a folder and an S3 bucket both implement."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from duolane.models.errors import NotReady


class StoreUnavailable(NotReady):
    """Trying again later may work. `why` is for the operator, so it may name addresses."""

    def __init__(self, problem: str, detail: str = "") -> None:
        super().__init__(
            f"The shared store {problem}, so this cannot be done just now. Loaded models keep "
            "serving. Try again later."
        )
        self.problem = problem
        self.why = f"The store {problem}. {detail}".strip()


class Entry(NamedTuple):
    size: int
    written_s: float  # since the epoch, by the store's own clock
    tag: str = ""  # with the other two, it tells a key's values apart


class Store(Protocol):
    """Values under keys such as `blobs/3f9a`, which never hold a user's text.

    A write is durable and listed when it returns, and readers see all of it or none. Reading an
    absent key raises FileNotFoundError. Any call may raise StoreUnavailable, and a write
    StorageFull.
    """

    def create(self, key: str, value: bytes) -> bool:
        """Write a new key. Gives False if it exists. Of several callers, exactly one succeeds."""

    def put(self, key: str, file: Path) -> None:
        """Store a file, replacing any value. The caller may remove the file, but not change it."""

    def has(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes: ...

    def stream(self, key: str) -> Iterator[bytes]: ...

    def listing(self, folder: str) -> dict[str, Entry]:
        """The keys under `folder`, at any depth."""

    def delete(self, key: str) -> None:
        """Does nothing if the key is absent."""
