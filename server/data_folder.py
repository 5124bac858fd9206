"""The server's folder: `store/` is precious, `cache/` can be rebuilt, `staging/` is scratch."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from duolane.models.errors import SetupError

_MARKER = "duolane.lock"


@dataclass(frozen=True, slots=True)
class DataFolder:
    store: Path
    cache: Path
    staging: Path


@contextmanager
def open_data_folder(root: Path) -> Iterator[DataFolder]:
    """For one server at a time."""
    folder = DataFolder(root / "store", root / "cache", root / "staging")
    is_ours = (root / _MARKER).exists() or (folder.store / "format.json").exists()
    if not is_ours and any(path.exists() for path in (folder.store, folder.cache, folder.staging)):
        raise SetupError(f"{root} holds another program's files. Choose another --data-dir.")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / _MARKER).open("a")
    except OSError as error:
        raise SetupError(f"{root} cannot be written: {error.strerror}. Set --data-dir.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SetupError(f"Another server is using {root}. Set --data-dir.") from error
        shutil.rmtree(folder.staging, ignore_errors=True)
        for path in (folder.store, folder.cache, folder.staging):
            path.mkdir(exist_ok=True)
        yield folder
