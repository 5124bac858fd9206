"""A store in a folder."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from duolane.models.errors import StorageFull


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageFull("The disk is full. Delete a model or free some space.") from error


class DiskStore:
    def __init__(self, root: Path, staging: Path) -> None:
        """`staging` holds files while they are written. It must be on `root`'s filesystem."""
        self._root = root
        self._staging = staging

    def create(self, key: str, value: bytes) -> bool:
        with reporting_a_full_disk(), tempfile.NamedTemporaryFile(dir=self._staging) as staged:
            staged.write(value)
            staged.flush()
            return self.create_from(key, Path(staged.name))

    def create_from(self, key: str, file: Path) -> bool:
        path = self._root / key
        with reporting_a_full_disk():
            path.parent.mkdir(parents=True, exist_ok=True)
            _sync(file)
            try:
                os.link(file, path)  # unlike a rename, this fails if the key exists
            except FileExistsError:
                return False
            for folder in Path(key).parents:
                _sync(self._root / folder)
            _sync(self._root.parent)
        return True

    def read(self, key: str) -> bytes:
        return (self._root / key).read_bytes()

    def local_path(self, key: str) -> Path:
        return self._root / key

    def keys(self, prefix: str) -> list[str]:
        paths = (self._root / prefix).rglob("*")
        return sorted(path.relative_to(self._root).as_posix() for path in paths if path.is_file())

    def delete(self, key: str) -> None:
        path = self._root / key
        if path.exists():
            path.unlink()
            _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
