"""The engine's folder of things that are slow to make. Several processes share it.

programs/   binaries, by device, driver and source
pocl/       PoCL's own cache, from which it also runs the programs that we load
tuning/     the fastest option for each kind of layer, by device
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

PROGRAMS, POCL, TUNING = "programs", "pocl", "tuning"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as staged:
        staged.write(content)
    Path(staged.name).replace(path)


def trim(cache_dir: Path, keep: int = 512) -> None:
    """Delete all but the newest programs. Every new input shape adds one, of up to a few MiB."""
    for pattern in (f"{PROGRAMS}/*", f"{POCL}/*/*", f"{POCL}/tempfile_*"):
        with suppress(FileNotFoundError):  # another builder is trimming too
            entries = sorted(cache_dir.glob(pattern), key=lambda path: -path.stat().st_mtime)
            for path in entries[keep:]:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
