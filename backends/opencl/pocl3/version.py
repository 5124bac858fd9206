"""Telling PoCL 3 from other drivers, and choosing between several installations of PoCL."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from duolane.backends.base import Device

if TYPE_CHECKING:
    import pyopencl as cl

POCL = "Portable Computing Language"  # its platform's name
_BUNDLED = (3, 0)


def is_pocl3(platform: cl.Platform) -> bool:
    return "PoCL 3." in platform.version


def is_bundled(device: cl.Device) -> bool:
    """Whether its driver is the one from the pocl-binary-distribution wheel."""
    build = f"{device.platform.version} {device.version}"
    return all(mark in build for mark in ("PoCL 3.0", "RELOC", "x86_64"))


def prefer_newer(devices: Sequence[Device]) -> list[Device]:
    """Where both PoCL 3.0 and a newer PoCL offer the CPU, leave out one of the two.

    The newer one is kept, unless there is no `ld`. It could then link no kernel, while 3.0 is
    given a linker of our own.
    """
    versions = {device: found for device in devices if (found := _cpu_version(device))}
    old = [device for device, version in versions.items() if version <= _BUNDLED]
    new = [device for device, version in versions.items() if version > _BUNDLED]
    if not (old and new):
        return list(devices)
    unwanted = old if shutil.which("ld") else new
    return [device for device in devices if device not in unwanted]


def _cpu_version(device: Device) -> tuple[int, int] | None:
    found = re.match(rf"{POCL} (\d+)\.(\d+)", device.driver)
    return (int(found[1]), int(found[2])) if found and device.kind == "cpu" else None
