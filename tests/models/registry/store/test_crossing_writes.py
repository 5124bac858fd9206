"""Two replicas change one model. One freezes at each of its steps in turn, and may then die."""

import itertools
import os
import time
from functools import partial

import pytest

from duolane.models.config import ModelConfig
from duolane.models.errors import Conflict
from duolane.models.registry.registry import Contents, Registry, Variant
from duolane.models.registry.routing import Routing
from duolane.models.registry.store import blobs, turns
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.store.disk import DiskStore
from tests.buckets import MemoryStore, open_bucket
from tests.registries import add_version, held

WRITES = ("create", "put", "delete")
FATES = {"goes on": None, "dies": 0, "dies after one more write": 1}


class Died(BaseException):
    pass


class Freezing:
    """A store whose user stands still before one of its calls, until `meanwhile` has ended."""

    def __init__(self, store):
        self._store, self._steps_left, self._writes_left = store, -1, None

    def plan(self, step, counted, meanwhile, writes_left):
        self._steps_left, self._counted = step, counted
        self._meanwhile, self._fate = meanwhile, writes_left

    def __getattr__(self, name):
        if self._steps_left >= 0 and name in self._counted:
            self._steps_left -= 1
            if self._steps_left < 0:
                self._meanwhile()
                self._writes_left = self._fate
        if self._writes_left == 0:
            raise Died
        if self._writes_left and name in WRITES:
            self._writes_left -= 1
        return getattr(self._store, name)


class World:
    """A new store, in which the model `m` has the versions 1 and 2."""

    def __init__(self, store, folder):
        self.store, self._folder = store, folder
        self.first, self.second = (self.upload(self.replica(), data) for data in (b"1", b"2"))

    def replica(self, store=None):
        (copies := self._folder / os.urandom(8).hex()).mkdir()
        return Registry(DiskStore(copies, self._folder), store or self.store)

    def model(self):
        """As a replica that starts now finds it."""
        return self.replica().stored("m")

    def upload(self, registry, data):
        return add_version(self._folder, registry, "m", data)

    def change(self, registry, file=None, **keys):
        """A new file, or new keys of the config. The rest is the newest version's."""

        def derive(model):
            old = model.versions[max(model.versions)].contents
            config = ModelConfig(**old.config.as_json() | keys)
            return Contents(file=blob if file else old.file, config=config)

        def check(model, contents):
            if derive(model) != contents:
                raise Conflict("It would undo a newer version.")

        with held(registry, self._folder, file or b"2") as blob:
            return registry.add("m", derive(registry.stored("m")), check)

    def quantize(self, registry, data):
        with held(registry, self._folder, data) as blob:
            variant = Variant(file=blob, report={}, of=self.first.contents.digest)
            registry.attach(self.first, "int8", variant)
        return variant


def set_alias(registry, alias, number):
    def change(routing):
        if number not in registry.stored("m").versions or number in routing.unloaded:
            raise Conflict("The version is gone.")
        return routing.changed(aliases=routing.aliases | {alias: {number: 1}})

    registry.change_routing("m", change)


def delete(registry, version):
    def check():
        if registry.stored("m").routing.aliases_of(version.number):
            raise Conflict("An alias names it.")

    registry.remove(version, check=check)


def succeeds(work, world, registry):
    """None if it died, so that its caller cannot know."""
    try:
        work(world, registry)
    except (Conflict, StoreUnavailable):
        return False
    except Died:
        return None
    return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """A frozen replica outlasts any wait. What is on one machine's disk is not at stake here."""
    monkeypatch.setattr(turns, "PATIENCE_S", 0)
    monkeypatch.setattr(blobs, "PATIENCE_S", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=["memory", pytest.param("bucket", marks=pytest.mark.slow)])
def crossings(request, tmp_path):
    """Gives each world that can come about, and whether each of the two succeeded in it."""
    if request.param == "memory":
        new_store, counted, fates = MemoryStore, (*WRITES, "listing", "has"), FATES
    else:
        s3 = request.getfixturevalue("s3")
        new_store, counted, fates = lambda: open_bucket(s3.new_url()), WRITES, ["goes on"]

    def cross(frozen, other, step, fate, prepare):
        prepare(world := World(new_store(), tmp_path))
        ours, theirs, outcomes = world.replica(store := Freezing(world.store)), world.replica(), []
        meanwhile = lambda: outcomes.append(succeeds(other, world, theirs))  # noqa: E731
        store.plan(step, counted, meanwhile, FATES[fate])
        outcome = succeeds(frozen, world, ours)
        return (world, outcome, *outcomes) if outcomes else None

    def crossings(one, other, prepare=lambda world: None):
        for fate, order in itertools.product(fates, (1, -1)):
            for step in itertools.count():
                if not (found := cross(*(one, other)[::order], step, fate, prepare)):
                    assert step
                    break
                world, *outcomes = found
                yield world, *outcomes[::order]

    return crossings


