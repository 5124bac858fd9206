"""Which versions exist and serve: restoring, uploading and deleting them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Literal
from weakref import WeakValueDictionary

from duolane.models.config import ModelConfig
from duolane.models.errors import DuolaneError, NotFound, NotReady
from duolane.models.registry import Contents, Registry, Version, check_name
from duolane.models.store.staging import StagedFile
from duolane.server.engine.builder import Urgency
from duolane.server.engine.deployment import Deployment
from duolane.server.engine.loader import Loader
from duolane.server.engine.planner import Planner
from duolane.server.metrics import Metrics

# Tuning takes a while and much memory, which a version that is soon replaced is not worth.
TUNE_AFTER_S = 60

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class ServedVersion:
    version: Version
    deployment: Deployment | None = None
    failure: str | None = None

    @property
    def state(self) -> Literal["loading", "ready", "failed"]:
        return "ready" if self.deployment else "failed" if self.failure else "loading"


class Lifecycle:
    def __init__(
        self, registry: Registry, loader: Loader, planner: Planner, metrics: Metrics
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._planner = planner
        self._metrics = metrics
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.models: dict[str, dict[int, ServedVersion]] = {}  # versions in ascending order
        for version in registry.found:
            self.models.setdefault(version.name, {})[version.number] = ServedVersion(version)

    def find(self, name: str, number: str | None = None) -> ServedVersion:
        """That version or, without a number, the newest that has not failed."""
        versions = self.models.get(name)
        if not versions:
            check_name(name)
            raise NotFound(f"There is no model {name!r}. Upload it, or see GET /models.")
        if number is None:
            for served in reversed(versions.values()):
                if not served.failure:  # no older one answers while a restart is loading it
                    return served
            return versions[max(versions)]
        if not (number.isdecimal() and len(number) < 20 and int(number) in versions):
            raise NotFound(f"Model {name!r} has no version {number!r:.40}, only {list(versions)}.")
        return versions[int(number)]

    def ready(self, name: str, number: str | None = None) -> tuple[Version, Deployment]:
        served = self.find(name, number)
        if served.deployment is None:
            state = f"failed to load: {served.failure}" if served.failure else "is still loading."
            raise NotReady(f"Version {served.version.number} of {name!r} {state}")
        return served.version, served.deployment

    async def restore(self) -> None:
        """Load what the store holds. One version that fails costs only itself."""
        stored = [served for versions in self.models.values() for served in versions.values()]
        # Those that take the traffic come first.
        stored.sort(key=lambda served: served is not self.find(served.version.name))
        for served in stored:
            version = served.version
            async with self._lock(version.name):
                if served.deployment or version.number not in self.models.get(version.name, {}):
                    continue  # uploaded again or deleted meanwhile
                try:
                    self._serve(served, await self._loader.load(version.name, version.contents))
                except DuolaneError as error:
                    log.error("%s version %d failed: %s", version.name, version.number, error)
                    served.failure = str(error)

    async def upload(
        self,
        name: str,
        file: StagedFile,
        config: ModelConfig | None = None,
        samples: StagedFile | None = None,
    ) -> tuple[ServedVersion, bool]:
        """The version with these contents, and whether it is new. A failure changes nothing."""
        check_name(name)
        async with self._lock(name), AsyncExitStack() as stack:
            newest = self.newest(name)
            sha256 = await stack.enter_async_context(self._holding(file))
            old = newest.version.contents if newest else Contents(file=sha256, config=ModelConfig())
            kept = old.samples if sha256 == old.file else None
            contents = Contents(
                file=sha256,
                config=config or old.config,
                samples=await stack.enter_async_context(self._holding(samples))
                if samples
                else kept,
            )
            return await self._add(name, contents)

    async def reconfigure(
        self, name: str, change: Callable[[ModelConfig], ModelConfig]
    ) -> tuple[ServedVersion, bool]:
        """As `upload`, with the newest version's files."""
        async with self._lock(name):
            old = (self.newest(name) or self.find(name)).version.contents
            return await self._add(name, old.model_copy(update={"config": change(old.config)}))

    def newest(self, name: str) -> ServedVersion | None:
        return next(reversed(self.models.get(name, {}).values()), None)

    async def tune_now(self, served: ServedVersion) -> None:
        if deployment := served.deployment:
            if deployment.tuning:
                deployment.tuning.cancel()
            deployment.tuning = deployment.in_background(
                self._planner.tune(deployment, Urgency.SHAPE)
            )
            await asyncio.wait([deployment.tuning])

    async def delete(self, name: str, number: str | None = None) -> list[int]:
        """Remove one version or all. Requests that are under way finish first."""
        async with self._lock(name):
            found = self.find(name, number)
            doomed = list(self.models[name].values()) if number is None else [found]
            for served in doomed:
                async with self._holding(served.version.contents.file):  # until it is unloaded
                    await asyncio.to_thread(self._registry.remove, served.version)
                    del self.models[name][served.version.number]
                    if not self.models[name]:
                        del self.models[name]
                    if served.deployment:
                        await self._loader.unload(served.deployment)
            if name not in self.models:
                self._metrics.forget(name)
        return [served.version.number for served in doomed]

    async def close(self) -> None:
        """Stop background work."""
        for versions in list(self.models.values()):
            for served in list(versions.values()):
                if served.deployment:
                    await served.deployment.stop_background()

    async def _add(self, name: str, contents: Contents) -> tuple[ServedVersion, bool]:
        newest = self.newest(name)
        if newest and newest.version.contents == contents:
            if newest.deployment is None:
                self._serve(newest, await self._loader.load(name, contents))
            return newest, False
        # Warm first, stored second: every version that exists has been able to serve.
        deployment = await self._loader.load(name, contents)
        try:
            version = await asyncio.to_thread(self._registry.add, name, contents)
        except BaseException:
            await self._loader.unload(deployment)
            raise
        served = self.models.setdefault(name, {})[version.number] = ServedVersion(version)
        self._serve(served, deployment)
        return served, True

    def _serve(self, served: ServedVersion, deployment: Deployment) -> None:
        served.deployment, served.failure = deployment, None
        deployment.label = f"{served.version.name} version {served.version.number}"
        deployment.tuning = deployment.in_background(self._tune_later(deployment))
        log.info("%s is ready.", deployment.label)

    async def _tune_later(self, deployment: Deployment) -> None:
        await asyncio.sleep(TUNE_AFTER_S)
        await self._planner.tune(deployment, Urgency.IDLE)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def _holding(self, file: StagedFile | str) -> AsyncIterator[str]:
        sha256 = await asyncio.to_thread(self._registry.hold, file)
        try:
            yield sha256
        finally:
            await asyncio.to_thread(self._registry.release, sha256)
