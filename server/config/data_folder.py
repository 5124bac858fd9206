"""The server's folder: `store/` is precious, `cache/` can be rebuilt, `staging/` is scratch."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from duolane.backends.catalog import forget_unchecked
from duolane.models.errors import SetupError, StorageFull
from duolane.models.registry.registry import Registry
from duolane.models.registry.store.base import Store, StoreUnavailable
from duolane.models.registry.store.disk import DiskStore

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
        forget_unchecked(folder.cache)
        for path in (folder.store, folder.cache, folder.staging):
            path.mkdir(exist_ok=True)
        yield folder


def open_registry(folder: DataFolder, url: str | None, read_only: bool) -> Registry:
    """In the bucket at `url`, or else in the data folder."""
    try:
        if url is None:
            return Registry(DiskStore(folder.store, folder.staging))
        copies = folder.cache / "copies"
        copies.mkdir(exist_ok=True)
        return Registry(DiskStore(copies, folder.staging), _open_bucket(url), read_only)
    except StoreUnavailable as error:
        raise SetupError(f"--store {url}: {error.why}") from error
    except StorageFull as error:
        raise SetupError(f"The disk of {folder.store} is full.") from error


def _open_bucket(url: str) -> Store:
    try:
        from duolane.models.registry.store.bucket import BucketStore
    except ImportError as error:
        raise SetupError(
            "--store needs an extra. In Duolane's source folder: pip install '.[s3]'."
        ) from error
    return BucketStore(url)
