"""Choosing between two installations of PoCL. `make test-pocl` runs these with a real newer one."""

import os
from pathlib import Path
from uuid import uuid4

import pytest

from duolane.backends.base import HOST, Device
from duolane.backends.catalog import OPENCL, Catalog
from duolane.backends.opencl import devices
from duolane.backends.opencl.pocl3.version import POCL, is_pocl3
from duolane.backends.opencl.runtime import driver


def pocl(version, kind="cpu"):
    return Device("opencl", 0, "cpu", kind, f"{POCL} {version}", HOST if kind == "cpu" else "gpu")


BUNDLED, DEBIAN, NEWEST = pocl("3.0-rc2"), pocl("3.1+debian"), pocl("10.0")
INTEL = Device("opencl", 1, "Xeon", "cpu", "Intel(R) OpenCL 2025.20", HOST)


@pytest.mark.parametrize(
    ("found", "wanted", "has_linker", "chosen"),
    [
        ([BUNDLED, DEBIAN], None, True, DEBIAN),
        ([BUNDLED, NEWEST], "cpu", True, NEWEST),
        ([NEWEST, BUNDLED], None, True, NEWEST),
        ([NEWEST, BUNDLED], "3.0", True, BUNDLED),
        ([BUNDLED, INTEL], None, True, BUNDLED),
        ([BUNDLED, pocl("7.1", "gpu")], None, True, BUNDLED),
        ([NEWEST, BUNDLED], None, False, BUNDLED),
        ([NEWEST, BUNDLED], "10.0", False, NEWEST),
        ([NEWEST], None, False, NEWEST),
    ],
)
def test_a_newer_pocl_is_preferred_if_it_can_link(
    monkeypatch, tmp_path, found, wanted, has_linker, chosen
):
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_linker:
        (tmp_path / "ld").touch(0o700)
    assert devices.select(found, wanted, kinds=("cpu",)) == (chosen,)


@pytest.fixture
def newer(device):
    if POCL not in device.driver or is_pocl3(devices.find(device).platform):
        pytest.skip("`make test-pocl` runs it.")
    return device


def test_an_installed_newer_pocl_is_chosen_over_the_bundled_one(newer, scratch):
    survey = Catalog(2, scratch / "cache").survey(OPENCL, "cpu")
    assert any(device.driver.startswith(f"{POCL} 3.0") for device in survey.found)
    assert survey.chosen == (newer,)
    for found in (survey.found, survey.found[::-1]):
        assert devices.select(found, None, kinds=("cpu",)) == (newer,)


def test_an_installed_newer_pocl_gets_no_workaround(newer, engine, monkeypatch):
    pinned, named = [], []
    monkeypatch.setattr(
        devices, "get_devices_and_pin", lambda each: pinned.append(each) or each.get_devices()
    )
    monkeypatch.setattr(devices, "name_if_unknown", lambda handle, _: named.append(handle))
    handle = devices.find(newer)
    assert pinned and handle.platform not in pinned
    assert named and handle not in named

    monkeypatch.delattr(driver, "own_linker")
    cache = Path(os.environ["POCL_CACHE_DIR"])
    name = f"k{uuid4().hex}"
    engine.backend.driver.compile(f"__kernel void {name}(__global float *x) {{ x[0] = 1; }}")
    assert any(cache.rglob(f"{name}.so")), "the driver's own linker made no library"
