"""Keeps what is loaded in step with what the registry holds."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from weakref import WeakValueDictionary

from duolane.models.errors import DuolaneError, NotReady
from duolane.models.registry.registry import Registry
from duolane.models.registry.routing import DEFAULT_ALIAS, Routing
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.versions import StoredModel, Variant, Version
from duolane.server.background import Background, is_hopeless, may_pass
from duolane.server.deployments.deployment import Deployment
from duolane.server.deployments.loaded_model import LoadedModel
from duolane.server.deployments.versions.index import QUEUED, Roster, ServedVersion, dangling
from duolane.server.deployments.versions.warming import Warmer
from duolane.server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Keeper(Roster):
    """A model's versions are loaded and withdrawn one at a time, under its lock."""

    def __init__(self, registry: Registry, warmer: Warmer, metrics: Metrics) -> None:
        super().__init__()
        # Is shown the version and its warm variant before that serves, and may raise.
        self.on_variant: Callable[[Deployment, Deployment, Variant], None] = lambda *_: None
        self._registry = registry
        self._warmer = warmer
        self._metrics = metrics
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.background = Background()
        self._settling: dict[str, asyncio.Task[None]] = {}
        for name in registry.models:
            self._enrol_stored(name, is_arriving=False)

    async def restore(self) -> None:
        """Load the versions that take traffic. One that fails costs only itself."""
        for name, versions in self.models.items():
            self._report_dangling(name)
            self._let_sleep([served for served in versions.values() if served.state == "loading"])
        for name in list(self.models):
            async with self._lock(name):
                for served in self.with_traffic(name):
                    await self._load_if_due(served)
                await self._warm_traffic(name)

    async def open(self, served: ServedVersion) -> None:
        """Give a dormant version its deployment, which tells what it takes. It may fail instead."""
        if served.is_dormant and served.deployment is None:
            served.opening = served.opening or self.background.start(self._open(served))
            await asyncio.shield(served.opening)

    def wake(self, served: ServedVersion) -> asyncio.Task[DuolaneError | None]:
        """Load a dormant version. The task gives any failure, and others may wait for it too.

        It takes no lock, so that neither a request nor a rollback waits for an upload.
        """
        served.waking = served.waking or self.background.start(self._wake(served))
        return served.waking

    async def warm(self, served: ServedVersion) -> None:
        """Bring a ready version into memory. If that fails, its state says so."""
        if served.is_dormant:
            await asyncio.shield(self.wake(served))
        for deployment in served.deployment.with_variants[::-1] if served.deployment else ():
            with suppress(DuolaneError):
                await self._warmer.warm(deployment)

    async def ready(
        self, name: str, version: str | None, is_timed: bool = False
    ) -> tuple[Version, Deployment]:
        """The version that a request would get. Unless it `is_timed`, its model may be cold."""
        served = self.draw(name, version)
        await (self.warm(served) if is_timed and served.is_dormant else self.open(served))
        if served.deployment is None:
            raise served.not_ready()
        return served.version, served.deployment

    @property
    def is_restoring(self) -> bool:
        """After `restore`, whether it has left versions waiting for the store."""
        return any(
            served.state == "loading" and not served.is_arriving
            for versions in self.models.values()
            for served in versions.values()
        )

    async def refresh(self) -> None:
        """List what other replicas have changed, and begin to load and unload accordingly."""
        if self._registry.shared is None:
            return
        await asyncio.to_thread(self._registry.refresh)
        self._settling = {name: task for name, task in self._settling.items() if not task.done()}
        for name in self._registry.models.keys() | self.models.keys():
            if not self._is_in_step(name, stored := self._registry.stored(name)):
                self._enrol_stored(name, is_arriving=True)
                if not self._must_wait(name, stored):
                    self._steer(name, stored.routing)
                if name not in self._settling:
                    self._settling[name] = self.background.start(self._settle(name))

    def set_aside(self, model: LoadedModel, reason: str) -> None:
        """Fail the versions, or drop the variants, that have this model. They are tried again."""
        for served, base in self._users_of(model):
            log.error("%s is set aside: %s", served.label, reason)
            if base.model is model:
                self._fail(served, reason, is_retried=True)
                continue
            for precision in [key for key, each in base.variants.items() if each.model is model]:
                served.variant_failures[precision] = reason
                self.background.start(self._warmer.unload(base.variants.pop(precision)))
            self.background.start(self._retry(served))

    def rebuild(self, model: LoadedModel) -> None:
        """Withdraw its versions, which then drain and are loaded afresh in the background."""

        async def reload(name: str, old: Deployment) -> None:
            async with self._lock(name):
                await self._warmer.unload(old)
            await self._settle(name)

        for served, old in self._users_of(model):
            served.deployment, served.progress, served.is_dormant = None, QUEUED, False
            self._let_sleep([served])
            self.background.start(reload(served.version.name, old))

    async def close(self) -> None:
        """Stop background work."""
        await self.background.stop()
        for versions in list(self.models.values()):
            for served in list(versions.values()):
                if served.deployment:
                    await served.deployment.background.stop()

    def _let_sleep(self, versions: Sequence[ServedVersion]) -> None:
        """Of one model, and none of them loaded: those that take no traffic become dormant."""
        needed = self.with_traffic(versions[0].version.name) if versions else []
        for served in versions:
            served.is_dormant = served not in needed

    async def _open(self, served: ServedVersion) -> None:
        version = served.version
        try:
            deployment = await self._warmer.open(version.name, served.label, version.contents)
        except StoreUnavailable:
            raise
        except DuolaneError as error:
            self._fail_to_wake(served, error)
            return
        finally:
            served.opening = None
        if served.is_dormant and self._is_enrolled(served):
            served.deployment = deployment
        else:  # it has been unloaded or deleted meanwhile
            await self._warmer.unload(deployment)

    async def _wake(self, served: ServedVersion) -> DuolaneError | None:
        deployment = None
        try:
            await self.open(served)
            if deployment := served.deployment:
                await self._warmer.warm(deployment)
                if served.deployment is deployment and served.is_dormant:
                    served.variants_tried, served.variant_failures = {}, {}
                    # Without the lock, a variant may be removed while the others load.
                    while (
                        served.deployment is deployment and served.variants_tried != served.variants
                    ):
                        await self._follow_variants(served)
                    served.is_dormant = False
        except StoreUnavailable as error:
            return error
        except DuolaneError as error:
            if served.deployment is deployment:
                self._fail_to_wake(served, error)
        finally:
            served.waking = None
        return None if deployment and served.deployment is deployment else served.not_ready()

    def _fail_to_wake(self, served: ServedVersion, error: DuolaneError) -> None:
        if served.is_dormant:
            log.error("%s failed: %s", served.label, error)
            self._fail(served, str(error), _is_worth_retrying(served, error))

    async def _warm_traffic(
        self, name: str, routing: Routing | None = None, without: Collection[int] = ()
    ) -> None:
        """The versions `with_traffic`. If one fails, another may take its place."""
        tried: list[ServedVersion] = []
        while cold := [
            served
            for served in self.with_traffic(name, routing, without)
            if served.state == "ready" and not served.is_warm and served not in tried
        ]:
            tried.append(cold[0])
            await self.warm(cold[0])

    def _enrol_stored(self, name: str, is_arriving: bool) -> None:
        stored = self._registry.stored(name)
        for number, version in stored.versions.items():
            served = self.models.get(name, {}).get(number)
            if served is None or (served.version.fault and not version.fault):
                served = ServedVersion(version, failure=version.fault, is_arriving=is_arriving)
                self._enrol(served, stored.routing)
            served.variants = stored.variants.get(number, {})

    def _is_in_step(self, name: str, stored: StoredModel) -> bool:
        versions = self.models.get(name, {})
        if versions.keys() != stored.versions.keys() or self.routings[name] != stored.routing:
            return False
        for number, served in versions.items():
            is_loaded = served.deployment and not served.is_dormant
            variants = served.variants_tried if is_loaded else served.variants
            if (
                served.state == "loading"
                or (served.is_unloaded and served.deployment)
                or (served.version.fault and not stored.versions[number].fault)
                or variants != stored.variants.get(number, {})
            ):
                return False
        return True

    def _must_wait(self, name: str, stored: StoredModel) -> bool:
        """Whether an alias has moved to a version that is not warm here yet."""
        return name in self.models and any(
            served.state != "failed" and not served.is_warm
            for alias, weights in stored.routing.aliases.items()
            if weights != self.routings[name].aliases.get(alias)
            for number, served in self.models[name].items()
            if number in weights
        )

    async def _settle(self, name: str) -> None:
        """What is new is warmed before what is old goes, so that no request finds neither."""
        async with self._lock(name):
            while served := self._next_due(name):
                if not await self._load_if_due(served):
                    return
            stored = self._registry.stored(name)
            gone = (self.models.get(name, {}).keys() - stored.versions) | stored.routing.unloaded
            await self._warm_traffic(name, stored.routing, without=gone)
            async with AsyncExitStack() as afterwards:
                self._match(name, afterwards)
            for served in list(self.models.get(name, {}).values()):
                await self._load_if_due(served)

    def _next_due(self, name: str, but: ServedVersion | None = None) -> ServedVersion | None:
        self._enrol_stored(name, is_arriving=True)
        stored = self._registry.stored(name)
        for number, served in reversed(self.models.get(name, {}).items()):
            if number in stored.versions and number not in stored.routing.unloaded:
                if served.is_unloaded and not served.deployment:
                    served.is_unloaded = False
                    served.queue()
                if served.state == "loading" and served is not but:
                    return served
        return None

    def _match(self, name: str, afterwards: AsyncExitStack) -> None:
        """Withdraw what is deleted or unloaded. Requests that have it are waited for `afterwards`.

        All in one step, or requests would be steered to whichever was left.
        """
        stored = self._registry.stored(name)
        self._steer(name, stored.routing)
        if name in self.models and not stored.versions:
            afterwards.callback(self._metrics.forget, name)
        for number, served in list(self.models.get(name, {}).items()):
            if number not in stored.versions:
                del self.models[name][number]
            if served.deployment and (served.is_unloaded or number not in stored.versions):
                afterwards.push_async_callback(self._warmer.unload, served.deployment)
                served.deployment = None
            if served.is_unloaded or number not in stored.versions:
                served.is_dormant = False
        if self.models.get(name) == {}:
            del self.models[name], self.routings[name]
        self._report_dangling(name)

    def _report_dangling(self, name: str) -> None:
        stored = self._registry.stored(name)
        for alias, weights in stored.routing.aliases.items():
            if not any(weights.get(number) for number in stored.versions):
                outcome = "go to the newest version" if alias == DEFAULT_ALIAS else "get 404"
                log.error("%s Its requests %s.", dangling(name, alias, weights), outcome)

    async def _load_if_due(self, served: ServedVersion) -> bool:
        """False if the store is down. Then the next refresh tries again."""
        try:
            # It may have been uploaded again, unloaded or deleted meanwhile.
            if served.state == "loading" and self._is_enrolled(served):
                await self._load(served)
            if not served.is_dormant:
                await self._follow_variants(served)
        except StoreUnavailable:
            return False
        except DuolaneError as error:
            log.error("%s failed: %s", served.label, error)
        return True

    async def _load(self, served: ServedVersion) -> None:
        """A failure is recorded and raised."""

        def report(step: str) -> None:
            served.progress = step

        try:
            if served.version.fault:
                raise NotReady(served.version.fault)
            name, contents = served.version.name, served.version.contents
            self._serve(served, await self._warmer.load(name, served.label, contents, report))
        except StoreUnavailable:
            served.progress = "waiting for the store"
            raise
        except DuolaneError as error:
            self._fail(served, str(error), _is_worth_retrying(served, error))
            raise

    def _serve(self, served: ServedVersion, deployment: Deployment) -> None:
        served.deployment, served.failure = deployment, None
        served.is_arriving = served.is_dormant = False
        served.variants_tried, served.variant_failures = {}, {}
        deployment.label = deployment.model.label = served.label
        log.info("%s is ready.", served.label)

    def _fail(self, served: ServedVersion, reason: str, is_retried: bool) -> None:
        """Its requests drain later, and an older version takes its traffic."""
        if served.deployment:
            self.background.start(self._warmer.unload(served.deployment))
        served.deployment, served.failure, served.is_dormant = None, reason, False
        if is_retried:
            self.background.start(self._retry(served))
        self.background.start(self._warm_traffic(served.version.name))

    async def _retry(self, served: ServedVersion) -> None:
        """It stays `failed`, or without its variant, until a try succeeds."""
        attempt = served.failures = served.failures + 1
        await asyncio.sleep(served.retry.begin())
        async with self._lock(served.version.name):
            if not self._is_enrolled(served) or served.is_dormant or attempt != served.failures:
                return  # a later failure has its own try
            if served.state == "failed" and not self._would_take_traffic(served):
                if not served.version.unchecked:  # it has served before, so a request may try it
                    served.failure, served.is_arriving, served.is_dormant = None, False, True
                return
            try:
                if served.state == "failed":
                    await self._load(served)
                await self._follow_variants(served, failed_too=True)
            except StoreUnavailable:
                self.background.start(self._retry(served))
            except DuolaneError as error:
                log.error("%s failed again: %s", served.label, error)

    def _would_take_traffic(self, served: ServedVersion) -> bool:
        """If it were ready."""
        name, number = served.version.name, served.version.number
        if self.routings[name].aliases_of(number):
            return True
        default = self.find(name)
        is_steered = DEFAULT_ALIAS in self.routings[name].aliases
        is_next = default.state != "ready" or default.version.number < number
        return is_next and not (served.is_staged or is_steered)

    async def _follow_variants(self, served: ServedVersion, failed_too: bool = False) -> None:
        """A variant that fails costs only itself."""
        for precision in served.variant_failures if failed_too else ():
            served.variants_tried.pop(precision, None)
        for precision in sorted({*served.variants, *served.variants_tried}):
            variant, base = served.variants.get(precision), served.deployment
            if base is None or variant == served.variants_tried.get(precision):
                continue
            warm, failure = None, None
            try:
                if variant:
                    warm = await self._warm_variant(served, base, precision, variant)
            except StoreUnavailable:
                raise
            except DuolaneError as error:
                log.error("The %s variant of %s failed: %s", precision, base.label, error)
                failure = str(error)
                if may_pass(error):
                    self.background.start(self._retry(served))
            await self._swap_variant(served, base, precision, variant, warm)
            if failure:
                served.variant_failures[precision] = failure

    async def _warm_variant(
        self, served: ServedVersion, base: Deployment, precision: str, variant: Variant
    ) -> Deployment:
        contents = variant.contents(served.version.contents)
        warm = await self._warmer.load(
            served.version.name, f"{base.label} in {precision}", contents
        )
        async with self._warmer.unloading_on_error(warm):
            self.on_variant(base, warm, variant)
        return warm

    async def _swap_variant(
        self,
        served: ServedVersion,
        base: Deployment,
        precision: str,
        variant: Variant | None,
        warm: Deployment | None,
    ) -> None:
        leaving = warm  # if the version was set aside meanwhile
        if served.deployment is base:
            leaving = base.variants.pop(precision, None)
            served.variant_failures.pop(precision, None)
            served.variants_tried.pop(precision, None)
            if variant:
                served.variants_tried[precision] = variant
            if warm:
                base.variants[precision] = warm
                log.info("%s is ready.", warm.label)
        if leaving:
            await self._warmer.unload(leaving)

    def _users_of(self, model: LoadedModel) -> list[tuple[ServedVersion, Deployment]]:
        return [
            (served, base)
            for versions in self.models.values()
            for served in versions.values()
            if (base := served.deployment)
            and any(each.model is model for each in base.with_variants)
        ]

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


def _is_worth_retrying(served: ServedVersion, error: DuolaneError) -> bool:
    return may_pass(error) and not (served.version.fault or is_hopeless(error, served.retry))
