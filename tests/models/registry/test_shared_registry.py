"""Several registries on one store. A folder stands in for the bucket where order is forced."""

import hashlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest

from duolane.models.errors import Conflict, SetupError
from duolane.models.registry.registry import Registry, Variant
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.store.blobs import DamagedBlob
from duolane.models.registry.store.disk import DiskStore
from tests.buckets import open_bucket
from tests.live import at_once
from tests.registries import add_version, held

on_both = pytest.mark.parametrize(
    "shared", ["folder", pytest.param("bucket", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def shared(request, tmp_path):
    if getattr(request, "param", None) == "bucket":
        return open_bucket(request.getfixturevalue("s3").new_url())
    (tmp_path / "shared").mkdir()
    return DiskStore(tmp_path / "shared", tmp_path)


@pytest.fixture
def replica(shared, tmp_path):
    numbers = itertools.count()

    def replica(store=shared, **options):
        (copies := tmp_path / f"copies-{next(numbers)}").mkdir()
        return Registry(DiskStore(copies, tmp_path), store, **options)

    return replica


@pytest.fixture
def add(tmp_path):
    return partial(add_version, tmp_path)


class Interrupted:
    """A store that lets something else happen before one of its calls."""

    def __init__(self, store):
        self._store, self._calls_left, self._meanwhile = store, -1, None

    def after(self, calls, meanwhile):
        self._calls_left, self._meanwhile = calls, meanwhile

    def __getattr__(self, name):
        self._calls_left -= 1
        if self._calls_left == -1:
            self._meanwhile()
        return getattr(self._store, name)


def at_every_step(prepare):
    """`prepare` gives a store, work that uses it, other work to slip in, and a check."""
    for step in itertools.count():
        store, work, other, check = prepare(step)
        with ThreadPoolExecutor() as pool:
            slipped = []

            def meanwhile(other=other, slipped=slipped, pool=pool):
                slipped.append(pool.submit(other))
                wait(slipped, timeout=0.2)  # it may have to wait for the interrupted one

            store.after(step, meanwhile)
            result = work()
        if not slipped:
            assert step > 3
            return
        check(result, slipped[0].result())


def alias(name):
    return lambda routing: routing.changed(aliases=routing.aliases | {name: {1: 1}})


@on_both
def test_concurrent_uploads_get_different_numbers_and_all_are_listed(replica, add):
    replicas = [replica() for _ in range(3)]

    def upload_three(i):
        return [add(replicas[i], "m", b"%d %d" % (i, j)) for j in range(3)]

    added = [*itertools.chain(*at_once([partial(upload_three, i) for i in range(3)]))]
    assert sorted(version.number for version in added) == list(range(1, 10))
    for each in replicas:
        each.refresh()
        assert each.stored("m").versions == {version.number: version for version in added}


@on_both
def test_concurrent_changes_of_aliases_are_all_kept(replica, add):
    replicas = {name: replica() for name in "abc"}
    add(replicas["a"], "m", b"file")
    at_once([partial(each.change_routing, "m", alias(name)) for name, each in replicas.items()])
    assert replica().stored("m").routing.aliases.keys() == set("abc")


def test_a_number_is_not_given_again_wherever_an_upload_and_a_delete_fall(replica, shared, add):
    def prepare(step):
        ours, theirs = replica(store := Interrupted(shared)), replica()

        def come_and_go():
            theirs.remove(version := add(theirs, f"m{step}", b"theirs"))
            return version

        def check(one, other):
            assert one.number != other.number
            assert replica().stored(f"m{step}").versions == {one.number: one}

        return store, lambda: add(ours, f"m{step}", b"ours"), come_and_go, check

    at_every_step(prepare)


def test_no_alias_is_lost_wherever_two_other_changes_fall(replica, shared, add):
    def prepare(step):
        ours, theirs = replica(store := Interrupted(shared)), replica()
        name = add(ours, f"m{step}", b"file").name

        def check(*_):
            assert replica().stored(name).routing.aliases.keys() == set("abc")

        def twice():
            return [theirs.change_routing(name, alias(each)) for each in "bc"]

        return store, lambda: ours.change_routing(name, alias("a")), twice, check

    at_every_step(prepare)


@pytest.mark.parametrize("interrupted", ["the upload", "the clean-up"])
def test_a_clean_up_never_takes_a_file_from_a_new_version(replica, shared, add, interrupted):
    def prepare(step):
        data, store = b"%d" % step, Interrupted(shared)
        stores = (store, shared) if interrupted == "the upload" else (shared, store)
        uploader, cleaner = map(replica, stores)
        old = add(cleaner, "old", data)
        cleaner.remove(old)
        blob = hashlib.sha256(data).hexdigest()

        def upload():
            # As for a new config: no file is sent, so the stored one is relied on.
            uploader.blobs.fetch(uploader.blobs.hold(blob))
            uploader.add("new", old.contents)

        def check(*_):
            assert replica().blobs.fetch(blob).read_bytes() == data

        uploader.blobs.fetch(blob)
        order = (upload, cleaner.sweep) if interrupted == "the upload" else (cleaner.sweep, upload)
        return store, *order, check

    at_every_step(prepare)


@on_both
def test_a_file_leaves_the_store_and_the_copies_with_its_last_version(replica, shared, add):
    one, other = replica(), replica()
    first, second = add(one, "a", b"same"), add(other, "b", b"same")
    one.remove(first)
    one.sweep()  # which has not heard of the second yet
    assert len(shared.listing("blobs")) == 1
    one.remove(second)
    one.sweep()
    other.refresh()
    other.blobs.tidy()
    assert shared.listing("blobs") == shared.listing("claims") == {}
    assert not other.path(second.contents.file).exists()


def test_the_claim_of_a_dead_replica_lapses(replica, shared):
    registry = replica()
    shared.create("blobs/half", b"x")
    shared.create("claims/dead.keep", b"half")
    registry.sweep()
    assert shared.has("blobs/half")
    os.utime(shared.path("claims/dead.keep"), (0, 0))
    registry.sweep()
    assert shared.listing("blobs") == shared.listing("claims") == {}


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_sent_again(replica, shared, add):
    one = replica()
    blob = add(one, "m", b"file").contents.file
    other = replica()
    other.blobs.fetch(blob).write_bytes(b"fine")
    assert other.blobs.fetch(blob).read_bytes() == b"file"
    shared.delete(f"blobs/{blob}")
    shared.create(f"blobs/{blob}", b"fine")
    with pytest.raises(DamagedBlob):
        replica().blobs.fetch(blob)
    add(one, "m", b"file")
    assert replica().blobs.fetch(blob).read_bytes() == b"file"


def test_a_variant_for_a_version_that_was_deleted_elsewhere_is_refused(
    replica, shared, add, tmp_path
):
    one = replica()
    version = add(one, "m", b"file")
    replica().remove(version)
    with held(one, tmp_path, b"small") as blob, pytest.raises(Conflict):
        one.attach(version, "int8", Variant(file=blob, report={}, of=version.contents.digest))
    assert shared.listing("variants") == {}


def test_an_emptied_store_is_an_outage_and_not_a_deletion(replica, shared, add):
    registry = replica()
    version = add(registry, "m", b"file")
    for key in shared.listing(""):
        shared.delete(key)
    with pytest.raises(StoreUnavailable, match="empty"):
        registry.refresh()
    assert registry.outage and registry.stored("m").versions == {1: version}


@on_both
@pytest.mark.parametrize(
    ("marker", "message"), [("format.json", "format 2"), ("notes.txt", "other files")]
)
def test_a_newer_or_foreign_store_is_refused_untouched(replica, shared, marker, message):
    shared.create(marker, b'{"format": 2}')
    shared.create("blobs/unknown", b"x")
    before = shared.listing("")
    with pytest.raises(SetupError, match=message):
        replica()
    assert shared.listing("") == before


def test_a_store_without_conditional_writes_is_refused(replica, shared, monkeypatch):
    create = shared.create
    monkeypatch.setattr(shared, "create", lambda key, value: create(key, value) or True)
    with pytest.raises(SetupError, match="If-None-Match"):
        replica()


def test_a_read_only_replica_writes_nothing(replica, shared, add):
    version = add(replica(), "m", b"file")
    shared.create("blobs/orphan", b"x")
    before = shared.listing("")
    reader = replica(read_only=True)
    reader.sweep()
    assert reader.blobs.fetch(version.contents.file).read_bytes() == b"file"
    assert shared.listing("") == before
