import errno
import hashlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from duolane.models.config import PRESETS, ModelConfig
from duolane.models.errors import SetupError, StorageFull
from duolane.models.registry.registry import Contents, Registry, Variant
from duolane.models.registry.routing import Routing
from duolane.models.registry.store.disk import DiskStore
from tests.registries import add_version, held


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return DiskStore(tmp_path / "store", tmp_path)


@pytest.fixture
def add(tmp_path):
    return partial(add_version, tmp_path)


def found(registry):
    return [version for model in registry.models.values() for version in model.versions.values()]


def sealed(record):
    body = record[:-1] + b","
    return b'%s"checksum":"%s"}' % (body, hashlib.sha256(body).hexdigest().encode())


def test_a_file_stays_until_the_last_version_that_uses_it_goes(store, add):
    registry = Registry(store)
    first, second = add(registry, "Model", b"same"), add(registry, "model", b"same")
    assert Registry(store).stored("Model").versions == {1: first}
    registry.remove(first)
    registry.sweep()
    assert registry.path(second.contents.file).read_bytes() == b"same"
    registry.remove(second)
    registry.sweep()
    assert sorted(store.listing("blobs")) == []


def test_a_mounted_version_is_replaced_and_unmounted_and_its_files_go(store, add, tmp_path):
    registry = Registry(store)
    hidden = add(registry, "m", b"stored")
    for data in (b"first", b"second"):
        with held(registry, tmp_path, data) as blob:
            contents = Contents(file=blob, config=ModelConfig())
            mounted = hidden.model_copy(update={"contents": contents, "mounted": True})
            registry.mount(mounted)
        registry.sweep()
        assert found(registry) == [mounted]
        assert {store.read(key) for key in store.listing("blobs")} == {b"stored", data}
    registry.unmount(mounted)
    registry.sweep()
    assert found(registry) == [hidden]
    assert {store.read(key) for key in store.listing("blobs")} == {b"stored"}


def test_deleted_versions_leave_one_mark_and_no_folders(store, add):
    registry = Registry(store)
    kept = add(registry, "m", b"kept")
    for _ in range(5):
        registry.remove(add(registry, "m", b"passing"))
    registry.change_routing("m", lambda old: old.changed(aliases={"a": {1: 1}}))
    assert sorted(key[-1] for key in store.listing("retired")) == ["1", "6"]
    registry.remove(kept)
    registry.sweep()
    assert [path.name for path in store.path("").glob("*/*/*")] == ["6"]
    assert len(list(store.path("").glob("*/*"))) == 1
    assert add(Registry(store), "m", b"next").number == 7


def test_a_start_removes_what_a_crashed_upload_left_unless_a_record_is_damaged(store, add):
    kept = add(Registry(store), "m", b"kept")
    store.create("blobs/orphan", b"x")
    Registry(store)
    assert sorted(store.listing("blobs")) == [f"blobs/{kept.contents.file}"]
    store.path(sorted(store.listing("versions"))[0]).write_bytes(b"{")
    registry = Registry(store)
    assert found(registry)[0].fault and sorted(store.listing("blobs")) == [
        f"blobs/{kept.contents.file}"
    ]
    assert add(registry, "m", b"new").number == 2


def test_a_store_in_format_1_opens_whole(store, add):
    """These bytes are the format. Changing them takes a new number and a migration."""
    folder = hashlib.sha256(b"cats").hexdigest()
    store.create("format.json", b'{"format":1}')
    store.create("blobs/f1", b"file")
    store.create("blobs/5a", b"samples")
    store.create(f"retired/{folder}/3", b"cats")
    store.create(
        f"versions/{folder}/2",
        sealed(
            b'{"name":"cats","number":2,"created":"2026-12-25T06:00:00Z","contents":{"file":"f1",'
            b'"config":{"image":{"resize":256,"mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225]},'
            b'"labels":["a"],"max_batch":4},"samples":"5a"}}'
        ),
    )
    store.create(f"routing/{folder}/9", sealed(b'{"aliases":{"old":{"1":1.0}}}'))
    store.create(f"routing/{folder}/10", sealed(b'{"aliases":{"a":{"2":1.0}},"activated":[2]}'))
    registry = Registry(store)
    assert registry.stored("cats").routing == Routing(aliases={"a": {2: 1}}, activated={2})
    [version] = found(registry)
    config = ModelConfig(image=PRESETS["image"]["imagenet"], labels=("a",), max_batch=4)
    assert version.contents == Contents(file="f1", config=config, samples="5a")
    assert len(sorted(store.listing("blobs"))) == 2
    assert add(registry, "cats", b"next").number == 4


def test_companions_and_flags_are_part_of_format_1(store):
    for blob in ("f1", "d2"):
        store.create(f"blobs/{blob}", b"")
    store.create(
        f"versions/{hashlib.sha256(b'm').hexdigest()}/1",
        sealed(
            b'{"name":"m","number":1,"created":"2026-12-25T06:00:00Z","contents":{"file":"f1",'
            b'"config":{},"companions":{"w.bin":"d2"}},"staged":true,"unchecked":true}'
        ),
    )
    [version] = found(Registry(store))
    assert version.staged and version.unchecked and version.contents.companions == {"w.bin": "d2"}
    assert len(sorted(store.listing("blobs"))) == 2


def test_a_newer_format_is_refused_untouched(store):
    store.create("format.json", b'{"format": 2}')
    store.create("blobs/unknown", b"x")
    with pytest.raises(SetupError, match="format 2"):
        Registry(store)
    assert sorted(store.listing("")) == ["blobs/unknown", "format.json"]


