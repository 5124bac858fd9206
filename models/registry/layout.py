"""The store's keys, and how its records are assembled into models. See docs/storage.md."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime

from pydantic import BaseModel

from duolane.models.registry.routing import Routing
from duolane.models.registry.store.records import DAMAGED, Unreadable, serial
from duolane.models.registry.versions import UNREADABLE, StoredModel, Variant, Version

KINDS: dict[str, type[BaseModel]] = {"routing": Routing, "variants": Variant, "versions": Version}


def key_of(kind: str, name: str, *rest: object) -> str:
    return "/".join([kind, _folder(name), *map(str, rest)])


def variant_key(version: Version, precision: str) -> str:
    assert precision.isalnum()
    return key_of("variants", version.name, version.number, precision)


def assemble(
    records: Mapping[str, BaseModel | Unreadable], recover_name: Callable[[str], str | None]
) -> dict[str, StoredModel]:
    """The models by name. `recover_name` gives the name for an unreadable version's key."""
    names = {_folder(v.name): v.name for v in records.values() if isinstance(v, Version)}
    models: dict[str, StoredModel] = {}
    # Versions first, and of the other records the newest last.
    for key in sorted(records, key=lambda key: (not key.startswith("versions"), serial(key))):
        kind, folder, *rest = key.split("/")
        name = names.get(folder) or (recover_name(key) if kind == "versions" else None)
        if name and rest:
            names[folder] = name
            _add_record(models.setdefault(name, StoredModel()), name, kind, rest, records[key])
    for model in models.values():
        _drop_deleted(model)
    return {name: model for name, model in models.items() if model.versions}


def deleted_keys(records: Mapping[str, BaseModel | Unreadable]) -> list[str]:
    """The keys of versions that the routing marks as deleted, each after its variants' keys."""
    newest = {
        key.split("/")[1]: records[key]
        for key in sorted(records, key=serial)
        if key.startswith("routing/")
    }

    def is_deleted(key: str) -> bool:
        kind, folder, number, *_ = *key.split("/"), ""
        routing = newest.get(folder)
        deleted = routing.deleted if isinstance(routing, Routing) else ()
        return kind != "routing" and serial(number) in deleted

    return sorted(filter(is_deleted, records))


def orphaned_variants(records: Mapping[str, BaseModel | Unreadable]) -> dict[str, str]:
    """The keys of variants whose version has no record, each with the key of its mark."""
    paths = {key: "/".join(key.split("/")[1:3]) for key in records if key.startswith("variants/")}
    return {
        key: f"retired/{path}" for key, path in paths.items() if f"versions/{path}" not in records
    }


def needed_blobs(records: Iterable[tuple[str, BaseModel | Unreadable]]) -> set[str] | None:
    """The blobs that the records name, or None if an unreadable record may name any.

    A damaged variant is quantized again, so it needs none.
    """
    blobs: set[str] = set()
    for key, record in records:
        if isinstance(record, Version):
            blobs |= record.contents.blobs
        elif isinstance(record, Variant):
            blobs.add(record.file)
        elif key.startswith("versions") or (key.startswith("variants") and record != DAMAGED):
            return None
    return blobs


def _add_record(model: StoredModel, name: str, kind: str, path: list[str], record: object) -> None:
    if isinstance(record, Routing):
        model.routing = record
    elif isinstance(record, Version):
        model.versions[record.number] = record
    elif isinstance(record, Variant):
        version = model.versions.get(serial(path[0]))
        if version and version.contents.digest == record.of:
            model.variants.setdefault(version.number, {})[path[1]] = record
    elif isinstance(record, Unreadable) and kind == "routing":
        mend = f"Set the aliases again, or POST /models/{name}/load to go on without them."
        model.routing = Routing(fault=_fault(record, mend))
    elif isinstance(record, Unreadable) and kind == "versions":
        number, never = int(path[-1]), datetime.fromtimestamp(0, UTC)
        fault = _fault(record, "Delete this version and upload it again.")
        model.versions[number] = Version(
            name=name, number=number, created=never, contents=UNREADABLE, fault=fault
        )


def _drop_deleted(model: StoredModel) -> None:
    for number in model.routing.deleted:
        if number in model.versions and not model.versions[number].mounted:
            del model.versions[number]
            model.variants.pop(number, None)
    model.routing = model.routing.settled()


def _fault(record: Unreadable, if_damaged: str) -> str:
    problem = f"The record in the store {record.problem}"
    return f"{problem} {if_damaged}" if record == DAMAGED else problem


def _folder(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()
