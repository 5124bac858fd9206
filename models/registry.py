"""Names and their immutable versions, kept in a store.

Methods block on the store, and may be called from any thread.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TypeAlias

from duolane.models.errors import Conflict, SetupError, StorageFull
from duolane.models.layout import KINDS, assemble, key_of, needed_blobs, variant_key
from duolane.models.names import check_name
from duolane.models.routing import Routing
from duolane.models.store import format as store_format
from duolane.models.store.base import Store, StoreUnavailable
from duolane.models.store.blobs import Blobs
from duolane.models.store.disk import DiskStore
from duolane.models.store.records import Records, serial
from duolane.models.versions import Contents, StoredModel, Variant, Version

__all__ = ["Check", "Contents", "Registry", "Variant", "Version", "check_name"]

# Has a last look at a model before contents are added to it, and may raise.
Check: TypeAlias = Callable[[StoredModel, Contents], None]

_ATTEMPTS = 20
_NAME_IN_RECORD = re.compile(r'"name":"([^"]*)"')

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self, disk: DiskStore, shared: Store | None = None, read_only: bool = False
    ) -> None:
        """With a `shared` store, `disk` holds only copies. `read_only` leaves that store as is."""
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
        """Catch up with the other replicas."""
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
        """Remove the files that no version needs. Whatever cannot go now goes the next time."""
        self.blobs.tidy()
        if self.may_write:
            with suppress(StoreUnavailable, StorageFull):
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
        """Give held files the name's next number."""
        check_name(name)
        with self.blobs.published(contents.blobs), self._changing():
            while True:
                number = self._take_number(name)
                self.refresh()
                check(self.stored(name), contents)
                self._forget_if_gone(name)  # in case a delete was cut short
                version = Version(
                    name=name,
                    number=number,
                    created=datetime.now(UTC),
                    contents=contents,
                    staged=staged,
                    unchecked=unchecked,
                )
                if self._record(version):
                    return version

    def mount(self, version: Version) -> None:
        """List a version of held files without storing it.

        It hides a stored one of its number, and replaces a mounted one.
        """
        with self._changing():
            self._mounted[key_of("versions", version.name, version.number)] = version

    def unmount(self, version: Version) -> None:
        """Its files stay until they are released or swept. A stored one that it hid is listed."""
        with self._changing():
            self._mounted.pop(key_of("versions", version.name, version.number), None)

    def remove(self, *versions: Version) -> None:
        """Of one model, in this order. Their files stay until they are released or swept."""
        name = versions[0].name
        with self._changing():
            # The first release left no marks. Only this step needs room, so it comes first.
            for version in versions:
                self._store.create(key_of("retired", name, version.number), b"")
            for version in versions:
                for key in self._records.under(key_of("variants", name, version.number)):
                    self._records.delete(key)
                self._records.delete(key_of("versions", name, version.number))
        self._forget_if_gone(name)

    def repair(self, version: Version) -> None:
        """Write its held files to the shared store again, in case they are damaged there."""
        if not version.mounted:
            with self.blobs.published(version.contents.blobs):
                pass

    def attach(self, version: Version, precision: str, variant: Variant) -> None:
        """In place of any other in that precision. Its file must be held."""
        with self.blobs.published([variant.file]):
            self._supersede(variant_key(version, precision), lambda: variant)
        self.refresh()
        if version.number not in self.stored(version.name).versions:
            self.detach(version, precision)
            raise Conflict(f"Version {version.number} of {version.name!r} was deleted meanwhile.")

    def detach(self, version: Version, precision: str) -> None:
        self._delete_under(variant_key(version, precision))

    def change_routing(self, name: str, change: Callable[[Routing], Routing]) -> None:
        """`change` is called again if another replica got in between."""
        self._supersede(key_of("routing", name), lambda: change(self.stored(name).routing))

    def _forget_if_gone(self, name: str) -> None:
        """Aliases go last, so that a delete that is cut short undoes no rollback."""
        with self._lock:
            if not self.stored(name).versions:
                self._delete_under(key_of("routing", name))

    def _take_number(self, name: str) -> int:
        """The mark that takes a number stays for good, so that it is never given out again."""
        keys = [*self._store.listing(key_of("retired", name))]
        keys += self._records.under(key_of("versions", name))
        number = max([0, *map(serial, keys), *self.stored(name).versions]) + 1
        while not self._store.create(key_of("retired", name, number), name.encode()):
            number += 1
        return number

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

    def _supersede(self, folder: str, make: Callable[[], Routing | Variant]) -> None:
        """Nothing is overwritten: a record with a higher number is added, and the older go."""
        with self._changing():
            for _ in range(_ATTEMPTS):
                self.refresh()
                older = self._records.under(folder)
                number = max(map(serial, older), default=0) + 1
                is_new = self._records.create(f"{folder}/{number}", make())
                # The number may have been free because two others have come and gone since.
                if is_new and max(map(serial, self._store.listing(folder)), default=0) == number:
                    for key in older:
                        self._records.delete(key)
                    return
        raise Conflict("Other replicas keep changing the same model. Try again.")

    def _delete_under(self, folder: str) -> None:
        with self._changing():
            for key in self._records.under(folder):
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
        self.models = assemble(records | self._mounted, self._recall_name)

    def _recall_name(self, key: str) -> str | None:
        """Of a version whose record is unreadable: from its mark, or from what is left of it."""
        for source in (key.replace("versions", "retired"), key):
            with suppress(OSError, StoreUnavailable):
                text = self._store.read(source).decode(errors="replace")
                for name in (text, *_NAME_IN_RECORD.findall(text)):
                    if key == key_of("versions", name, serial(key)):
                        return name
        return None

    def _is_needed(self, blob: str) -> bool:
        return (needed := self._needed) is None or blob in needed
