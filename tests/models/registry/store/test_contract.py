"""What every store promises."""

import os
import time
from functools import partial

import pytest

from duolane.models.registry.store.disk import DiskStore
from tests.buckets import MemoryStore, open_bucket
from tests.live import at_once


@pytest.fixture(params=["disk", "memory", pytest.param("bucket", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "bucket":
        return open_bucket(request.getfixturevalue("s3").new_url())
    if request.param == "memory":
        return MemoryStore()
    (tmp_path / "store").mkdir()
    return DiskStore(tmp_path / "store", tmp_path)


def test_creating_never_overwrites(store):
    assert store.create("a/b", b"first") and not store.create("a/b", b"second")
    assert store.has("a/b") and store.read("a/b") == b"first"


def test_of_callers_that_create_one_key_at_once_exactly_one_succeeds(store):
    for key in map(str, range(4)):
        won = at_once([partial(store.create, f"race/{key}", bytes([i])) for i in range(3)])
        assert sum(won) == 1 and store.read(f"race/{key}") == bytes([won.index(True)])


def test_an_absent_key_cannot_be_read_and_can_be_deleted(store):
    store.create("a/b", b"")
    for _ in range(2):
        store.delete("a/b")
        assert not store.has("a/b") and store.listing("a") == {}
    with pytest.raises(FileNotFoundError):
        store.read("a/b")
    with pytest.raises(FileNotFoundError):
        list(store.stream("a/b"))
    assert store.create("a/b", b"again")


@pytest.mark.parametrize("size", [0, 1, (17 << 20) + 3])
def test_a_file_comes_back_whole_and_replaces_what_was_there(store, tmp_path, size):
    store.create("blobs/x", b"damaged")
    (file := tmp_path / "file").write_bytes(content := os.urandom(size))
    store.put("blobs/x", file)
    file.unlink()
    assert b"".join(store.stream("blobs/x")) == content
    assert store.listing("blobs")["blobs/x"].size == size


def test_a_listing_has_all_under_its_folder_and_nothing_else(store):
    keys = {"a/1", "a/b/2", "a/b/c/3", "ab/4", "top"}
    for key in keys:
        store.create(key, b"")
    assert store.listing("a").keys() == {"a/1", "a/b/2", "a/b/c/3"}
    assert store.listing("").keys() == keys and store.listing("nothing") == {}
    assert abs(store.listing("a")["a/1"].written_s - time.time()) < 60


def test_a_listing_tells_a_new_value_of_a_key_from_the_old(store):
    store.create("a/1", b"old")
    before = store.listing("a")
    assert store.listing("a") == before
    store.delete("a/1")
    time.sleep(0.02)  # a filesystem's clock moves in ticks
    store.create("a/1", b"new")
    assert store.listing("a") != before
