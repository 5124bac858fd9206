import ctypes
from uuid import uuid4

import pytest

from duolane.backends.opencl import devices
from duolane.backends.opencl.pocl3.cpu_name import closest_known, cpu_name_field
from duolane.models.errors import UnsupportedModel

HASWELL = {"sse2", "avx", "avx2", "fma", "bmi2"}


def test_a_processor_that_pocl_does_not_know_still_gets_kernels(engine):
    driver = engine.backend.driver
    if "PoCL 3." not in driver.identity or "x86_64" not in driver.identity:
        pytest.skip("Only PoCL 3 on x86-64 needs to be told.")
    source = f"__kernel void k{uuid4().hex}(__global float *x) {{ x[0] = 1; }}"
    name = cpu_name_field(driver.device)
    before = bytes(name)
    try:
        name.value = b"generic"
        with pytest.raises(UnsupportedModel, match="unknown target CPU"):
            driver.compile(source)
        devices.list_devices()
        assert driver.compile(source)
    finally:
        ctypes.memmove(ctypes.addressof(name), before, len(before))


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (HASWELL | {"sse4a", "vaes", "avx512f"}, b"znver3"),
        (HASWELL | {"vaes", "avx512f"}, b"haswell"),
        ({"sse2", "sse4a"}, b"x86-64"),
        (set(), b"x86-64"),
    ],
)
def test_the_closest_known_processor_asks_for_no_more_than_the_processor_has(flags, name):
    assert closest_known(flags) == name