def test_any_changed_byte_of_a_record_is_noticed(store, add):
    version = add(Registry(store), "m", b"file")
    path = store.path(*store.listing("versions"))
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        [seen] = found(Registry(store))
        assert "damaged" in seen.fault and (seen.name, seen.number) == ("m", 1)
    assert store.listing("blobs").keys() == {f"blobs/{version.contents.file}"}


def test_a_damaged_format_file_costs_no_model_and_stops_the_clean_up(store, add):
    version = add(Registry(store), "m", b"file")
    store.create("blobs/unknown", b"x")
    store.path("format.json").write_bytes(bytes(12))
    assert found(Registry(store)) == [version] and store.has("blobs/unknown")


def test_a_variant_is_replaced_outlives_a_restart_and_goes_with_its_version(store, add, tmp_path):
    registry = Registry(store)
    version = add(registry, "m", b"file")
    for data in (b"first", b"second"):
        with held(registry, tmp_path, data) as blob:
            variant = Variant(file=blob, report={"agreement": 1}, of=version.contents.digest)
            registry.attach(version, "int8", variant)
    registry = Registry(store)
    assert registry.stored("m").variants == {1: {"int8": variant}} and found(registry) == [version]
    assert {store.read(key) for key in store.listing("blobs")} == {b"file", b"second"}
    registry.remove(version)
    registry.sweep()
    assert store.listing("blobs") == store.listing("variants") == {}


def test_a_record_of_a_newer_release_is_not_called_damaged(store, add):
    add(Registry(store), "m", b"file")
    path = store.path(*store.listing("versions"))
    body = path.read_bytes().partition(b'"checksum"')[0].replace(b"{}", b'{"novel":1}')
    path.write_bytes(b'%s"checksum":"%s"}' % (body, hashlib.sha256(body).hexdigest().encode()))
    [version] = found(Registry(store))
    assert "newer" in version.fault and "Delete" not in version.fault and store.listing("blobs")


def test_a_record_that_may_not_be_read_is_not_called_damaged(store, add):
    add(registry := Registry(store), "m", b"file")
    registry.change_routing("m", lambda old: old.changed(aliases={"a": {1: 1}}))

    def read(key):
        if key.startswith(("versions", "routing")):
            raise OSError(errno.EACCES, "Permission denied")
        return store.path(key).read_bytes()

    store.read = read
    model = Registry(store).stored("m")
    for fault in (model.versions[1].fault, model.routing.fault):
        assert fault.endswith("Permission denied. Put that right and restart.")


def test_a_damaged_record_whose_mark_is_lost_is_listed_and_can_be_removed(store):
    store.create("blobs/f1", b"file")
    store.create(f"versions/{hashlib.sha256(b'm').hexdigest()}/1", b'{"name":"m","number":1,"cr')
    [version] = found(registry := Registry(store))
    assert version.name == "m" and "damaged" in version.fault
    registry.remove(version)
    registry.sweep()
    assert store.listing("blobs") == {}


def test_a_damaged_variant_does_not_stop_the_clean_up(store, add):
    version = add(Registry(store), "m", b"file")
    store.create(f"variants/{hashlib.sha256(b'm').hexdigest()}/1/int8/1", b"{")
    store.create("blobs/orphan", b"x")
    assert found(Registry(store)) == [version] and not store.has("blobs/orphan")


def test_a_removal_needs_no_room(store, add):
    registry = Registry(store)
    versions = [add(registry, "m", data) for data in (b"1", b"2")]

    def create(key, value):
        raise StorageFull("full")

    store.create = create
    registry.remove(*versions)
    assert store.listing("versions") == {}


# Dies, as by kill -9, before its n-th use of a file. It prints each step that has been completed.
CRASHING = """
import os, sys
from pathlib import Path
from duolane.models.registry.registry import Registry
from duolane.models.registry.store.disk import DiskStore
from tests.registries import add_version

def run(folder, uses_left):
    def count(event, _):
        nonlocal uses_left
        uses_left -= event == "open" or event.startswith("os.")
        if uses_left < 0:
            os._exit(9)

    (folder / "store").mkdir(parents=True)
    sys.addaudithook(count)
    registry = Registry(DiskStore(folder / "store", folder))
    first = add_version(folder, registry, "m", b"1")
    print(folder.name, "added 1", flush=True)
    add_version(folder, registry, "m", b"2")
    print(folder.name, "added 2", flush=True)
    registry.remove(first)
    print(folder.name, "removed 1", flush=True)
    registry.sweep()
    os._exit(0)

for uses in range(1000):
    if not os.fork():
        run(Path(sys.argv[1], str(uses)), uses)
    if not os.wait()[1]:
        break
"""


@pytest.mark.slow
def test_a_crash_at_any_step_leaves_each_acknowledged_version_whole_and_nothing_else(tmp_path):
    command = [sys.executable, "-c", CRASHING, tmp_path]
    repository = Path(__file__).parents[3]
    done = subprocess.check_output(command, cwd=repository, text=True).splitlines()
    folders = list(tmp_path.iterdir())
    assert 50 < len(folders) < 1000
    # The step under way may or may not have happened.
    possible = [[set(), {1}], [{1}, {1, 2}], [{1, 2}, {2}], [{2}]]
    for folder in folders:
        store = DiskStore(folder / "store", folder)
        versions = Registry(store).stored("m").versions
        assert set(versions) in possible[sum(line.split()[0] == folder.name for line in done)]
        files = {key: store.read(key) for key in store.listing("blobs")}
        assert files == {f"blobs/{v.contents.file}": b"%d" % n for n, v in versions.items()}
