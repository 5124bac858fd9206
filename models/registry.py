"""Names and their immutable versions, kept in a store.

    format.json                   {"format": 1}
    blobs/<sha256>                an uploaded file
    versions/<name's hash>/<n>    a Version, as JSON
    retired/<name's hash>/<n>     empty: n was deleted, and is not given out again
    routing/<name's hash>/<i>     a Routing, as JSON; the highest i holds

Methods block on the store, and may be called from any thread.
"""

import hashlib
import json
import logging
import re
import threading
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput, Conflict, SetupError
from duolane.models.routing import Routing
from duolane.models.store.base import Store
from duolane.models.store.staging import StagedFile

FORMAT = 1
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
RESERVED_NAME = "stats"  # /v2/models/stats is a route of the Open Inference Protocol

log = logging.getLogger(__name__)


class Contents(BaseModel):
    """All that decides how a version behaves. Files are named by their SHA-256."""

    model_config = ConfigDict(frozen=True)

    file: str
    config: ModelConfig
    samples: str | None = None
    companions: dict[str, str] = {}  # external data and the tokenizer, by their own names

    @property
    def blobs(self) -> set[str]:
        return {self.file, *self.companions.values(), *([self.samples] if self.samples else [])}

    @property
    def digest(self) -> str:
        """Stands for the model and all its companions."""
        files = json.dumps([self.file, self.companions], sort_keys=True)
        return hashlib.sha256(files.encode()).hexdigest()


class Version(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    number: int
    created: datetime
    contents: Contents
    staged: bool = False  # takes only the requests that name it, until it is activated
    unchecked: bool = False  # stored before it was loaded, so it may never have been able to serve


class _Format(BaseModel):
    format: int


def check_name(name: str) -> None:
    _check_spelling(name, "model name")
    if name == RESERVED_NAME:
        raise BadInput(f"The model name {name!r} is reserved. Choose another.")


def check_alias(alias: str) -> None:
    _check_spelling(alias, "alias")
    if alias.isdecimal():
        raise BadInput(f"The alias {alias!r} would be taken for a version. Put a letter in it.")


def _check_spelling(text: str, what: str) -> None:
    if not re.fullmatch(NAME_PATTERN, text):
        raise BadInput(
            f"{text!r:.150} is not a valid {what}. Use up to 128 letters, digits, '.', '_' "
            "and '-', starting with a letter or a digit."
        )


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._references: Counter[str] = Counter()
        self._check_format()
        self.found, self._is_whole = self._read_versions()
        for version in self.found:
            self._references.update(version.contents.blobs)
        for key in store.keys("blobs"):
            self._collect(key.removeprefix("blobs/"))

    def path(self, blob: str) -> Path:
        return self._store.local_path(f"blobs/{blob}")

    def hold(self, blob: str | StagedFile) -> str:
        """Keep a file, new or stored already, until it is released."""
        sha256 = blob if isinstance(blob, str) else blob.sha256
        with self._lock:
            if isinstance(blob, StagedFile):
                self._store.create_from(f"blobs/{sha256}", blob.path)
            self._references[sha256] += 1
        return sha256

    def release(self, blob: str) -> None:
        with self._lock:
            self._references[blob] -= 1
            self._collect(blob)

    def add(
        self, name: str, contents: Contents, staged: bool = False, unchecked: bool = False
    ) -> Version:
        """Give held files the name's next version number."""
        check_name(name)
        keys = [*self._store.keys(_key("versions", name)), *self._store.keys(_key("retired", name))]
        number = max((_number(key) for key in keys), default=0)
        while True:
            number += 1
            version = Version(
                name=name,
                number=number,
                created=datetime.now(UTC),
                contents=contents,
                staged=staged,
                unchecked=unchecked,
            )
            record = version.model_dump_json(exclude_defaults=True).encode()
            if self._store.create(f"{_key('versions', name)}/{number}", record):
                break
        for blob in contents.blobs:
            self.hold(blob)
        return version

    def remove(self, version: Version) -> None:
        self._store.create(f"{_key('retired', version.name)}/{version.number}", b"")
        self._store.delete(f"{_key('versions', version.name)}/{version.number}")
        for blob in version.contents.blobs:
            self.release(blob)

    def routing(self, name: str) -> Routing:
        key = max(self._routing_keys(name), key=_number, default=None)
        try:
            return Routing.model_validate_json(self._store.read(key)) if key else Routing()
        except ValidationError:
            log.error("The record %s is damaged: set the aliases of %s again.", key, name)
            return Routing()

    def set_routing(self, name: str, routing: Routing) -> None:
        """Nothing is overwritten: a newer record is added, and then the older ones go."""
        older = self._routing_keys(name)
        if not older and routing == Routing():
            return
        key = f"{_key('routing', name)}/{max(map(_number, older), default=0) + 1}"
        if not self._store.create(key, routing.model_dump_json(exclude_defaults=True).encode()):
            raise Conflict(f"The aliases of {name!r} were changed meanwhile. Try again.")
        for key in older:
            self._store.delete(key)

    def _routing_keys(self, name: str) -> list[str]:
        return [key for key in self._store.keys(_key("routing", name)) if _number(key)]

    def _check_format(self) -> None:
        if "format.json" not in self._store.keys(""):
            self._store.create("format.json", _Format(format=FORMAT).model_dump_json().encode())
        try:
            found = _Format.model_validate_json(self._store.read("format.json")).format
        except ValidationError as error:
            raise SetupError("The store's format.json is damaged. Restore it.") from error
        if found != FORMAT:
            raise SetupError(
                f"The store is in format {found}, and this Duolane reads format {FORMAT}. "
                "Upgrade Duolane or choose another --data-dir. Nothing was changed."
            )

    def _read_versions(self) -> tuple[list[Version], bool]:
        versions, is_whole = [], True
        for key in self._store.keys("versions"):
            if not _number(key):
                continue  # such as a file manager's .DS_Store
            try:
                versions.append(Version.model_validate_json(self._store.read(key)))
            except ValidationError:
                log.error("Skipping the damaged record %s. No stored file will be removed.", key)
                is_whole = False
        return sorted(versions, key=lambda version: (version.name, version.number)), is_whole

    def _collect(self, blob: str) -> None:
        # A record that could not be read may name this blob.
        if self._is_whole and not self._references[blob]:
            del self._references[blob]
            self._store.delete(f"blobs/{blob}")


def _key(kind: str, name: str) -> str:
    return f"{kind}/{hashlib.sha256(name.encode()).hexdigest()}"


def _number(key: str) -> int:
    last = key.rpartition("/")[2]
    return int(last) if last.isdecimal() else 0
