"""The changes that callers make: uploading, steering, unloading and deleting versions."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any, TypeAlias

from duolane.models.bundle import Bundle
from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig, BadModel, Conflict, DuolaneError, NotFound
from duolane.models.importers.repository import Listed
from duolane.models.names import check_alias, check_name
from duolane.models.quantize.report import Report
from duolane.models.registry.registry import Check, Registry
from duolane.models.registry.routing import DEFAULT_ALIAS, Routing, Weights
from duolane.models.registry.store.base import StoreUnavailable
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import NO_FILE, Contents, StoredModel, Variant, Version
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.loader import OnProgress
from duolane.server.deployments.pipelines import needs
from duolane.server.deployments.pipelines.needs import Sees, sees_none
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.deployments.versions.repository import ModelRepository
from duolane.server.deployments.versions.states import (
    DORMANT,
    LOADING,
    RESTORING,
    STORING,
    VersionEntry,
)
from duolane.server.deployments.versions.uploads import Uploads
from duolane.server.deployments.versions.warming import Warmer

# Makes a variant's report, given the version and the variant, both warm.
Assess: TypeAlias = Callable[[Deployment, Deployment], Awaitable[dict[str, Any]]]

log = logging.getLogger(__name__)


class ModelControl:
    """Changes versions. Routing has its own lock, so a rollback never waits for an upload."""

    def __init__(
        self,
        index: VersionIndex,
        reconciler: Reconciler,
        registry: Registry,
        warmer: Warmer,
        repository: ModelRepository | None,
    ) -> None:
        self._index = index
        self._reconciler = reconciler
        self._registry = registry
        self._warmer = warmer
        self._repository = repository
        self._routing_lock = asyncio.Lock()
        self.uploads = Uploads(reconciler.background)

    async def upload(
        self,
        name: str,
        bundle: Bundle,
        activate: bool = True,
        waits: bool = True,
        report: OnProgress = lambda step: None,
        sees: Sees = sees_none,
    ) -> tuple[VersionEntry, bool]:
        """Add a version, or find the identical newest one. Also returns whether it is new.

        With `waits`, it is loaded before it is stored, so a failure changes nothing. Without, it
        is stored at once and loads in the background. It may be cancelled until it reports STORING.
        """
        check_name(name)
        waits = waits or not bundle.model  # a pipeline has nothing to load
        async with self._changing(name, locks=waits), self._warmer.holding() as hold:
            file = await hold(bundle.model) if bundle.model else NO_FILE
            companions = {key: await hold(each) for key, each in sorted(bundle.companions.items())}
            samples = await hold(bundle.samples) if bundle.samples else None

            def derive(old: Contents) -> Contents:
                return Contents(
                    file=file,
                    companions=companions,
                    # A pipeline's settings say nothing about a model.
                    config=bundle.config_after(
                        ModelConfig() if old.config.pipeline else old.config
                    ),
                    samples=samples or (old.samples if file == old.file else None),
                )

            newest = self._index.newest(name)
            old = newest.version.contents if newest else Contents(file=file, config=ModelConfig())
            check = self._against_lost_updates(name, derive)
            if old.samples:
                await hold(old.samples)
            return await self._add(name, derive(old), check, sees, activate, waits, report)

    async def reconfigure(
        self, name: str, change: Callable[[ModelConfig], ModelConfig], sees: Sees = sees_none
    ) -> tuple[VersionEntry, bool]:
        """Add a version with the newest one's files and staging, and a changed config."""

        def derive(old: Contents) -> Contents:
            return old.model_copy(update={"config": change(old.config)})

        async with self._changing(name):
            base = self._index.newest(name) or self._index.find(name)
            if base.version.fault:
                raise base.not_ready()
            contents = derive(base.version.contents)
            check = self._against_lost_updates(name, derive)
            return await self._add(name, contents, check, sees, not base.is_staged, waits=True)

    async def mount(self, versions: Sequence[Listed]) -> None:
        """List the model repository's versions at the start, for the reconciler to load."""
        for name in sorted({each.name for each in versions} & self._index.models.keys()):
            log.warning(
                "%s is both in the repository and in the store, which has the versions %s. The "
                "highest number serves, and for equal numbers the repository's.",
                name,
                list(self._index.models[name]),
            )
        for listed in versions:
            assert self._repository
            async with self._warmer.holding() as hold:
                version = await self._repository.read(listed, hold)
                async with self._reconciler.lock(version.name):
                    await asyncio.to_thread(self._registry.mount, version)
                    hidden = self._index.remove(version.name, version.number)
                    self._reconciler.list_stored(version.name, RESTORING)
                    if hidden:
                        await self._warmer.unload(hidden)

    async def reread(self, name: str) -> None:
        """Serve what the model repository now holds of one model, if there is a repository."""
        if self._repository is None:
            return
        async with self._warmer.holding() as hold:
            found = await self._repository.read_model(name, hold)
            known = [entry.version for entry in self._index.models.get(name, {}).values()]
            if not found and known and all(version.mounted for version in known):
                raise NotFound(
                    f"{name!r} is no longer in the model repository, so nothing was changed. "
                    "To stop serving it, unload it."
                )
            await self._remount(name, found)

    async def _remount(self, name: str, found: Sequence[Version]) -> None:
        """Replace a model's repository versions with `found`, whose files the caller holds.

        What is new is warm before anything is replaced, so a failure changes nothing.
        """
        async with self._changing(name), AsyncExitStack() as afterwards:
            listed = [entry.version for entry in self._index.models.get(name, {}).values()]
            old = {each.number: (each.contents, each.fault) for each in listed if each.mounted}
            new = [each for each in found if old.get(each.number) != (each.contents, each.fault)]
            numbers = {each.number for each in found}
            gone = [each for each in listed if each.mounted and each.number not in numbers]
            if not (new or gone):
                return
            if new and listed and DEFAULT_ALIAS not in self._index.routings[name].aliases:
                serving = self._index.find(name).version
                if not serving.mounted and serving.number > max(numbers):
                    raise Conflict(
                        f"The repository's {name!r} has changed, but version {serving.number}, "
                        "which was stored by an upload or a config, would keep its traffic. "
                        "Delete that version, or give the repository's a higher number."
                    )
            async with AsyncExitStack() as warming:
                warm = {}
                for version in new:
                    if version.fault:
                        raise BadModel(f"Version {version.number} of {name!r}: {version.fault}")
                    warm[version.number] = await self._warmer.load(
                        name, name, version.contents, is_upload=version.needs_checking
                    )
                    unloading = self._warmer.unloading_on_error(warm[version.number])
                    await warming.enter_async_context(unloading)
                if gone:
                    await self._reconciler.warm_traffic(
                        name, without=[each.number for each in gone]
                    )
                await warming.enter_async_context(self._routing_lock)
                for version in gone:
                    self._leaving(name, str(version.number))  # raises if an alias needs it
                for version in new:
                    await asyncio.to_thread(self._registry.mount, version)
                for version in gone:
                    await asyncio.to_thread(self._registry.unmount, version)
            # No await here, so that a request sees either all the old versions or all the new.
            for version in (*new, *gone):
                if replaced := self._index.remove(name, version.number):
                    afterwards.push_async_callback(self._warmer.unload, replaced)
            self._reconciler.list_stored(name, LOADING)
            for number, deployment in warm.items():
                self._reconciler.serve(self._index.models[name][number], deployment)
            self._reconciler.withdraw_removed(name, afterwards)  # one that was unloaded stays so
        await asyncio.to_thread(self._registry.sweep)

    async def attach(
        self,
        entry: VersionEntry,
        precision: str,
        file: StagedFile,
        assess: Assess,
    ) -> Variant:
        """Give a loaded version a variant, in place of any other. A failure changes nothing."""
        version = entry.version
        async with self._changing(version.name), self._warmer.holding() as hold:
            if (base := entry.deployment) is None:
                raise Conflict(
                    f"Version {version.number} of {version.name!r} is no longer loaded, "
                    "so it was given no variant."
                )
            variant = Variant(file=await hold(file), report={}, of=version.contents.digest)
            warm = await self._warmer.load_variant(version, base, precision, variant)
            async with self._warmer.unloading_on_error(warm):
                report = await assess(base, warm)
                # Round-trip through JSON, so that it compares equal to the stored copy.
                text = variant.model_copy(update={"report": report}).model_dump_json()
                variant = Variant.model_validate_json(text)
                warm.suits_auto = Report.model_validate(variant.report).suits_auto
                await asyncio.to_thread(self._registry.attach, version, precision, variant)
            self._reconciler.list_stored(version.name, LOADING)
            await self._reconciler.swap_variant(entry, base, precision, variant, warm)
        await asyncio.to_thread(self._registry.sweep)
        return variant

    async def detach(self, entry: VersionEntry, precision: str) -> None:
        async with self._changing(entry.version.name):
            await asyncio.to_thread(self._registry.detach, entry.version, precision)
            self._reconciler.list_stored(entry.version.name, LOADING)
            if entry.state is not DORMANT:
                await self._reconciler.follow_variants(entry)
        await asyncio.to_thread(self._registry.sweep)

    async def set_alias(
        self,
        name: str,
        alias: str,
        weights: Weights | None,
        replaces: bool = True,
        sees: Sees = sees_none,
    ) -> None:
        """Point an alias at ready versions, or remove it if `weights` is None."""

        def change(routing: Routing) -> Routing:
            versions = self._registry.stored(name).versions
            if gone := set(weights or ()) - versions.keys():
                raise NotFound(f"Version {min(gone)} of {name!r} has been deleted.")
            if down := set(weights or ()) & self._registry.stored(name).routing.unloaded:
                raise Conflict(f"Version {min(down)} of {name!r} has been unloaded.")
            staged = [number for number, version in versions.items() if version.staged]
            return routing.with_alias(alias, weights, staged)

        def check(routing: Routing) -> None:
            if weights is None:
                needs.refuse_deleting(self._registry.models, name, alias, sees)
            if not replaces and alias in routing.aliases:
                raise Conflict(f"Model {name!r} already has the alias {alias!r}. It was not moved.")

        check_alias(alias)
        async with self._changing(name, locks=False):
            if weights is None and alias not in (known := self._stored_aliases(name)):
                raise NotFound(f"Model {name!r} has no alias {alias!r}, only {known}.")
            for number in weights or ():
                await self._catch_up_with(self._index.find(name, str(number)))
            # Load the versions before they get traffic.
            if weights is None:
                await self._reconciler.warm_traffic(name, change(self._index.routings[name]))
            for number in [number for number, weight in (weights or {}).items() if weight]:
                await self._reconciler.warm(self._index.find(name, str(number)))
            async with self._routing_lock:
                for number in weights or ():
                    if (entry := self._index.find(name, str(number))).status != "ready":
                        why = entry.not_ready()
                        raise Conflict(f"An alias can name only ready versions. {why}")
                await self._route(name, change, check)

    async def load(self, name: str, version: str | None = None) -> None:
        """Load one stored version or all again. Raises if none of them is ready afterwards."""
        await self.reread(name)
        async with self._changing(name):
            chosen = self._index.chosen(name, version)
            failures = []
            for entry in reversed(chosen):
                try:
                    is_asleep = entry.status == "ready" and not entry.is_warm
                    if version is not None or not is_asleep or self._index.routings[name].fault:
                        await self._revive(entry)
                except DuolaneError as error:
                    failures.append(error)
            if len(failures) == len(chosen):
                raise failures[0]
            await self._reconciler.warm_traffic(name)

    async def unload(self, name: str, version: str | None = None) -> None:
        """Unload one version or all, but keep them stored. Running requests finish first."""
        async with self._withdrawing(name, version) as leaving:
            numbers = {entry.version.number for entry in leaving}

            def change(old: Routing) -> Routing:
                self._refuse_if_aliased(name, version)
                return old.changed(unloaded=old.unloaded | numbers)

            await self._route(name, change)

    async def delete(
        self, name: str, version: str | None = None, sees: Sees = sees_none
    ) -> list[int]:
        """Remove one version or all. Requests under way finish first."""

        def check() -> None:
            self._refuse_if_aliased(name, version)
            needs.refuse_deleting(self._registry.models, name, version, sees)

        async with self._withdrawing(name, version) as leaving:
            check()
            doomed = [entry.version for entry in leaving]
            if mounted := [each.number for each in doomed if each.mounted]:
                raise Conflict(
                    f"Version {mounted[0]} of {name!r} comes from --model-repository, and would "
                    "be back at the next start. Remove it there, or unload it."
                )
            # Versions with traffic go last, in case this is interrupted.
            default, routing = self._index.find(name).version, self._registry.stored(name).routing
            doomed.sort(key=lambda each: (each is default, bool(routing.aliases_of(each.number))))
            await asyncio.to_thread(self._registry.remove, *doomed, check=check)
        await asyncio.to_thread(self._registry.sweep)
        return sorted(each.number for each in doomed)

    @asynccontextmanager
    async def _withdrawing(
        self, name: str, version: str | None
    ) -> AsyncIterator[list[VersionEntry]]:
        """Yield the versions to remove. Once the caller has stored that, drain and unload them."""
        async with self._changing(name):
            if version is not None:
                await self._warm_successors(name, version)
            async with AsyncExitStack() as afterwards, self._routing_lock:
                leaving = self._leaving(name, version)
                try:
                    yield leaving
                finally:
                    self._reconciler.withdraw_removed(name, afterwards)

    async def _warm_successors(self, name: str, version: str) -> None:
        """Load the versions that will take over this version's traffic."""
        [leaving] = self._leaving(name, version)
        while self._registry.shared and (due := self._reconciler.next_due(name, but=leaving)):
            if not await self._reconciler.load_if_due(due):
                raise StoreUnavailable("cannot be reached")
            await self._reconciler.refresh()
        if leaving in self._index.with_traffic(name):
            await self._reconciler.warm_traffic(name, without=[leaving.version.number])

    def _leaving(self, name: str, version: str | None) -> list[VersionEntry]:
        """The versions to remove. Raises Conflict if an alias names the one asked for."""
        chosen = self._index.chosen(name, version)
        self._refuse_if_aliased(name, version)
        return chosen

    def _refuse_if_aliased(self, name: str, version: str | None) -> None:
        """Also called as the change is stored, since another replica may have set an alias."""
        routing = self._registry.stored(name).routing
        if version is not None and (aliases := routing.aliases_of(number := int(version))):
            raise Conflict(
                f"Version {number} of {name!r} is named by the alias {', '.join(aliases)}. "
                "Point that elsewhere or delete it first."
            )

    async def _add(
        self,
        name: str,
        contents: Contents,
        check: Check,
        sees: Sees,
        activate: bool,
        waits: bool,
        report: OnProgress = lambda step: None,
    ) -> tuple[VersionEntry, bool]:
        if bool(contents.file) == bool(contents.config.pipeline):
            raise BadConfig("A version has either an ONNX file or a `pipeline`, and never both.")
        needs.check_access(contents.config, sees)
        newest = self._index.newest(name)
        if newest and self._is_same(newest, contents) and (waits or not _is_down(newest)):
            report(STORING)
            number = newest.version.number
            await asyncio.to_thread(self._registry.repair, newest.version)
            if waits:
                await self._revive(newest)
            if activate and newest.is_staged:
                async with self._routing_lock:
                    await self._route(name, lambda r: r.changed(activated=r.activated | {number}))
            return newest, False
        # Warm first, stored second: a failed upload leaves nothing behind.
        deployment = None
        if waits:
            deployment = await self._warmer.load(name, name, contents, report, is_upload=True)
        report(STORING)
        async with self._warmer.unloading_on_error(deployment):
            version = await asyncio.to_thread(
                self._registry.add, name, contents, check, staged=not activate, unchecked=not waits
            )
        # A refresh may have listed it already.
        entry = self._index.models.get(name, {}).get(version.number) or self._index.add(
            VersionEntry(version, LOADING), self._registry.stored(name).routing
        )
        if deployment:
            self._reconciler.serve(entry, deployment)
        else:
            self._reconciler.background.start(self._reconciler.settle(name))
        return entry, True

    def _against_lost_updates(self, name: str, derive: Callable[[Contents], Contents]) -> Check:
        """Make a check that raises Conflict if this change would undo a concurrent upload."""
        known = set(self._index.models.get(name, ()))

        def check(stored: StoredModel, contents: Contents) -> None:
            needs.check_still_stored(self._registry.models, contents.config)
            since = [v for v in stored.versions.values() if v.number not in known and not v.fault]
            if since and derive(since[-1].contents) != contents:
                raise Conflict(
                    f"Version {since[-1].number} of {name!r} was stored meanwhile, and this change "
                    "would undo it. Send it again to build on that version."
                )

        return check

    def _stored_aliases(self, name: str) -> list[str]:
        self._index.versions(name)
        return list(self._registry.stored(name).routing.aliases)

    def _is_same(self, entry: VersionEntry, contents: Contents) -> bool:
        version = entry.version
        is_stored = version.number in self._registry.stored(version.name).versions
        return is_stored and version.contents == contents

    async def _revive(self, entry: VersionEntry) -> None:
        """Load a stored version and its variants, unless they are loaded."""
        name, number = entry.version.name, entry.version.number
        if entry.is_unload_wanted or self._index.routings[name].fault:
            async with self._routing_lock:
                await self._route(name, lambda old: old.changed(unloaded=old.unloaded - {number}))
        await self._reconciler.revive(entry)

    async def _catch_up_with(self, entry: VersionEntry) -> None:
        """Wait for a version to load here: another replica may have reported it ready."""
        while self._registry.shared and not entry.version.unchecked and entry.status == "loading":
            if self._registry.outage or not self._index.has(entry):
                return
            await asyncio.sleep(0.05)

    async def _route(
        self,
        name: str,
        change: Callable[[Routing], Routing],
        check: Callable[[Routing], None] = lambda stored: None,
    ) -> None:
        """Store a routing change, unless `check` raises, and apply it. Hold the routing lock."""

        def checked(stored: Routing) -> Routing:
            check(stored)
            return change(stored)

        self._index.versions(name)
        await asyncio.to_thread(self._registry.change_routing, name, checked)
        stored = self._registry.stored(name)
        # This change holds at once, even if another replica's must wait for a version to be warm.
        must_wait = self._reconciler.must_wait(name, stored)
        self._index.set_routing(
            name, change(self._index.routings[name]) if must_wait else stored.routing
        )

    @asynccontextmanager
    async def _changing(self, name: str, locks: bool = True) -> AsyncIterator[None]:
        """Take the model's lock if `locks`, and refresh from the store before a change."""
        if self._registry.outage:  # rather than have every caller wait for a time-out in turn
            raise StoreUnavailable(self._registry.outage)
        async with self._reconciler.lock(name) if locks else nullcontext():
            await self._reconciler.refresh()
            yield


def _is_down(entry: VersionEntry) -> bool:
    return entry.status in ("unloaded", "failed")
