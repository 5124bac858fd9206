"""Reading a model repository. It is read at each start and each load call, and never stored."""

import asyncio
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from duolane.models.config import ModelConfig
from duolane.models.errors import BadModel, DuolaneError, SetupError
from duolane.models.importers.repository import Listed, list_repository
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import NO_FILE, UNREADABLE, Contents, Version
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.deployments.versions.warming import KeepFile

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelRepository:
    root: Path
    lone_name: str | None  # for a folder that is one model
    staging: Path

    async def read_model(self, name: str, hold: KeepFile) -> list[Version]:
        try:
            listed = await asyncio.to_thread(list_repository, self.root, self.lone_name, name)
        except SetupError as error:  # which names paths, so it is not for a caller
            log.error("%s", error)
            raise BadModel("The model repository cannot be read. The log says why.") from error
        return [await self.read(each, hold) for each in listed]

    async def read(self, listed: Listed, hold: KeepFile) -> Version:
        """Read one version. A failure is put in its `fault`, not raised."""
        contents, fault = UNREADABLE, None
        try:
            contents = await _copy(listed, self.staging, hold)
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


async def until_warm(index: VersionIndex) -> None:
    """Wait until no repository version is loading or failed."""

    def is_cold(entry: VersionEntry) -> bool:
        return entry.version.mounted and entry.status in ("loading", "failed")

    def cold() -> list[Version]:
        listed = (entry for versions in index.models.values() for entry in versions.values())
        return [entry.version for entry in filter(is_cold, listed)]

    if versions := cold():
        log.error(
            "Not ready, since the repository's %s did not load. The other models serve. "
            "--ready-despite-failures would accept that.",
            ", ".join(f"{version.name} version {version.number}" for version in versions),
        )
    while cold():
        await asyncio.sleep(0.5)


async def _copy(listed: Listed, staging: Path, hold: KeepFile) -> Contents:
    """Copy a version's files, so that later edits in the repository cannot affect it."""
    with ExitStack() as staged:
        bundle = await asyncio.to_thread(
            listed.bundle, lambda: staged.enter_context(StagedFile(staging))
        )
        return Contents(
            file=await hold(bundle.model) if bundle.model else NO_FILE,
            companions={key: await hold(file) for key, file in sorted(bundle.companions.items())},
            config=bundle.config_after(ModelConfig()),
        )
