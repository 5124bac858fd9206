"""What the tuner has found, shared among replicas with the same device and driver."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from duolane.backends.opencl import cache
from duolane.models.registry.store.base import Store


class SharedTuning:
    """`tuning/<device and driver>/<hash>` is one replica's findings, merged with all that it saw.

    Merging gives the same in any order, so replicas need no turns.
    """

    def __init__(self, store: Store, cache_dir: Path, may_write: bool) -> None:
        self._store = store
        self._folder = cache_dir / cache.TUNING
        self._may_write = may_write
        self._read: dict[str, cache.Findings] = {}

    def exchange(self) -> None:
        known, self._read = self._read, {}
        for key in self._store.listing("tuning"):
            if re.fullmatch(r"tuning/\w+/\w+", key):
                with suppress(FileNotFoundError):
                    found = known[key] if key in known else cache.decode(self._store.read(key))
                    self._read[key] = found
        devices = {key.split("/")[1] for key in self._read}
        for device in devices | {path.stem for path in self._folder.glob("*.json")}:
            self._exchange(device)

    def _exchange(self, device: str) -> None:
        path = self._folder / f"{device}.json"
        theirs = {key: each for key, each in self._read.items() if key.split("/")[1] == device}
        ours = cache.read_findings(path)
        merged = cache.merge([ours, *theirs.values()])
        if merged != ours:
            cache.write_findings(path, merged)
        if self._may_write and merged:
            text = cache.encode(merged)
            key = f"tuning/{device}/{hashlib.sha256(text).hexdigest()}"
            if theirs.get(key, merged) != merged:  # damaged
                self._store.delete(key)
                del self._read[key]
            if key not in self._read:
                self._store.create(key, text)
            for older in theirs.keys() - {key}:
                self._store.delete(older)
