import pytest
from hypothesis import settings

from duolane.backends.opencl import cache, devices
from duolane.backends.opencl.runtime.driver import Driver
from tests.backends.overlay.rig import Rig

# The emulator's kernels spin while they wait, so on few cores each instruction takes milliseconds.
settings.register_profile("emulator", settings.get_profile("seeded"), max_examples=30)


@pytest.fixture(scope="session")
def rig(device, scratch):
    return Rig(Driver(devices.find(device), scratch / "cache" / cache.PROGRAMS))
