"""Loads stored contents, and keeps their files on this machine for as long as they are loaded."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeAlias

from duolane.backends.catalog import Inventory
from duolane.models.errors import DuolaneError
from duolane.models.quantize.report import Report
from duolane.models.registry.store.blobs import Blobs
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import Contents, Variant, Version
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.loader import Loader, OnProgress
from duolane.server.deployments.pipelines.loading import open_pipeline
from duolane.server.deployments.versions.index import VersionIndex

# Keeps a file, new or stored, until the block ends, and gives its hash.
KeepFile: TypeAlias = Callable[[StagedFile | str], Awaitable[str]]

log = logging.getLogger(__name__)


class Warmer:
    def __init__(
        self, blobs: Blobs, loader: Loader, inventory: Inventory, index: VersionIndex
    ) -> None:
        self._index = index
        self._inventory = inventory
        self._blobs = blobs
        self._loader = loader
        self._held: dict[Deployment, AsyncExitStack] = {}

    async def load(
        self,
        name: str,
        label: str,
        contents: Contents,
        report: OnProgress = lambda step: None,
        is_upload: bool = False,
    ) -> Deployment:
        """`open`, then `warm`. All three raise only errors that are safe to show a client."""
        deployment = await self.open(name, label, contents, report, is_upload)
        async with self.unloading_on_error(deployment):
            await self.warm(deployment, report)
        return deployment

    async def load_variant(
        self, version: Version, base: Deployment, precision: str, variant: Variant
    ) -> Deployment:
        self._inventory.check_precision(precision)  # another replica may have made it
        label = f"{base.label} in {precision}"
        with _hiding_bugs(label):  # a variant that is still being made has no report yet
            suits_auto = bool(variant.report) and Report.model_validate(variant.report).suits_auto
        deployment = await self.load(version.name, label, variant.contents(version.contents))
        deployment.suits_auto = suits_auto
        return deployment

    async def open(
        self,
        name: str,
        label: str,
        contents: Contents,
        report: OnProgress = lambda step: None,
        is_upload: bool = False,
    ) -> Deployment:
        """Make a deployment and hold its files. It is cold unless it shares a loaded model."""
        if contents.config.pipeline:
            with _hiding_bugs(label):
                config = contents.config
                return await open_pipeline(self._index, name, label, config, report, is_upload)
        async with AsyncExitStack() as files:
            hold = await files.enter_async_context(self.holding())
            with _hiding_bugs(label):
                for blob in contents.blobs:
                    await hold(blob)
                deployment = await self._loader.open(name, label, contents, report, is_upload)
            # No await from here on, so that cancelling cannot lose the deployment.
            self._held[deployment] = files.pop_all()
        return deployment

    async def warm(self, deployment: Deployment, report: OnProgress = lambda step: None) -> None:
        with _hiding_bugs(deployment.label):
            if deployment.own_model:
                await self._loader.warm(deployment, report)

    async def unload(self, deployment: Deployment) -> None:
        leaving = deployment.with_variants
        await self._loader.unload(deployment)
        for each in leaving:
            if files := self._held.pop(each, None):
                await files.aclose()

    @asynccontextmanager
    async def unloading_on_error(self, deployment: Deployment | None) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            if deployment:
                await self.unload(deployment)
            raise

    async def file(self, blob: str) -> Path:
        """A stored file, on this machine and checked against its hash."""
        return await asyncio.to_thread(self._blobs.fetch, blob)

    def holding(self) -> "_Holding":
        return _Holding(self._blobs)


class _Holding:
    """Keeps files until the block ends. A cancelled caller's files are released too."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._holds: list[asyncio.Task[str]] = []

    async def __aenter__(self) -> KeepFile:
        return self._hold

    async def __aexit__(self, *error: object) -> None:
        await asyncio.shield(self._release())

    async def _hold(self, file: StagedFile | str) -> str:
        self._holds.append(asyncio.create_task(asyncio.to_thread(self._blobs.hold, file)))
        return await asyncio.shield(self._holds[-1])

    async def _release(self) -> None:
        for blob in await asyncio.gather(*self._holds, return_exceptions=True):
            if isinstance(blob, str):
                await asyncio.to_thread(self._blobs.release, blob)


@contextmanager
def _hiding_bugs(label: str) -> Iterator[None]:
    try:
        yield
    except DuolaneError:
        raise
    except Exception as error:
        log.exception("Loading %s failed unexpectedly.", label)
        raise DuolaneError("The server failed unexpectedly. Its log has the details.") from error
