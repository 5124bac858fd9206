"""Serving a model repository. It is read at each start and each load call, and never stored."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from duolane.models.config import ModelConfig
from duolane.models.errors import BadModel, DuolaneError, NotFound, SetupError
from duolane.models.importers.repository import Listed, list_repository
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import UNREADABLE, Contents, Version
from duolane.server.deployments.versions.control import Lifecycle
from duolane.server.deployments.versions.index import ServedVersion
from duolane.server.deployments.versions.warming import Hold

log = logging.getLogger(__name__)


class ModelRepository:
    def __init__(
        self, lifecycle: Lifecycle, root: Path, lone_name: str | None, staging: Path
    ) -> None:
        self._lifecycle = lifecycle
        self._root = root
        self._lone_name = lone_name
        self._staging = staging

    async def reread(self, name: str) -> None:
        """Serve what the folder now holds of one model. If any of that fails, nothing changes."""
        async with self._lifecycle.holding() as hold:
            found = [await _read(each, self._staging, hold) for each in await self._list(name)]
            known = [served.version for served in self._lifecycle.models.get(name, {}).values()]
            if not found and known and all(version.mounted for version in known):
                raise NotFound(
                    f"{name!r} is no longer in the model repository, so nothing was changed. "
                    "To stop serving it, unload it."
                )
            await self._lifecycle.remount(name, found)

    async def _list(self, name: str) -> list[Listed]:
        try:
            return await asyncio.to_thread(list_repository, self._root, self._lone_name, name)
        except SetupError as error:  # which names paths, so it is not for a caller
            log.error("%s", error)
            raise BadModel("The model repository cannot be read. The log says why.") from error


async def mount(lifecycle: Lifecycle, versions: Sequence[Listed], staging: Path) -> None:
    """List each version, as `failed` if it cannot be read. Restoring loads them."""
    for name in sorted({each.name for each in versions} & lifecycle.models.keys()):
        log.warning(
            "%s is both in the repository and in the store, which has the versions %s. The highest "
            "number serves, and for equal numbers the repository's.",
            name,
            list(lifecycle.models[name]),
        )
    for each in versions:
        async with lifecycle.holding() as hold:
            await lifecycle.mount(await _read(each, staging, hold))


async def until_warm(lifecycle: Lifecycle) -> None:
    """Until no version of the repository is loading or has failed. A load call may mend one."""

    def is_cold(served: ServedVersion) -> bool:
        return served.version.mounted and served.state in ("loading", "failed")

    def cold() -> list[Version]:
        listed = (served for versions in lifecycle.models.values() for served in versions.values())
        return [served.version for served in filter(is_cold, listed)]

    if versions := cold():
        log.error(
            "Not ready, since the repository's %s did not load. The other models serve. "
            "--ready-despite-failures would accept that.",
            ", ".join(f"{version.name} version {version.number}" for version in versions),
        )
    while cold():
        await asyncio.sleep(0.5)


async def _read(listed: Listed, staging: Path, hold: Hold) -> Version:
    """With a `fault` if it cannot be read."""
    contents, fault = UNREADABLE, None
    try:
        contents = await _copy(listed, staging, hold)
    except DuolaneError as error:
        fault = str(error)
        log.error("%s version %d failed: %s", listed.name, listed.number, fault)
    except Exception:
        fault = "Reading it failed unexpectedly. The server's log has the details."
        log.exception("Reading %s version %d failed.", listed.name, listed.number)
    return Version(
        name=listed.name,
        number=listed.number,
        created=datetime.now(UTC),
        contents=contents,
        mounted=True,
        fault=fault,
    )


async def _copy(listed: Listed, staging: Path, hold: Hold) -> Contents:
    """So that nothing that later happens to the repository can reach a loaded model."""
    with ExitStack() as staged:
        bundle = await asyncio.to_thread(
            listed.bundle, lambda: staged.enter_context(StagedFile(staging))
        )
        return Contents(
            file=await hold(bundle.model),
            companions={key: await hold(file) for key, file in sorted(bundle.companions.items())},
            config=bundle.config_after(ModelConfig()),
        )
