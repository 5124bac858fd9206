import pytest

from duolane.backends.opencl import devices
from duolane.backends.opencl.backend import OpenCLBackend
from tests.backends.opencl.engine import Engine


@pytest.fixture(scope="session")
def engine(tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config) -> Engine:
    root = tmp_path_factory.mktemp("opencl")
    devices.configure(2, root / "cache")
    driver = pytestconfig.getoption("--opencl-driver")
    found = [device for device in devices.list_devices() if driver in device.driver]
    assert found, f"These tests need the OpenCL driver {driver!r}. See --opencl-driver."
    backend = OpenCLBackend(found[0], threads=2, cache_dir=root / "cache")
    return Engine(backend, root).posing_as(pytestconfig.getoption("--kernels"))
