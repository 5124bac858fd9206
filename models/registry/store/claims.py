"""How replicas keep a clean-up from removing a file that a new version is about to name.

Each side first writes down the files that it means to keep or to remove, and then reads what the
other side wrote. So at least one sees the other: the remover spares those files, or the keeper
waits and stores them again.

A claim to keep lapses, in case its owner has died, and an owner that may have outlasted it stores
the files again. A claim to remove never lapses: a replica that is frozen looks like a dead one, and
its removal may arrive at any time. A keeper that cannot wait it out stores a spare copy.
"""

import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

from duolane.models.registry.store.base import Store, StoreUnavailable

Purpose = Literal["keep", "remove"]

ABANDONED_AFTER_S = {"keep": 12 * 3600, "remove": 120}
_TRUSTED_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class OpposingClaim:
    """Another claim with the opposite purpose: to remove, for a keeper, and the reverse."""

    id: str
    blobs: frozenset[str]
    is_abandoned: bool


@dataclass(frozen=True, slots=True)
class Claim:
    store: Store
    key: str
    trusted_until_s: float

    @property
    def holds(self) -> bool:
        return time.time() < self.trusted_until_s  # the monotonic clock stops while a host sleeps

    def opposing(self) -> list[OpposingClaim]:
        entries = self.store.listing("claims")
        if self.key not in entries:
            raise StoreUnavailable("does not list what was just written to it")
        opposing = []
        for key, entry in entries.items():
            id, _, purpose = key.removeprefix("claims/").rpartition(".")
            age_s = entries[self.key].written_s - entry.written_s
            is_abandoned = age_s > ABANDONED_AFTER_S.get(purpose, 0)
            if is_abandoned and purpose != "remove":
                self.store.delete(key)
            elif not self.key.endswith(f".{purpose}"):
                with suppress(FileNotFoundError):
                    blobs = self.store.read(key).decode(errors="replace").split()
                    opposing.append(OpposingClaim(id, frozenset(blobs), is_abandoned))
        return opposing


@contextmanager
def claimed(store: Store, purpose: Purpose, blobs: Collection[str]) -> Iterator[Claim]:
    trusted_until_s = time.time() + ABANDONED_AFTER_S[purpose] * _TRUSTED_SHARE
    claim = Claim(store, f"claims/{uuid.uuid4().hex}.{purpose}", trusted_until_s)
    store.create(claim.key, "\n".join(blobs).encode())
    stays = False
    try:
        yield claim
    except StoreUnavailable:
        stays = purpose == "remove"  # a removal that timed out may yet arrive
        raise
    finally:
        if not stays:
            with suppress(StoreUnavailable):
                store.delete(claim.key)
