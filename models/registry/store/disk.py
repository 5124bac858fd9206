"""A store in a folder."""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from duolane.models.errors import StorageFull
from duolane.models.registry.store.base import Entry

PIECE_BYTES = 1 << 20

_FULL = "The disk is full. Delete a model or free some space."


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageFull(_FULL) from error


def check_room(folder: Path) -> None:
    """Raise StorageFull if the disk is full, which explains a child process's silent death."""
    if shutil.disk_usage(folder).free < PIECE_BYTES:
        raise StorageFull(_FULL)


class DiskStore:
    def __init__(self, root: Path, staging: Path) -> None:
        """`staging` holds files while they are written. It must be on `root`'s filesystem."""
        self._root = root
        self.staging = staging
        self._folders_lock = threading.Lock()  # so that none goes as a file is put into it

    def create(self, key: str, value: bytes) -> bool:
        if self.has(key):  # known even on a full disk
            return False
        with reporting_a_full_disk(), tempfile.NamedTemporaryFile(dir=self.staging) as staged:
            staged.write(value)
            staged.flush()
            try:
                # Unlike a rename, a link fails if the key exists.
                self._commit(key, Path(staged.name), os.link)
            except FileExistsError:
                return False
        return True

    def put(self, key: str, file: Path) -> None:
        with reporting_a_full_disk(), tempfile.TemporaryDirectory(dir=self.staging) as scratch:
            os.link(file, second_name := Path(scratch, "link"))
            self._commit(key, second_name, os.replace)

    def has(self, key: str) -> bool:
        return self.path(key).exists()

    def read(self, key: str) -> bytes:
        return self.path(key).read_bytes()

    def stream(self, key: str) -> Iterator[bytes]:
        with self.path(key).open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield piece

    def path(self, key: str) -> Path:
        return self._root / key

    def listing(self, folder: str) -> dict[str, Entry]:
        entries = {}
        for parent, _, names in os.walk(self.path(folder)):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    if S_ISREG((found := path.stat()).st_mode):
                        key = path.relative_to(self._root).as_posix()
                        entries[key] = Entry(found.st_size, found.st_mtime, str(found.st_ino))
        return entries

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.path(key).unlink()
            _sync(self.path(key).parent)
        with self._folders_lock, suppress(OSError):  # the first that is not empty ends it
            for folder in Path(key).parents[:-2]:
                (self._root / folder).rmdir()

    def _commit(self, key: str, file: Path, place: Callable[[Path, Path], None]) -> None:
        _sync(file)
        with self._folders_lock:
            self.path(key).parent.mkdir(parents=True, exist_ok=True)
            place(file, self.path(key))
            for folder in Path(key).parents:
                _sync(self._root / folder)
        _sync(self._root.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
