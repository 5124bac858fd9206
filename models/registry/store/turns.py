"""An advisory lock in the shared store, so that replicas add a model's versions one at a time.

It only saves retries, and correctness does not depend on it. So it is simply taken from a holder
that seems to have died.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from duolane.models.registry.store.base import Store, StoreUnavailable

PATIENCE_S = 10.0  # with any one holder
_POLL_S = 0.05


@contextmanager
def taking_turn(store: Store, key: str) -> Iterator[None]:
    ours = uuid.uuid4().hex.encode()
    # It may be ours although `create` says no, if an answer was lost and the client sent it again.
    while not store.create(key, ours) and (theirs := _holder(store, key)) != ours:
        limit_s = time.monotonic() + PATIENCE_S
        while theirs is not None and _holder(store, key) == theirs:
            if time.monotonic() > limit_s:
                store.delete(key)
                break
            time.sleep(_POLL_S)
    try:
        yield
    finally:
        with suppress(StoreUnavailable):
            if _holder(store, key) == ours:
                store.delete(key)


def _holder(store: Store, key: str) -> bytes | None:
    try:
        return store.read(key)
    except FileNotFoundError:
        return None
