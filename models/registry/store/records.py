"""A store's JSON records, each with a checksum, and a copy of them in memory."""

import hashlib
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from duolane.models.registry.store.base import Entry, Store, StoreUnavailable

# A record's last member is the checksum of the bytes before it.
_CHECKSUMMED = re.compile(rb'(.*)"checksum":"([^"]*)"}\s*', re.DOTALL)
_ENOUGH_LISTINGS, _MOST_LISTINGS = 3, 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A placeholder for a record. Unless it is DAMAGED, the record may be intact, and is kept."""

    problem: str  # completes "The record ..."


DAMAGED = Unreadable("is damaged.")
_TOO_NEW = Unreadable("is whole, but this release does not understand it. Run a newer one.")


class Records:
    """The parsed records of a store, by key. It is not thread-safe."""

    def __init__(self, store: Store, kinds: Mapping[str, type[BaseModel]]) -> None:
        """`kinds` gives the type of the records in each top folder."""
        self._store = store
        self._kinds = kinds
        self._entries: dict[str, Entry] = {}
        self.parsed: dict[str, BaseModel | Unreadable] = {}

    def refresh(self) -> None:
        """Catch up with the store. Only what has changed is read."""
        entries, parsed = self._entries, self.parsed
        # The folders are listed one after another, so only two equal listings show one moment.
        for turn in range(_MOST_LISTINGS):
            listed = {
                key: entry
                for folder in self._kinds
                for key, entry in self._store.listing(folder).items()
                if serial(key)  # and not, say, a file manager's .DS_Store
            }
            if listed == entries and listed.keys() == parsed.keys():
                break
            known, parsed = parsed, {}
            for key, entry in listed.items():
                is_known = key in known and entries.get(key) == entry
                with suppress(FileNotFoundError):
                    parsed[key] = known[key] if is_known else self._read(key)
            entries = listed
            # A record that went before it was read may have a successor, which must not be missed.
            if turn >= _ENOUGH_LISTINGS and listed.keys() == parsed.keys():
                break
        else:
            raise StoreUnavailable("lists records that cannot be read")
        self._entries, self.parsed = entries, parsed

    def create(self, key: str, record: BaseModel) -> bool:
        if is_new := self._store.create(key, _with_checksum(record)):
            self.parsed[key] = record
        return is_new

    def delete(self, key: str) -> None:
        self._store.delete(key)
        self.parsed.pop(key, None)

    def under(self, folder: str) -> list[str]:
        """The keys in a folder, oldest first."""
        return sorted((key for key in self.parsed if key.startswith(f"{folder}/")), key=serial)

    def _read(self, key: str) -> BaseModel | Unreadable:
        record: BaseModel | Unreadable
        try:
            record = _parse(self._store.read(key), self._kinds[key.partition("/")[0]])
        except FileNotFoundError:
            raise
        except OSError as error:
            record = Unreadable(f"cannot be read: {error.strerror}. Put that right and restart.")
        if isinstance(record, Unreadable):
            log.error("The record %s in the store %s", key, record.problem)
        return record


def serial(key: str) -> int:
    """The number that ends a record's key, or 0."""
    last = key.rpartition("/")[2]
    return int(last) if last.isdecimal() else 0


def _with_checksum(record: BaseModel) -> bytes:
    body = record.model_dump_json(exclude_defaults=True).encode()[:-1]
    if body != b"{":
        body += b","
    return b'%s"checksum":"%s"}' % (body, hashlib.sha256(body).hexdigest().encode())


def _parse(text: bytes, kind: type[BaseModel]) -> BaseModel | Unreadable:
    match = _CHECKSUMMED.fullmatch(text)
    if not match or hashlib.sha256(match[1]).hexdigest().encode() != match[2]:
        return DAMAGED
    try:
        return kind.model_validate_json(text)
    except ValidationError:
        return _TOO_NEW
