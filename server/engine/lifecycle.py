"""Changing which versions exist and serve: restoring, uploading, steering and deleting them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import TypeAlias
from weakref import WeakValueDictionary

from duolane.models.bundle import Bundle
from duolane.models.config import ModelConfig
from duolane.models.errors import Conflict, DuolaneError, NotFound
from duolane.models.registry import Contents, Registry, check_alias, check_name
from duolane.models.routing import Routing, Weights
from duolane.models.store.staging import StagedFile
from duolane.server.engine.builder import Urgency
from duolane.server.engine.deployment import Deployment
from duolane.server.engine.loader import Loader
from duolane.server.engine.planner import Planner
from duolane.server.engine.roster import QUEUED, Roster, ServedVersion
from duolane.server.metrics import Metrics

# Tuning takes a while and much memory, which a version that is soon replaced is not worth.
TUNE_AFTER_S = 60

# Keeps a file, new or stored, until the change is over, and gives its hash.
Hold: TypeAlias = Callable[[StagedFile | str], Awaitable[str]]

log = logging.getLogger(__name__)


class Lifecycle(Roster):
    """A model's versions are loaded and removed one at a time, and so is its routing changed.

    The two have separate locks, so that a rollback never waits for an upload.
    """

    def __init__(
        self, registry: Registry, loader: Loader, planner: Planner, metrics: Metrics
    ) -> None:
        super().__init__(registry)
        self._registry = registry
        self._loader = loader
        self._planner = planner
        self._metrics = metrics
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._routing_lock = asyncio.Lock()
        self._arrivals: set[asyncio.Task[None]] = set()

    async def restore(self) -> None:
        """Load what the store holds. One version that fails costs only itself."""
        stored = [served for versions in self.models.values() for served in versions.values()]
        # Those that take the traffic come first.
        stored.sort(key=lambda served: served is not self.find(served.version.name))
        for served in stored:
            await self._load_in_turn(served)

    async def upload(
        self, name: str, bundle: Bundle, activate: bool = True, waits: bool = True
    ) -> tuple[ServedVersion, bool]:
        """The version with these contents, and whether it is new.

        If it `waits`, a failure changes nothing. If not, the version is stored at once, and its
        state tells how it fares.
        """
        check_name(name)
        async with self._lock(name) if waits else nullcontext(), self._holding() as hold:
            file = await hold(bundle.model)
            companions = {key: await hold(each) for key, each in sorted(bundle.companions.items())}
            newest = self.newest(name)
            old = newest.version.contents if newest else Contents(file=file, config=ModelConfig())
            samples = bundle.samples or (old.samples if file == old.file else None)
            contents = Contents(
                file=file,
                companions=companions,
                config=bundle.config_after(old.config),
                samples=await hold(samples) if samples else None,
            )
            return await self._add(name, contents, activate, waits)

    async def reconfigure(
        self, name: str, change: Callable[[ModelConfig], ModelConfig]
    ) -> tuple[ServedVersion, bool]:
        """As `upload`, with the newest version's files. If that is staged, so is this."""
        async with self._lock(name):
            base = self.newest(name) or self.find(name)
            old = base.version.contents
            contents = old.model_copy(update={"config": change(old.config)})
            return await self._add(name, contents, activate=not base.is_staged, waits=True)

    async def tune_now(self, served: ServedVersion) -> None:
        if deployment := served.deployment:
            if deployment.tuning:
                deployment.tuning.cancel()
            deployment.tuning = deployment.in_background(
                self._planner.tune(deployment, Urgency.SHAPE)
            )
            await asyncio.wait([deployment.tuning])

    async def set_alias(self, name: str, alias: str, weights: Weights | None) -> None:
        """Point it at versions that are ready or, with None, remove it."""
        check_alias(alias)
        async with self._routing_lock:
            aliases = dict(self.aliases(name))
            if aliases.pop(alias, None) is None and weights is None:
                raise NotFound(f"Model {name!r} has no alias {alias!r}, only {list(aliases)}.")
            for number in weights or ():
                if (served := self.find(name, str(number))).state != "ready":
                    raise Conflict(f"An alias can name only ready versions. {served.not_ready()}")
            await self._route(name, aliases=aliases | ({alias: weights} if weights else {}))

    async def load(self, name: str, version: str | None = None) -> None:
        """Load one stored version or all again. Raises if none of them is ready afterwards."""
        async with self._lock(name):
            chosen = self._chosen(name, version)
            failures = []
            for served in reversed(chosen):
                try:
                    await self._revive(served)
                except DuolaneError as error:
                    failures.append(error)
            if len(failures) == len(chosen):
                raise failures[0]

    async def unload(self, name: str, version: str | None = None) -> None:
        """Free the memory of one version or all, and keep them. Requests under way finish first."""
        async with self._lock(name), AsyncExitStack() as afterwards, self._routing_lock:
            chosen = self._leaving(name, version)
            numbers = {served.version.number for served in chosen}
            await self._route(name, unloaded=self.routings[name].unloaded | numbers)
            for served in chosen:
                self._withdraw(served, afterwards)

    async def delete(self, name: str, version: str | None = None) -> list[int]:
        """Remove one version or all. Requests under way finish first."""
        async with self._lock(name), self._holding() as hold:
            async with AsyncExitStack() as afterwards, self._routing_lock:
                doomed = self._leaving(name, version)
                if len(doomed) == len(self.models[name]):
                    # First, so that no crash leaves an alias for the name's next upload to find.
                    await asyncio.to_thread(self._registry.set_routing, name, Routing())
                for served in doomed:
                    for blob in served.version.contents.blobs:
                        await hold(blob)  # until it is unloaded
                await self._remove(name, doomed, afterwards)
            if name not in self.models:
                self._metrics.forget(name)
        return [served.version.number for served in doomed]

    async def close(self) -> None:
        """Stop background work."""
        for task in self._arrivals:
            task.cancel()
        await asyncio.gather(*self._arrivals, return_exceptions=True)
        for versions in list(self.models.values()):
            for served in list(versions.values()):
                if served.deployment:
                    await served.deployment.stop_background()

    async def _add(
        self, name: str, contents: Contents, activate: bool, waits: bool
    ) -> tuple[ServedVersion, bool]:
        newest = self.newest(name)
        if newest and newest.version.contents == contents and (waits or not _is_down(newest)):
            if waits:
                await self._revive(newest)
            if activate and newest.is_staged:
                async with self._routing_lock:
                    activated = self.routings.get(name, Routing()).activated
                    await self._route(name, activated=activated | {newest.version.number})
            return newest, False
        # Warm first, stored second: a failed upload leaves nothing behind.
        deployment = await self._loader.load(name, contents) if waits else None
        try:
            version = await asyncio.to_thread(
                self._registry.add, name, contents, staged=not activate, unchecked=not waits
            )
        except BaseException:
            if deployment:
                await self._loader.unload(deployment)
            raise
        self._enrol(served := ServedVersion(version, is_arriving=True))
        if deployment:
            self._serve(served, deployment)
        else:
            self._arrivals.add(task := asyncio.create_task(self._load_in_turn(served)))
            task.add_done_callback(self._arrivals.discard)
        return served, True

    async def _load_in_turn(self, served: ServedVersion) -> None:
        version = served.version
        async with self._lock(version.name):
            # It may have been uploaded again, unloaded or deleted meanwhile.
            if served.state == "loading" and version.number in self.models.get(version.name, {}):
                try:
                    await self._revive(served)
                except DuolaneError as error:
                    log.error("%s version %d failed: %s", version.name, version.number, error)

    async def _revive(self, served: ServedVersion) -> None:
        """Load a stored version, unless it is loaded. A failure is recorded and raised."""
        name, number = served.version.name, served.version.number
        if served.deployment:
            return
        if _is_down(served):
            served.is_arriving, served.failure, served.progress = True, None, QUEUED
        if served.is_unloaded:
            async with self._routing_lock:
                await self._route(name, unloaded=self.routings[name].unloaded - {number})

        def report(step: str) -> None:
            served.progress = step

        try:
            self._serve(served, await self._loader.load(name, served.version.contents, report))
        except DuolaneError as error:
            served.failure = str(error)
            raise
        except Exception as error:
            log.exception("%s version %d failed unexpectedly.", name, number)
            served.failure = "The server failed unexpectedly. Its log has the details."
            raise DuolaneError(served.failure) from error

    def _serve(self, served: ServedVersion, deployment: Deployment) -> None:
        served.deployment, served.is_arriving = deployment, False
        deployment.label = f"{served.version.name} version {served.version.number}"
        deployment.tuning = deployment.in_background(self._tune_later(deployment))
        log.info("%s is ready.", deployment.label)

    async def _tune_later(self, deployment: Deployment) -> None:
        await asyncio.sleep(TUNE_AFTER_S)
        await self._planner.tune(deployment, Urgency.IDLE)

    async def _remove(
        self, name: str, doomed: list[ServedVersion], afterwards: AsyncExitStack
    ) -> None:
        removed = []
        try:
            for served in doomed:
                await asyncio.to_thread(self._registry.remove, served.version)
                removed.append(served)
        finally:
            # All in one step, or requests would be steered to whichever was left.
            for served in removed:
                del self.models[name][served.version.number]
                self._withdraw(served, afterwards)
            if not self.models[name]:
                del self.models[name], self.routings[name]

    def _withdraw(self, served: ServedVersion, afterwards: AsyncExitStack) -> None:
        """No request gets it from now on. Those that have it are waited for `afterwards`."""
        if served.deployment:
            afterwards.push_async_callback(self._loader.unload, served.deployment)
            served.deployment = None

    async def _route(self, name: str, **changes: object) -> None:
        """Call it under the routing lock."""
        self._versions(name)
        routing = self.routings[name].changed(**changes)
        await asyncio.to_thread(self._registry.set_routing, name, routing)
        self.routings[name] = routing
        for served in self.models[name].values():
            served.follow(routing)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def _holding(self) -> AsyncIterator[Hold]:
        held: list[str] = []

        async def hold(file: StagedFile | str) -> str:
            held.append(await asyncio.to_thread(self._registry.hold, file))
            return held[-1]

        try:
            yield hold
        finally:
            for sha256 in held:
                await asyncio.to_thread(self._registry.release, sha256)


def _is_down(served: ServedVersion) -> bool:
    return served.state in ("unloaded", "failed")
