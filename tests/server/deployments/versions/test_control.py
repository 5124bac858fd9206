"""Two replicas on one folder. Their loader runs nothing, so a test decides when a model is warm."""

import asyncio
import itertools
from functools import wraps
from types import SimpleNamespace

import pytest

from duolane.models.bundle import gather
from duolane.models.errors import BadModel, BuildFailed, Conflict, NotFound, StorageFull
from duolane.models.importers.repository import Listed
from duolane.models.registry.layout import key_of
from duolane.models.registry.registry import Registry
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.store.disk import DiskStore
from duolane.models.registry.store.staging import StagedFile
from duolane.server.deployments.versions import replication, states
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.deployments.versions.repository import ModelRepository
from duolane.server.deployments.versions.warming import Warmer


class Opened:
    def __init__(self):
        self.variants, self.with_variants, self.label = {}, [self], ""
        self.model = self.own_model = SimpleNamespace(is_in_memory=False)

    def current(self):
        return self

    def rename(self, label):
        self.label = label


class GatedLoader:
    def __init__(self, blobs):
        self.blobs = blobs
        self.may_finish, self.is_waiting = asyncio.Event(), asyncio.Event()
        self.may_finish.set()
        self.failures = []

    async def open(self, name, label, contents, report, is_upload):
        for blob in contents.blobs:
            await asyncio.to_thread(self.blobs.fetch, blob)
        return Opened()

    async def warm(self, deployment, report):
        if deployment.model.is_in_memory:
            return
        if not self.may_finish.is_set():
            self.is_waiting.set()
            await self.may_finish.wait()
        if self.failures:
            raise self.failures.pop()
        deployment.model.is_in_memory = True

    async def unload(self, deployment):
        pass


class Replica:
    """The index, the reconciler and the control of one server, whose methods it answers to."""

    def __init__(self, folder, shared):
        folder.mkdir()
        self.registry = Registry(DiskStore(folder, folder), shared)
        self.folder, self.loader = folder, GatedLoader(self.registry.blobs)
        index = VersionIndex()
        warmer = Warmer(self.registry.blobs, self.loader, None, index)
        reconciler = Reconciler(index, self.registry, warmer)
        repository = ModelRepository(folder, None, folder)
        control = ModelControl(index, reconciler, self.registry, warmer, repository)
        self.parts = control, reconciler, index

    def __getattr__(self, name):
        return next(getattr(part, name) for part in self.parts if hasattr(part, name))

    async def send(self, data, **options):
        with StagedFile(self.folder) as file:
            file.write(data)
            served, _ = await self.upload("m", gather({"model.onnx": file}), **options)
        return served.version

    async def stalled(self, work):
        """Starts it, and returns once this replica is in a warm-up that does not end."""
        self.loader.may_finish.clear()
        task = asyncio.create_task(work)
        await self.loader.is_waiting.wait()
        return task

    async def finish(self, task):
        self.loader.may_finish.set()
        return await task

    def answering(self, version=None):
        served = self.draw("m", version)
        assert served.is_warm
        return served.version.number


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return DiskStore(tmp_path / "shared", tmp_path)


@pytest.fixture
def replica(shared, tmp_path):
    numbers = itertools.count()
    return lambda: Replica(tmp_path / str(next(numbers)), shared)


def on_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 30))

    return run


async def serving_version_1(replica):
    await (a := replica()).send(b"1")
    await (b := replica()).restore()
    return a, b


def batch_of_4(config):
    return config.model_copy(update={"max_batch": 4})


def down(*_):
    raise StoreUnavailable("cannot be reached")


