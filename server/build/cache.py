"""Where jobs' folders are kept: `<root>/<model file's hash>/<job's hash>`. All can be rebuilt."""

import asyncio
import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from uuid import uuid4

import msgspec

from duolane.models.errors import Damaged
from duolane.server.build.messages import BuildGenerator, Compile, Examine, Link, Shard
from duolane.server.execution.integrity import verify_folder

log = logging.getLogger(__name__)


class BuildCache:
    def __init__(self, root: Path, staging: Path) -> None:
        self._root = root
        self._staging = staging
        self._users: Counter[Path] = Counter()
        self._is_frozen = False

    def freeze(self) -> None:
        """Remove nothing more: the server is stopping, and its next start can use all of it."""
        self._is_frozen = True

    def folder(self, job: Link | Examine | Compile | BuildGenerator | Shard) -> Path:
        if isinstance(job, Link):
            return self._root / job.digest / "linked"
        # By content, so that moving the data folder or changing a label rebuilds nothing.
        file = Path(job.model).name
        key: msgspec.Struct
        if isinstance(job, Examine):
            samples, tokenizer = Path(job.samples or "").name, Path(job.tokenizer or "").name
            key = msgspec.structs.replace(job, model="", samples=samples, tokenizer=tokenizer)
        elif isinstance(job, BuildGenerator):
            key = msgspec.structs.replace(job, model="")
        elif isinstance(job, Shard):
            key = msgspec.structs.replace(job, model="", sample=None)
        else:
            key = msgspec.structs.replace(
                job, model="", sample=None, earlier=None, tune_s=bool(job.tune_s)
            )
        return self._root / file / hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]

    def plan_to_share(self, job: Compile) -> Path | None:
        """The oldest plan in use for the job's model file, whose weights the job can share."""
        own = self.folder(job)
        plans = (folder / "plan" for folder in self._users if folder.parent == own.parent)
        return next((plan for plan in plans if plan.parent != own and plan.is_dir()), None)

    def hold(self, folder: Path) -> None:
        self._users[folder] += 1

    def release(self, folder: Path) -> None:
        """The last user to go removes the folder."""
        self._users[folder] -= 1
        if not self._users[folder]:
            del self._users[folder]
            self._remove(folder)

    def discard(self, folder: Path) -> None:
        """Remove a folder at once, and its files in a thread, since large ones take a while."""
        try:
            gone = folder.rename(self._staging / f"discarded-{uuid4().hex}")
        except OSError:  # it is gone already, or the disk is too full even for a name
            shutil.rmtree(folder, ignore_errors=True)
        else:
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, gone, True)

    async def sweep(self, spared: Collection[str]) -> None:
        """Remove what nothing holds, unless it is for a model file with one of these hashes."""
        for folder in await asyncio.to_thread(list, self._root.glob("*/*")):
            if folder not in self._users and folder.parent.name not in spared:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        if self._is_frozen:
            return
        self.discard(folder)
        if folder.parent.is_dir() and not any(folder.parent.iterdir()):
            folder.parent.rmdir()


class Folders:
    """Holds jobs' cache folders until `close`."""

    def __init__(self, cache: BuildCache) -> None:
        self._cache = cache
        self.held: list[Path] = []

    def hold(self, job: Link | Examine) -> Path:
        self.held.append(folder := self._cache.folder(job))
        self._cache.hold(folder)
        return folder

    def close(self) -> None:
        for folder in self.held:
            self._cache.release(folder)


def discard_if_damaged(folder: Path) -> None:
    if not folder.exists():
        return
    try:
        list(verify_folder(folder))
    except Damaged:
        log.warning("Building a model's cached files again: they are damaged.")
        shutil.rmtree(folder, ignore_errors=True)