def test_a_config_change_and_an_upload_never_undo_each_other(crossings):
    refused = set()
    for world, uploaded, configured in crossings(
        lambda world, registry: world.change(registry, file=b"new"),
        lambda world, registry: world.change(registry, max_batch=7),
    ):
        registry = world.replica()
        newest = max(registry.stored("m").versions.items())[1].contents
        assert (uploaded, configured) != (False, False)
        assert not uploaded or registry.blobs.fetch(newest.file).read_bytes() == b"new"
        assert not configured or newest.config.max_batch == 7
        refused.add((uploaded, configured))
        # Whatever was left behind, both can be sent again.
        world.change(registry, file=b"new")
        assert world.change(registry, max_batch=7).contents.file != world.second.contents.file
    assert refused >= {(True, False), (False, True)}


def test_of_an_alias_and_a_delete_of_its_version_exactly_one_succeeds(crossings):
    for world, aliased, deleted in crossings(
        lambda world, registry: set_alias(registry, "stable", 1),
        lambda world, registry: delete(registry, world.first),
    ):
        (registry := world.replica()).sweep()
        model = registry.stored("m")
        assert aliased != deleted
        assert not aliased or model.routing.aliases == {"stable": {1: 1}}
        assert not deleted or 1 not in model.versions
        assert 1 in model.versions or not model.routing.aliases
        assert len(world.store.listing("versions")) == len(model.versions)


def test_deleting_a_model_undoes_no_rollback_and_leaves_no_alias_to_the_next_model(crossings):
    def delete_and_upload(world, registry):
        registry.remove(world.second, world.first)
        set_alias(registry, "new", world.upload(registry, b"3").number)

    for world, _, replaced in crossings(
        lambda world, registry: set_alias(registry, "old", 2),
        delete_and_upload,
        prepare=lambda world: set_alias(world.replica(), "default", 1),
    ):
        model = world.model()
        if replaced:
            assert (list(model.versions), model.routing) == ([3], Routing(aliases={"new": {3: 1}}))
        elif 2 in model.versions:
            assert 1 in model.versions and model.routing.aliases["default"] == {1: 1}
        else:
            assert model.routing.aliases.keys() <= {"new"}


def test_an_upload_and_its_alias_outlive_a_delete_of_the_versions_before_it(crossings):
    for world, deleted, uploaded in crossings(
        lambda world, registry: registry.remove(world.second, world.first),
        lambda world, registry: set_alias(registry, "new", world.upload(registry, b"3").number),
        prepare=lambda world: set_alias(world.replica(), "default", 1),
    ):
        model = world.model()
        assert False not in (deleted, uploaded)
        assert not uploaded or model.routing.aliases["new"] == {3: 1}
        assert not deleted or model.versions.keys() <= {3}
        assert all(each.keys() <= model.versions.keys() for each in model.routing.aliases.values())


def test_a_variant_that_crosses_the_delete_of_its_version_leaves_no_record(crossings):
    for world, _, deleted in crossings(
        lambda world, registry: world.quantize(registry, b"small"),
        lambda world, registry: delete(registry, world.first),
    ):
        world.replica().sweep()
        assert not deleted or world.store.listing("variants") == {}


def test_a_late_removal_of_an_older_variant_spares_a_new_one(crossings):
    def replace(world, registry):
        registry.refresh()
        registry.detach(world.first, "int8")
        world.quantize(registry, b"theirs")

    for world, _, replaced in crossings(
        lambda world, registry: world.quantize(registry, b"ours"),
        replace,
        prepare=lambda world: world.quantize(world.replica(), b"old"),
    ):
        assert not replaced or world.model().variants[1]["int8"]


@pytest.mark.parametrize(
    ("crossings", "frozen_s"),
    [("memory", 0), ("memory", 86400), pytest.param("bucket", 0, marks=pytest.mark.slow)],
    indirect=["crossings"],
)
def test_a_clean_up_takes_no_file_from_a_new_version_however_long_either_is_frozen(
    crossings, monkeypatch, frozen_s
):
    offsets_s = itertools.count(step=frozen_s)

    def later(work, world, registry):
        offset_s = next(offsets_s)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + offset_s)
        work(world, registry)

    for world, uploaded, _ in crossings(
        partial(later, lambda world, registry: world.upload(registry, b"1")),
        partial(later, lambda world, registry: registry.sweep()),
        prepare=lambda world: delete(world.replica(), world.first),
    ):
        if uploaded:
            registry, blob = world.replica(), world.first.contents.file
            assert registry.blobs.fetch(blob).read_bytes() == b"1"
            registry.sweep()
            assert world.store.read(f"blobs/{blob}") == b"1"
            registry.remove(*registry.stored("m").versions.values())
            registry.sweep()
            assert world.store.listing("blobs") == world.store.listing("spares") == {}


def test_a_removal_that_times_out_and_arrives_later_takes_no_file(tmp_path):
    world, delayed = World(store := MemoryStore(), tmp_path), []
    delete(world.replica(), world.first)

    class Slow(Freezing):
        def delete(self, key):
            if key.startswith("blobs"):
                delayed.append(key)
                raise StoreUnavailable("cannot be reached")
            store.delete(key)

    world.replica(Slow(store)).sweep()
    blob = world.upload(world.replica(), b"1").contents.file
    store.delete(*delayed)
    assert world.replica().blobs.fetch(blob).read_bytes() == b"1"