@on_a_loop
async def test_a_start_outlasts_an_outage(replica, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(replication, "POLL_S", 0.01)
    await replica().send(b"1")
    new, shared.stream = replica(), down
    starting = asyncio.create_task(replication.restore_and_follow(new.registry, new, tmp_path))
    while new.find("m").progress != "waiting for the store":
        await asyncio.sleep(0.01)
    assert not (await asyncio.wait([starting], timeout=0.2))[0]
    del shared.stream
    await starting
    assert new.answering() == 1


@pytest.mark.parametrize("change", ["delete", "unload"])
@pytest.mark.parametrize("alias", [None, "prod"])
@on_a_loop
async def test_a_version_serves_until_its_successor_from_elsewhere_is_warm(replica, change, alias):
    a, b = await serving_version_1(replica)
    if alias:
        await b.set_alias("m", alias, {1: 1})
    await a.send(b"2")
    if alias:
        await a.set_alias("m", alias, {2: 1})
    leaving = await b.stalled(getattr(b, change)("m", "1"))
    await asyncio.wait([leaving], timeout=0.1)
    assert b.answering(alias) == 1
    await b.finish(leaving)
    assert b.answering(alias) == 2


@on_a_loop
async def test_a_version_unloaded_elsewhere_serves_until_its_successor_is_warm(replica):
    a, b = await serving_version_1(replica)
    await a.send(b"2")
    await a.unload("m", "1")
    await b.stalled(b.refresh())
    assert b.answering() == 1


@on_a_loop
async def test_an_alias_set_elsewhere_protects_its_version(replica):
    a, b = await serving_version_1(replica)
    await a.send(b"2")
    await a.set_alias("m", "prod", {2: 1})
    b.loader.may_finish.clear()
    with pytest.raises(Conflict, match="alias prod"):
        await b.delete("m", "2")


@on_a_loop
async def test_an_alias_holds_at_once_and_does_not_hurry_one_that_waits(replica):
    a, b = await serving_version_1(replica)
    await a.send(b"2", activate=False)
    await a.set_alias("m", "default", {2: 1})
    await b.stalled(b.refresh())
    await b.set_alias("m", "previous", {1: 1})
    assert b.answering() == b.answering("previous") == 1
    assert replica().aliases("m") == {"default": {2: 1}, "previous": {1: 1}}


@on_a_loop
async def test_a_new_config_does_not_undo_an_upload_elsewhere(replica):
    a, b = await serving_version_1(replica)
    changing = await b.stalled(b.reconfigure("m", batch_of_4))
    second = await a.send(b"2")
    with pytest.raises(Conflict, match="Version 2"):
        await b.finish(changing)
    served, _ = await b.reconfigure("m", batch_of_4)
    assert served.version.contents.file == second.contents.file


@on_a_loop
async def test_an_upload_is_refused_only_if_it_would_inherit_something_else(replica):
    a, b = await serving_version_1(replica)
    uploading = await b.stalled(b.send(b"b"))
    await a.send(b"a")
    assert (await b.finish(uploading)).number == 3

    await (c := replica()).restore()
    uploading = await c.stalled(c.send(b"c"))
    await a.reconfigure("m", batch_of_4)
    with pytest.raises(Conflict, match="Version 4"):
        await c.finish(uploading)


@pytest.mark.parametrize("records_removed", range(4))
@on_a_loop
async def test_a_delete_that_is_cut_short_undoes_no_rollback(replica, shared, records_removed):
    a = replica()
    for data in (b"good", b"bad", b"worse"):
        await a.send(data)
    await a.set_alias("m", "default", {1: 1})
    steps = iter([shared.delete] * records_removed)
    shared.delete = lambda key: next(steps, down)(key)
    with pytest.raises(StoreUnavailable):
        await a.delete("m")
    del shared.delete
    await (b := replica()).restore()
    assert "m" not in b.models  # one record decides the whole delete
    await b.send(b"new")
    assert list(b.models["m"]) == [4] and b.aliases("m") == replica().aliases("m") == {}


@on_a_loop
async def test_an_alias_whose_version_is_gone_says_so(replica, shared, caplog):
    await (a := replica()).send(b"1")
    await a.send(b"2")
    for alias in ("default", "prod"):
        await a.set_alias("m", alias, {1: 1})
    shared.delete(key_of("versions", "m", 1))
    await (b := replica()).restore()
    assert b.answering() == 2 and "'default' of 'm' names version 1" in caplog.text
    with pytest.raises(NotFound, match="'prod' of 'm' names version 1"):
        b.answering("prod")


@on_a_loop
async def test_any_failure_to_read_a_repositorys_model_costs_only_that_model(replica, tmp_path):
    class Broken(Listed):
        def bundle(self, stage):
            raise RuntimeError

    (file := tmp_path / "model.onnx").write_bytes(b"1")
    listed = [Broken("broken", 1), Listed("m", 1, {file.name: file}, root=tmp_path)]
    await (a := replica()).mount(listed)
    await a.restore()
    assert [a.find(name).status for name in ("broken", "m")] == ["failed", "ready"]


async def restarted_with_two_versions(replica):
    await (a := replica()).send(b"1")
    await a.send(b"2")
    await (b := replica()).restore()
    return a, b


@on_a_loop
async def test_a_start_loads_only_the_versions_that_take_traffic(replica):
    a = replica()
    for data in (b"1", b"2", b"3", b"4"):
        await a.send(data)
    await a.send(b"5", activate=False)
    await a.set_alias("m", "canary", {1: 1, 2: 0})
    await (b := replica()).restore()
    assert [served.status for served in b.models["m"].values()] == ["ready"] * 5
    assert [number for number, served in b.models["m"].items() if served.is_warm] == [1, 4]


@pytest.mark.parametrize("change", ["alias", "delete", "unload", "elsewhere"])
@on_a_loop
async def test_a_rollback_warms_its_version_before_it_moves_traffic(replica, change):
    a, b = await restarted_with_two_versions(replica)

    async def roll_back():
        if change == "elsewhere":
            await a.set_alias("m", "default", {1: 1})
            await b.refresh()
            while b.draw("m").version.number == 2:
                await asyncio.sleep(0.01)
        else:
            await (
                b.set_alias("m", "default", {1: 1})
                if change == "alias"
                else getattr(b, change)("m", "2")
            )

    rolling = await b.stalled(roll_back())
    assert b.answering() == 2
    await b.finish(rolling)
    assert b.answering() == 1


@on_a_loop
async def test_a_rollback_to_a_version_that_no_longer_loads_changes_nothing(replica):
    _, b = await restarted_with_two_versions(replica)
    b.loader.failures = [BadModel("It is no good.")]
    with pytest.raises(Conflict, match="no good"):
        await b.set_alias("m", "default", {1: 1})
    assert b.answering() == 2 and b.aliases("m") == {}


@on_a_loop
async def test_a_load_that_fails_for_a_passing_cause_is_tried_again(replica, monkeypatch):
    monkeypatch.setattr(states, "FIRST_RETRY_S", 0.01)
    await (a := replica()).send(b"1")
    await a.send(b"2")
    (b := replica()).loader.failures = [StorageFull("The disk is full.")]
    await b.restore()
    assert b.find("m", "1").is_warm
    while b.find("m", "2").status != "ready":
        await asyncio.sleep(0.01)
    assert b.answering() == 2


@on_a_loop
async def test_a_failed_upload_that_would_take_no_traffic_is_not_built_again(replica, monkeypatch):
    monkeypatch.setattr(states, "FIRST_RETRY_S", 0.01)
    await (a := replica()).send(b"1")
    a.loader.failures = [BuildFailed("It took too much memory.")]
    await a.send(b"2", waits=False, activate=False)
    while a.find("m", "2").status != "failed":
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)  # a further try would succeed
    assert a.find("m", "2").status == "failed"


@on_a_loop
async def test_a_request_does_not_wake_a_version_that_a_load_call_is_loading(replica):
    _, b = await restarted_with_two_versions(replica)
    opening, failures = b.loader.open, [StoreUnavailable("cannot be reached")]
    b.loader.open = lambda *arguments: (
        down() if failures and failures.pop() else opening(*arguments)
    )
    loading = await b.stalled(b.load("m", "1"))
    assert b.find("m", "1").status == "loading"
    await b.finish(loading)
    assert b.answering("1") == 1
