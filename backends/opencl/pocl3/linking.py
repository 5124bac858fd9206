"""Makes the bundled PoCL call linker.py, so that it builds kernels without a C toolchain."""

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def own_linker(scratch: Path) -> Iterator[None]:
    """Put linker.py first on the PATH, as `ld`. The script that calls it is kept in `scratch`."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("linker.py"))]
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        Path(folder, "ld").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        Path(folder, "ld").chmod(0o700)
        search_path = os.environ.get("PATH", os.defpath)
        os.environ["PATH"] = f"{folder}{os.pathsep}{search_path}"
        try:
            yield
        finally:
            os.environ["PATH"] = search_path
