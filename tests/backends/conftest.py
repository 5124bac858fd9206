from pathlib import Path

import pytest

from duolane.backends.base import Device
from duolane.backends.hybrid import HybridBackend
from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend
from tests.backends.engine import Engine
from tests.backends.hybrid_check import Hybrid


@pytest.fixture(scope="session")
def scratch(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("opencl")


@pytest.fixture(scope="session")
def device(scratch: Path, pytestconfig: pytest.Config) -> Device:
    devices.configure(2, scratch / "cache")
    driver = pytestconfig.getoption("--opencl-driver")
    found = [device for device in devices.list_devices() if driver in device.driver]
    assert found, f"These tests need the OpenCL driver {driver!r}. See --opencl-driver."
    return found[0]


@pytest.fixture(scope="session")
def engine(device: Device, scratch: Path, pytestconfig: pytest.Config) -> Engine:
    backend = OpenCLBackend(device, threads=2, cache_dir=scratch / "cache")
    return Engine(backend, scratch).posing_as(pytestconfig.getoption("--kernels"))


@pytest.fixture(scope="session")
def hybrid(device: Device, scratch: Path, engine: Engine) -> Hybrid:
    backend = HybridBackend(device, threads=2, cache_dir=scratch / "cache")
    backend.engine = engine.backend
    return Hybrid(backend, scratch)


@pytest.fixture
def exhaustive(pytestconfig: pytest.Config) -> bool:
    return pytestconfig.getoption("--exhaustive")
