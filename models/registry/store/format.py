"""`format.json`, which says how the rest of a store is laid out."""

import json

from duolane.models.errors import SetupError
from duolane.models.registry.store.base import Store

FORMAT = 1

_KEY = "format.json"
_TEXT = b'{"format":%d}' % FORMAT


def prepare(store: Store, is_shared: bool) -> None:
    """Mark a new store as ours, and refuse one that we could harm."""
    if not store.has(_KEY):
        keys = store.listing("") if is_shared else {}
        if keys and _KEY not in keys:
            raise SetupError(
                f"The store holds other files, such as {min(keys)!r:.100}, and no {_KEY}. "
                "Give --store an empty prefix of its own, as in s3://bucket/duolane."
            )
        store.create(_KEY, _TEXT)
    if is_known(store) and is_shared and store.create(_KEY, _TEXT):
        raise SetupError(
            "The store ignores `If-None-Match: *`, so replicas would overwrite each other's "
            "versions. Use one that has conditional writes."
        )


def is_known(store: Store) -> bool:
    """False if the file is damaged. Raises SetupError if it is absent or names another format."""
    try:
        document = json.loads(store.read(_KEY))
    except FileNotFoundError:
        raise SetupError(f"The store has no {_KEY}, so it is empty or not Duolane's.") from None
    except (ValueError, OSError):
        return False
    if not isinstance(document, dict) or "format" not in document:
        return False
    if document["format"] != FORMAT:
        raise SetupError(
            f"The store is in format {document['format']!r:.20}, and this Duolane reads format "
            f"{FORMAT}. Upgrade Duolane or choose another store. Nothing was changed."
        )
    return True
