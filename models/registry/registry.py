"""The model registry: each name's immutable versions, kept in a store.

Methods block on the store, and may be called from any thread.

A shared store has no transactions, and a replica may freeze or die at any step. So each change of
a model is decided by creating one key, which only one replica can do:

- An alias, an unload and a delete each create the model's next routing record.
- A new version reserves its number by creating a mark, the key `retired/NAME/N`. It then reads the
  versions before it, and is acknowledged only if its record was there before any higher mark. So
  the next version cannot have missed it.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import TypeAlias

from duolane.models.errors import Conflict, SetupError, StorageFull
from duolane.models.names import check_name
from duolane.models.registry.layout import (
    KINDS,
    assemble,
    deleted_keys,
    key_of,
    needed_blobs,
    orphaned_variants,
    variant_key,
)
from duolane.models.registry.routing import Routing
from duolane.models.registry.store import format as store_format
from duolane.models.registry.store.base import Store, StoreUnavailable
from duolane.models.registry.store.blobs import Blobs
from duolane.models.registry.store.disk import DiskStore
from duolane.models.registry.store.records import Records, serial
from duolane.models.registry.store.turns import taking_turn
from duolane.models.registry.versions import Contents, StoredModel, Variant, Version

__all__ = ["Check", "Contents", "Registry", "Variant", "Version", "check_name"]

# Called just before a version is added to a model. It may raise to refuse the version.
Check: TypeAlias = Callable[[StoredModel, Contents], None]

_ATTEMPTS = 20
_CONTENDED = "Other replicas keep changing the same model. Try again."
_NAME_IN_RECORD = re.compile(r'"name":"([^"]*)"')

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self, disk: DiskStore, shared: Store | None = None, read_only: bool = False
    ) -> None:
        """With a `shared` store, `disk` is only its cache, and `read_only` forbids writes to it."""
        self.shared = shared
        self.models: dict[str, StoredModel] = {}  # replaced as a whole, and never changed
        self.outage: str | None = None  # why the last look at the shared store failed
        self.synced_s = 0.0  # when the last one worked, since the epoch
        self.blobs = Blobs(disk, shared, self._is_needed)
        self.path = self.blobs.path
        self._store: Store = shared or disk
        self.may_write = not (shared and read_only)
        self._lock = threading.RLock()
        self._records = Records(self._store, KINDS)
        self._mounted: dict[str, Version] = {}
        self._needed: set[str] | None = None  # None while an unreadable record may name any blob
        if self.may_write:
            store_format.prepare(self._store, is_shared=shared is not None)
        self._read()
        if not self._is_format_known:
            log.error("format.json in the store is damaged. Until it is restored, no file goes.")
        elif self._needed is None:
            log.error("No file is cleaned up until the records above are mended or removed.")
        self.blobs.tidy()

    def refresh(self) -> None:
        """Read the changes that other replicas have made to the shared store."""
        if self.shared is None:
            return
        try:
            self._read()
        except StoreUnavailable as error:
            self.outage = error.problem
            raise
        except SetupError as error:
            self.outage = "is empty or in another format"
            raise StoreUnavailable(self.outage, str(error)) from error
        self.outage = None

    def sweep(self) -> None:
        """Remove the files that no version needs. What fails now is retried at the next sweep."""
        self.blobs.tidy()
        if self.shared and self.may_write:
            with suppress(StoreUnavailable, StorageFull):
                self._finish_deletes()
                self.blobs.sweep(self.refresh)

    def stored(self, name: str) -> StoredModel:
        return self.models.get(name) or StoredModel()

    def add(
        self,
        name: str,
        contents: Contents,
        check: Check = lambda *_: None,
        staged: bool = False,
        unchecked: bool = False,
    ) -> Version:
        """Store the next version of `name`. The caller must hold its files in `blobs`."""
        check_name(name)
        with self.blobs.published(contents.blobs):
            for _ in range(_ATTEMPTS):
                with self._turn(name), self._changing():
                    number = self._take_number(name)
                    self.refresh()
                    check(self.stored(name), contents)
                    self._tidy_routing(name)  # in case a delete was cut short
                    version = Version(
                        name=name,
                        number=number,
                        created=datetime.now(UTC),
                        contents=contents,
                        staged=staged,
                        unchecked=unchecked,
                    )
                    # One that was overtaken stays: others may have built on it already.
                    if self._record(version) and not self._is_overtaken(version):
                        return version
        raise Conflict(_CONTENDED)

    def mount(self, version: Version) -> None:
        """List a version from a model repository without storing it. Its files must be held.

        It hides a stored version of the same number, and replaces a mounted one.
        """
        with self._changing():
            self._mounted[key_of("versions", version.name, version.number)] = version

    def unmount(self, version: Version) -> None:
        """Undo `mount`. The version's files stay until they are released or swept."""
        with self._changing():
            self._mounted.pop(key_of("versions", version.name, version.number), None)

    def remove(self, *versions: Version, check: Callable[[], None] = lambda: None) -> None:
        """Delete versions of one model, in this order. Their files stay until released or swept.

        `check` may raise. No replica changes the routing between its last call and the removal.
        """
        name, numbers = versions[0].name, frozenset(version.number for version in versions)

        def mark_deleted(routing: Routing) -> Routing:
            check()
            return routing.changed(deleted=numbers)

        with self._changing():
            self.refresh()
            # A new record would pass a damaged one off as having had no aliases.
            if self.shared and not self.stored(name).routing.fault:
                self.change_routing(name, mark_deleted)
            else:
                check()
            for version in versions:
                for key in self._records.under(key_of("variants", name, version.number)):
                    self._records.delete(key)
                self._records.delete(key_of("versions", name, version.number))
            if not self.shared:
                self._drop_marks(name)
        self._tidy_routing(name)

    def repair(self, version: Version) -> None:
        """Write a version's held files to the shared store again, in case they are damaged."""
        if not version.mounted:
            with self.blobs.published(version.contents.blobs):
                pass

    def attach(self, version: Version, precision: str, variant: Variant) -> None:
        """Store a variant, replacing any other of that precision. Its file must be held."""
        # So that no key is used again after a detach, when a late removal of it may be under way.
        first = time.time_ns() // 1000 if self.shared else 1
        with self.blobs.published([variant.file]):
            self._supersede(variant_key(version, precision), lambda: variant, first)
        self.refresh()
        if version.number not in self.stored(version.name).versions:
            self.detach(version, precision)
            raise Conflict(f"Version {version.number} of {version.name!r} was deleted meanwhile.")

    def detach(self, version: Version, precision: str) -> None:
        with self._lock:
            self._delete(self._records.under(variant_key(version, precision)))

    def change_routing(self, name: str, change: Callable[[Routing], Routing]) -> None:
        """Store a changed routing. `change` is called again if another replica wrote first."""

        def make() -> Routing:
            self._delete(deleted_keys(self._records.parsed))  # the new record will not name them
            return change(self.stored(name).routing)

        self._supersede(key_of("routing", name), make)

    def _tidy_routing(self, name: str) -> None:
        """Remove deleted versions from the routing, and the routing of a deleted model.

        This comes after the versions are gone, so that an interrupted delete undoes no rollback. A
        shared store keeps an empty record: if its numbers began again, a replica that had been
        frozen could write over a later model of that name.
        """
        with self._lock:
            model, keys = self.stored(name), self._records.under(key_of("routing", name))
            if not keys or model.routing.fault:
                return
            if not self.shared:
                self._delete([] if model.versions else keys)
            elif self._records.parsed[keys[-1]] != model.routing:
                self.change_routing(name, lambda routing: routing)

    def _finish_deletes(self) -> None:
        """Finish the deletes that a crash cut short, or that raced with a new variant."""
        with self._lock:
            self.refresh()
            self._delete(deleted_keys(self._records.parsed))
            # A model repository's version has no record either, but has no mark.
            orphans = orphaned_variants(self._records.parsed | self._mounted)
            self._delete([key for key, mark in orphans.items() if self._store.has(mark)])

    def _turn(self, name: str) -> AbstractContextManager[None]:
        return taking_turn(self.shared, key_of("turns", name)) if self.shared else nullcontext()

    def _is_overtaken(self, version: Version) -> bool:
        marks = self.shared.listing(key_of("retired", version.name)) if self.shared else {}
        return any(serial(key) > version.number for key in marks)

    def _take_number(self, name: str) -> int:
        """Reserve the next version number with a mark, which stays so that it is never reused."""
        marks = self._store.listing(key_of("retired", name))
        number = max([0, *map(serial, marks), *self.stored(name).versions]) + 1
        while not self._store.create(key_of("retired", name, number), name.encode()):
            number += 1
        return number

    def _drop_marks(self, name: str) -> None:
        """Remove deleted versions' marks but the highest. Only replicas that race need them all."""
        for key in sorted(self._store.listing(key_of("retired", name)), key=serial)[:-1]:
            if key_of("versions", name, serial(key)) not in self._records.parsed:
                self._store.delete(key)

    def _record(self, version: Version) -> bool:
        key = key_of("versions", version.name, version.number)
        try:
            if self._records.create(key, version):
                return True
        except StorageFull:
            self._store.delete(key_of("retired", version.name, version.number))
            raise
        self.refresh()
        found = self._records.parsed.get(key)
        # It is this very one if an answer was lost, and the client sent it again.
        return isinstance(found, Version) and found.created == version.created

    def _supersede(
        self, folder: str, make: Callable[[], Routing | Variant], first: int = 1
    ) -> None:
        """Replace the record in `folder`: create one with a higher number, then delete the rest."""
        with self._changing():
            for _ in range(_ATTEMPTS):
                self.refresh()
                older = self._records.under(folder)
                number = max(map(serial, older), default=first - 1) + 1
                is_new = self._records.create(f"{folder}/{number}", make())
                # The number may have been free because two others have come and gone since.
                if is_new and max(map(serial, self._store.listing(folder)), default=0) == number:
                    for key in older:
                        self._records.delete(key)
                    return
        raise Conflict(_CONTENDED)

    def _delete(self, keys: list[str]) -> None:
        if keys:
            with self._changing():
                for key in keys:
                    self._records.delete(key)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._index()

    def _read(self) -> None:
        with self._lock:
            before = self._records.parsed
            if not self.synced_s:
                store_format.is_known(self._store)  # before anything is read in the wrong format
            self._records.refresh()
            # Last, so that an emptied or converted bucket is not taken for deletions.
            self._is_format_known = store_format.is_known(self._store)
            if self._records.parsed is not before or self.outage or not self.synced_s:
                self._index()
            self.synced_s = time.time()

    def _index(self) -> None:
        records = self._records.parsed
        needed = needed_blobs([*records.items(), *self._mounted.items()])
        self._needed = needed if self._is_format_known else None
        self.models = assemble(records | self._mounted, self._recover_name)

    def _recover_name(self, key: str) -> str | None:
        """The model's name for an unreadable version: from its mark, or its record's remains."""
        for source in (key.replace("versions", "retired"), key):
            with suppress(OSError, StoreUnavailable):
                text = self._store.read(source).decode(errors="replace")
                for name in (text, *_NAME_IN_RECORD.findall(text)):
                    if key == key_of("versions", name, serial(key)):
                        return name
        return None

    def _is_needed(self, blob: str) -> bool:
        return (needed := self._needed) is None or blob in needed
