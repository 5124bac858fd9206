"""Where jobs' folders are kept: `<root>/<model file's hash>/<job's hash>`. All can be rebuilt."""

import hashlib
import shutil
from collections import Counter
from pathlib import Path

import msgspec

from duolane.server.engine.job_messages import Compile, Examine, Link


class BuildCache:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._users: Counter[Path] = Counter()
        self.is_frozen = False  # once the server is stopping, all is kept for its next start

    def folder(self, job: Link | Examine | Compile) -> Path:
        if isinstance(job, Link):
            return self._root / job.digest / "linked"
        # By content, so that moving the data folder or changing a label rebuilds nothing.
        file = Path(job.model).name
        key: msgspec.Struct
        if isinstance(job, Examine):
            samples, tokenizer = Path(job.samples or "").name, Path(job.tokenizer or "").name
            key = msgspec.structs.replace(job, model="", samples=samples, tokenizer=tokenizer)
        else:
            key = msgspec.structs.replace(job, model="", sample=None, tune_s=bool(job.tune_s))
        return self._root / file / hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]

    def hold(self, folder: Path) -> None:
        self._users[folder] += 1

    def release(self, folder: Path) -> None:
        """The last user to go removes the folder."""
        self._users[folder] -= 1
        if not self._users[folder]:
            del self._users[folder]
            self._remove(folder)

    def discard(self, folder: Path) -> None:
        """Remove a damaged folder, so that it is built again."""
        shutil.rmtree(folder, ignore_errors=True)

    def sweep(self) -> None:
        """Remove what earlier runs left and no version uses."""
        for folder in list(self._root.glob("*/*")):
            if folder not in self._users:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        if self.is_frozen:
            return
        self.discard(folder)
        if folder.parent.is_dir() and not any(folder.parent.iterdir()):
            folder.parent.rmdir()
