"""Files named by their SHA-256, on this machine and in the shared store if there is one.

In a shared store, `spares/<SHA-256>/<claim>` is a second copy of a file that the claim may still
remove. The spare is safe from it, because a remover lists the keys to delete before it claims them.
"""

import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from duolane.models.errors import DuolaneError
from duolane.models.registry.store.base import Store, StoreUnavailable
from duolane.models.registry.store.claims import Claim, OpposingClaim, claimed
from duolane.models.registry.store.disk import DiskStore
from duolane.models.registry.store.staging import StagedFile

PATIENCE_S = 10.0

log = logging.getLogger(__name__)


class DamagedBlob(DuolaneError):
    code = "not_ready"

    def __init__(self, blob: str) -> None:
        super().__init__(
            f"The stored file with SHA-256 {blob[:12]}... is damaged or missing. Upload it again."
        )


class Blobs:
    def __init__(
        self, local: DiskStore, shared: Store | None, is_needed: Callable[[str], bool]
    ) -> None:
        """`is_needed` tells whether a record may name a blob."""
        self._local = local
        self._shared = shared
        self._is_needed = is_needed
        self._lock = threading.Lock()
        self._holds: Counter[str] = Counter()
        self._uploaded: set[str] = set()  # held, and not sent to the shared store since they came

    def path(self, blob: str) -> Path:
        return self._local.path(_key(blob))

    def hold(self, file: str | StagedFile) -> str:
        """Keep a blob on this machine until `release`, storing it first if it is a staged file."""
        blob = file if isinstance(file, str) else file.sha256
        with self._lock:
            self._holds[blob] += 1
        if isinstance(file, StagedFile):
            try:
                if not self._is_intact(blob):
                    self._local.put(_key(blob), file.path)
            except BaseException:
                self.release(blob)
                raise
            self._uploaded.add(blob)
        return blob

    def release(self, blob: str) -> None:
        with self._lock:
            self._holds[blob] -= 1
            self._collect(blob)

    def fetch(self, blob: str) -> Path:
        """The local file, verified by its hash, and downloaded if it is missing or damaged."""
        if self._is_intact(blob):
            return self.path(blob)
        if self._shared is None:
            raise DamagedBlob(blob)
        if self.path(blob).exists():
            log.warning("Fetching the file %s again: this machine's copy is damaged.", blob)
        for key in _copies(self._shared, blob):
            with StagedFile(self._local.staging) as copy, suppress(FileNotFoundError):
                for piece in self._shared.stream(key):
                    copy.write(piece)
                if copy.sha256 == blob:
                    self._local.put(_key(blob), copy.path)
                    return self.path(blob)
        raise DamagedBlob(blob)

    @contextmanager
    def published(self, blobs: Collection[str]) -> Iterator[None]:
        """Upload held files, and protect them from clean-up while the block writes their record."""
        if self._shared is None:
            yield
            return
        with claimed(self._shared, "keep", blobs) as claim:
            removals = _wait_for_removals(claim, blobs)
            for blob in blobs:
                spares = [f"spares/{blob}/{each.id}" for each in removals if blob in each.blobs]
                for key in (*spares, _key(blob)):
                    # Whatever a user sends is written, so that sending a file again repairs it.
                    if blob in self._uploaded or not self._shared.has(key):
                        self._shared.put(key, self.fetch(blob))
                self._uploaded.discard(blob)
            if not claim.holds:
                raise StoreUnavailable("took hours to write the files")
            yield
        if not claim.holds:  # a clean-up may have come before the record
            with self.published(blobs):
                pass

    def tidy(self) -> None:
        """Remove this machine's files that nothing needs."""
        for key in self._local.listing("blobs"):
            with self._lock:
                self._collect(key.removeprefix("blobs/"))

    def sweep(self, refresh: Callable[[], None]) -> None:
        """Remove the shared store's unneeded files. `refresh` brings `is_needed` up to date."""
        if self._shared is None:
            return
        keys = [*self._shared.listing("blobs"), *self._shared.listing("spares")]
        if unneeded := [key for key in keys if not self._is_needed(_blob(key))]:
            with claimed(self._shared, "remove", set(map(_blob, unneeded))) as claim:
                # In this order: a keeper gives up its claim only once its record is there.
                kept = {blob for other in claim.opposing() for blob in other.blobs}
                refresh()
                for key in unneeded:
                    if claim.holds and _blob(key) not in kept and not self._is_needed(_blob(key)):
                        self._shared.delete(key)
        self._restore(self._shared, refresh)

    def _restore(self, shared: Store, refresh: Callable[[], None]) -> None:
        """Put back, from their spares, the files that a late removal has taken."""
        for blob in set(map(_blob, shared.listing("spares"))):
            if not shared.has(_key(blob)):
                refresh()
                if self._is_needed(blob):
                    with suppress(DamagedBlob):  # which loading it reports
                        shared.put(_key(blob), self.fetch(blob))

    def _is_intact(self, blob: str) -> bool:
        try:
            with self.path(blob).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == blob
        except OSError:
            return False

    def _collect(self, blob: str) -> None:
        if not self._holds[blob]:
            del self._holds[blob]
            self._uploaded.discard(blob)
            if not self._is_needed(blob):
                self._local.delete(_key(blob))


def _wait_for_removals(claim: Claim, blobs: Collection[str]) -> list[OpposingClaim]:
    """Wait for other replicas' removals of these blobs. Gives those that have not ended."""
    limit_s = time.monotonic() + PATIENCE_S
    while True:
        removals = [other for other in claim.opposing() if not other.blobs.isdisjoint(blobs)]
        if all(other.is_abandoned for other in removals) or time.monotonic() > limit_s:
            return removals
        time.sleep(0.1)


def _copies(shared: Store, blob: str) -> Iterator[str]:
    yield _key(blob)
    yield from shared.listing(f"spares/{blob}")


def _key(blob: str) -> str:
    return f"blobs/{blob}"


def _blob(key: str) -> str:
    return key.split("/")[1]
