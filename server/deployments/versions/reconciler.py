"""Keeps what is loaded in step with what the registry holds."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from weakref import WeakValueDictionary

from duolane.models.errors import DuolaneError, NotReady
from duolane.models.registry.registry import Registry
from duolane.models.registry.routing import DEFAULT_ALIAS, Routing
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.versions import StoredModel, Variant, Version
from duolane.server.background import Background, is_hopeless, is_temporary
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.pipelines.needs import in_loading_order
from duolane.server.deployments.versions.index import VersionIndex, dangling
from duolane.server.deployments.versions.states import (
    DORMANT,
    FAILED,
    LOADING,
    NO_STORE,
    READY,
    RESTORING,
    UNLOADED,
    State,
    VersionEntry,
)
from duolane.server.deployments.versions.warming import Warmer

log = logging.getLogger(__name__)


class Reconciler:
    """A model's versions are loaded and withdrawn one at a time, under its lock."""

    def __init__(self, index: VersionIndex, registry: Registry, warmer: Warmer) -> None:
        self._index = index
        self._registry = registry
        self._warmer = warmer
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.background = Background()
        self._settling: dict[str, asyncio.Task[None]] = {}
        index.wanted.connect(self.wake)
        for name in registry.models:
            self.list_stored(name, RESTORING)

    async def restore(self) -> None:
        """Load the versions that take traffic. A failure does not stop the others."""
        for name in self._index.models:
            self._report_dangling(name)
            if not self.lock(name).locked():  # or a caller may be loading one of them
                self._let_sleep(name)
        for name in in_loading_order(self._registry.models):
            async with self.lock(name):
                self._let_sleep(name)
                for entry in self._index.with_traffic(name):
                    await self.load_if_due(entry)
                await self.warm_traffic(name)

    async def open(self, entry: VersionEntry) -> None:
        """Give a dormant version a deployment, for its metadata, without warming it."""
        if entry.state is DORMANT and entry.deployment is None:
            entry.opening = entry.opening or self.background.start(self._open(entry))
            await asyncio.shield(entry.opening)

    def wake(self, entry: VersionEntry) -> asyncio.Task[DuolaneError | None]:
        """Start loading a dormant version. The task is shared, and its result is any failure.

        It takes no lock, so that neither a request nor a rollback waits for an upload.
        """
        entry.waking = entry.waking or self.background.start(self._wake(entry))
        return entry.waking

    async def warm(self, entry: VersionEntry) -> None:
        """Bring a ready version into memory. If that fails, its state says so."""
        if entry.state is DORMANT:
            await asyncio.shield(self.wake(entry))
        for deployment in entry.deployment.with_variants[::-1] if entry.deployment else ():
            with suppress(DuolaneError):
                await self._warmer.warm(deployment)

    async def ready(
        self, name: str, version: str | None, is_timed: bool = False
    ) -> tuple[Version, Deployment]:
        """The version that a request would get. A dormant one is loaded only if `is_timed`."""
        entry = self._index.draw(name, version)
        await (self.warm(entry) if is_timed and entry.state is DORMANT else self.open(entry))
        if entry.deployment is None:
            raise entry.not_ready()
        return entry.version, entry.deployment.current()

    @property
    def is_restoring(self) -> bool:
        """Whether any version is still waiting to be restored."""
        return any(
            entry.state is RESTORING
            for versions in self._index.models.values()
            for entry in versions.values()
        )

    async def refresh(self) -> None:
        """List what other replicas have changed, and begin to load and unload accordingly."""
        if self._registry.shared is None:
            return
        await asyncio.to_thread(self._registry.refresh)
        self._settling = {name: task for name, task in self._settling.items() if not task.done()}
        for name in self._registry.models.keys() | self._index.models.keys():
            if not self._is_in_step(name, stored := self._registry.stored(name)):
                self.list_stored(name, LOADING)
                if not self.must_wait(name, stored):
                    self._index.set_routing(name, stored.routing)
                if name not in self._settling:
                    self._settling[name] = self.background.start(self.settle(name))

    def set_aside(self, model: LoadedModel, reason: str) -> None:
        """Fail the versions, or drop the variants, that use this model, and retry them later."""
        for entry, base in self._users_of(model):
            log.error("%s is set aside: %s", entry.label, reason)
            if base.model is model:
                self._fail(entry, reason, is_retried=True)
                continue
            for precision in [key for key, each in base.variants.items() if each.model is model]:
                entry.variant_failures[precision] = reason
                self.background.start(self._warmer.unload(base.variants.pop(precision)))
            self.background.start(self._retry(entry))

    def rebuild(self, model: LoadedModel) -> None:
        """Drain the versions that use this model, and load them afresh in the background."""

        async def reload(name: str, old: Deployment) -> None:
            async with self.lock(name):
                await self._warmer.unload(old)
            await self.settle(name)

        for entry, old in self._users_of(model):
            entry.rebuild()
            self._let_sleep(entry.version.name, only=entry)
            self.background.start(reload(entry.version.name, old))

    async def close(self) -> None:
        await self.background.stop()
        for versions in list(self._index.models.values()):
            for entry in list(versions.values()):
                if entry.deployment:
                    await entry.deployment.background.stop()

    def _let_sleep(self, name: str, only: VersionEntry | None = None) -> None:
        """Make dormant the versions that are being restored but take no traffic."""
        needed = self._index.with_traffic(name)
        for entry in [only] if only else self._index.models.get(name, {}).values():
            if entry.state is RESTORING and entry not in needed:
                entry.sleep()

    async def _open(self, entry: VersionEntry) -> None:
        version = entry.version
        try:
            deployment = await self._warmer.open(version.name, entry.label, version.contents)
        except StoreUnavailable:
            raise
        except DuolaneError as error:
            self._fail_to_wake(entry, error)
            return
        finally:
            entry.opening = None
        if entry.state is DORMANT:
            entry.deployment = deployment
        else:  # it has been unloaded or deleted meanwhile
            await self._warmer.unload(deployment)

    async def _wake(self, entry: VersionEntry) -> DuolaneError | None:
        deployment = None
        try:
            await self.open(entry)
            if deployment := entry.deployment:
                await self._warmer.warm(deployment)
                if entry.deployment is deployment and entry.state is DORMANT:
                    entry.variants_tried, entry.variant_failures = {}, {}
                    # Without the lock, a variant may be removed while the others load.
                    while entry.deployment is deployment and entry.variants_tried != entry.variants:
                        await self.follow_variants(entry)
                    if entry.deployment is deployment and entry.state is DORMANT:
                        entry.serve(deployment)
        except StoreUnavailable as error:
            return error
        except DuolaneError as error:
            if entry.deployment is deployment:
                self._fail_to_wake(entry, error)
        finally:
            entry.waking = None
        return None if deployment and entry.deployment is deployment else entry.not_ready()

    def _fail_to_wake(self, entry: VersionEntry, error: DuolaneError) -> None:
        if entry.state is DORMANT:
            log.error("%s failed: %s", entry.label, error)
            self._fail(entry, str(error), _is_worth_retrying(entry, error))

    async def warm_traffic(
        self, name: str, routing: Routing | None = None, without: Collection[int] = ()
    ) -> None:
        """Load the versions that take traffic, and the successor of any that fails."""
        tried: list[VersionEntry] = []
        while cold := [
            entry
            for entry in self._index.with_traffic(name, routing, without)
            if entry.status == "ready" and not entry.is_warm and entry not in tried
        ]:
            tried.append(cold[0])
            await self.warm(cold[0])

    def list_stored(self, name: str, state: State) -> None:
        """Add the stored versions that the index lacks, in this state."""
        stored = self._registry.stored(name)
        for number, version in stored.versions.items():
            entry = self._index.models.get(name, {}).get(number)
            if entry is None or (entry.version.fault and not version.fault):
                entry = VersionEntry(version, state)
                self._index.add(entry, stored.routing)
            entry.variants = stored.variants.get(number, {})

    def _is_in_step(self, name: str, stored: StoredModel) -> bool:
        versions = self._index.models.get(name, {})
        if (
            versions.keys() != stored.versions.keys()
            or self._index.routings[name] != stored.routing
        ):
            return False
        for number, entry in versions.items():
            variants = entry.variants_tried if entry.state is READY else entry.variants
            if (
                entry.status == "loading"
                or (entry.is_unload_wanted and entry.deployment)
                or (entry.version.fault and not stored.versions[number].fault)
                or variants != stored.variants.get(number, {})
            ):
                return False
        return True

    def must_wait(self, name: str, stored: StoredModel) -> bool:
        """Whether an alias has moved to a version that is not warm here yet."""
        return name in self._index.models and any(
            entry.status != "failed" and not entry.is_warm
            for alias, weights in stored.routing.aliases.items()
            if weights != self._index.routings[name].aliases.get(alias)
            for number, entry in self._index.models[name].items()
            if number in weights
        )

    async def settle(self, name: str) -> None:
        """Bring one model in step with the store, loading new versions before unloading old."""
        async with self.lock(name):
            while entry := self.next_due(name):
                if not await self.load_if_due(entry):
                    return
            stored = self._registry.stored(name)
            gone = (
                self._index.models.get(name, {}).keys() - stored.versions
            ) | stored.routing.unloaded
            await self.warm_traffic(name, stored.routing, without=gone)
            async with AsyncExitStack() as afterwards:
                self.withdraw_removed(name, afterwards)
            for entry in list(self._index.models.get(name, {}).values()):
                await self.load_if_due(entry)

    def next_due(self, name: str, but: VersionEntry | None = None) -> VersionEntry | None:
        self.list_stored(name, LOADING)
        stored = self._registry.stored(name)
        for number, entry in reversed(self._index.models.get(name, {}).items()):
            if number in stored.versions and number not in stored.routing.unloaded:
                if entry.state is UNLOADED:
                    entry.queue()
                if entry.status == "loading" and entry is not but:
                    return entry
        return None

    def withdraw_removed(self, name: str, afterwards: AsyncExitStack) -> None:
        """Stop routing to deleted and unloaded versions. `afterwards` drains and unloads them.

        This never awaits, so no request is routed to a version that is about to go too.
        """
        stored = self._registry.stored(name)
        self._index.set_routing(name, stored.routing)
        if name in self._index.models and not stored.versions:
            afterwards.callback(self._index.model_deleted.emit, name)
        for number, entry in list(self._index.models.get(name, {}).items()):
            old = None
            if number not in stored.versions:
                old = self._index.remove(name, number)
            elif entry.is_unload_wanted:
                old = entry.unload()
            if old:
                afterwards.push_async_callback(self._warmer.unload, old)
        self._index.remove_if_empty(name)
        self._report_dangling(name)

    def _report_dangling(self, name: str) -> None:
        stored = self._registry.stored(name)
        for alias, weights in stored.routing.aliases.items():
            if not any(weights.get(number) for number in stored.versions):
                outcome = "go to the newest version" if alias == DEFAULT_ALIAS else "get 404"
                log.error("%s Its requests %s.", dangling(name, alias, weights), outcome)

    async def load_if_due(self, entry: VersionEntry) -> bool:
        """Load a queued version and its variants. Returns False if the store is down."""
        try:
            # It may have been uploaded again, unloaded or deleted meanwhile.
            if entry.status == "loading" and self._index.has(entry):
                await self._load(entry)
            if entry.state is not DORMANT:
                await self.follow_variants(entry)
        except StoreUnavailable:
            return False
        except DuolaneError as error:
            log.error("%s failed: %s", entry.label, error)
        return True

    async def revive(self, entry: VersionEntry) -> None:
        """Load a version and its variants, unless they are loaded. Call it under the lock."""
        await self.warm(entry)
        if entry.state in (UNLOADED, FAILED):
            entry.queue()
        elif entry.state is DORMANT and not entry.deployment:
            entry.rebuild()  # so that no request wakes it while it loads
        if not entry.deployment:
            await self._load(entry)
        await self.follow_variants(entry, failed_too=True)

    async def _load(self, entry: VersionEntry) -> None:
        def report(step: str) -> None:
            entry.progress = step

        try:
            if entry.version.fault:
                raise NotReady(entry.version.fault)
            name, contents = entry.version.name, entry.version.contents
            loading = self._warmer.load(
                name, entry.label, contents, report, entry.version.needs_checking
            )
            self.serve(entry, await loading)
        except StoreUnavailable:
            entry.progress = NO_STORE
            raise
        except DuolaneError as error:
            self._fail(entry, str(error), _is_worth_retrying(entry, error))
            raise

    def serve(self, entry: VersionEntry, deployment: Deployment) -> None:
        entry.serve(deployment)
        entry.variants_tried, entry.variant_failures = {}, {}
        deployment.rename(entry.label)
        log.info("%s is ready.", entry.label)

    def _fail(self, entry: VersionEntry, reason: str, is_retried: bool) -> None:
        """Mark a version failed, drain it, and load the version that takes its traffic."""
        if old := entry.fail(reason):
            self.background.start(self._warmer.unload(old))
        if is_retried:
            self.background.start(self._retry(entry))
        self.background.start(self.warm_traffic(entry.version.name))

    async def _retry(self, entry: VersionEntry) -> None:
        """Load a failed version or variant again, after a backoff."""
        attempt = entry.failures = entry.failures + 1
        await asyncio.sleep(entry.retry.begin())
        async with self.lock(entry.version.name):
            if not self._index.has(entry) or entry.state is DORMANT or attempt != entry.failures:
                return  # a later failure has its own try
            if entry.status == "failed" and not self._would_take_traffic(entry):
                if not entry.version.unchecked:  # it has served before, so a request may try it
                    entry.sleep()
                return
            try:
                if entry.status == "failed":
                    await self._load(entry)
                await self.follow_variants(entry, failed_too=True)
            except StoreUnavailable:
                self.background.start(self._retry(entry))
            except DuolaneError as error:
                log.error("%s failed again: %s", entry.label, error)

    def _would_take_traffic(self, entry: VersionEntry) -> bool:
        name, number = entry.version.name, entry.version.number
        if self._index.routings[name].aliases_of(number):
            return True
        default = self._index.find(name)
        is_steered = DEFAULT_ALIAS in self._index.routings[name].aliases
        is_next = default.status != "ready" or default.version.number < number
        return is_next and not (entry.is_staged or is_steered)

    async def follow_variants(self, entry: VersionEntry, failed_too: bool = False) -> None:
        """Load and unload variants to match the store. A failure does not stop the others."""
        for precision in entry.variant_failures if failed_too else ():
            entry.variants_tried.pop(precision, None)
        for precision in sorted({*entry.variants, *entry.variants_tried}):
            variant, base = entry.variants.get(precision), entry.deployment
            if base is None or variant == entry.variants_tried.get(precision):
                continue
            warm, failure = None, None
            try:
                if variant:
                    warm = await self._warmer.load_variant(entry.version, base, precision, variant)
            except StoreUnavailable:
                raise
            except DuolaneError as error:
                log.error("The %s variant of %s failed: %s", precision, base.label, error)
                failure = str(error)
                if is_temporary(error):
                    self.background.start(self._retry(entry))
            await self.swap_variant(entry, base, precision, variant, warm)
            if failure:
                entry.variant_failures[precision] = failure

    async def swap_variant(
        self,
        entry: VersionEntry,
        base: Deployment,
        precision: str,
        variant: Variant | None,
        warm: Deployment | None,
    ) -> None:
        leaving = warm  # if the version was set aside meanwhile
        if entry.deployment is base:
            leaving = base.variants.pop(precision, None)
            entry.variant_failures.pop(precision, None)
            entry.variants_tried.pop(precision, None)
            if variant:
                entry.variants_tried[precision] = variant
            if warm:
                base.variants[precision] = warm
                log.info("%s is ready.", warm.label)
        if leaving:
            await self._warmer.unload(leaving)

    def _users_of(self, model: LoadedModel) -> list[tuple[VersionEntry, Deployment]]:
        return [
            (entry, base)
            for versions in self._index.models.values()
            for entry in versions.values()
            if (base := entry.deployment)
            and any(each.own_model is model for each in base.with_variants)
        ]

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


def _is_worth_retrying(entry: VersionEntry, error: DuolaneError) -> bool:
    return is_temporary(error) and not (entry.version.fault or is_hopeless(error, entry.retry))
