"""How long this process has waited for a processor. It tells a disturbed run from a slow one."""

from contextlib import suppress
from pathlib import Path


def total_delay_ns() -> int:
    """Of all its threads. It stays 0 under a kernel that does not count it."""
    delay_ns = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            delay_ns += int((thread / "schedstat").read_bytes().split()[1])
    return delay_ns
