import pytest

from duolane.backends.base import HOST, Device
from duolane.backends.catalog import choose_opencl

POCL = Device("opencl", 0, "pthread", "cpu", "PoCL 3", HOST)
INTEL = Device("opencl", 1, "Xeon", "cpu", "Intel 2025", HOST)
GPUS = tuple(
    Device("opencl", 2 + i, "A100", "gpu", "NVIDIA", f"pci:0000:0{i}:00") for i in range(2)
)


@pytest.mark.parametrize(
    ("found", "wanted", "chosen"),
    [
        ([POCL, INTEL], None, (POCL,)),
        ([POCL, INTEL], "intel", (INTEL,)),
        ([POCL, *GPUS], None, GPUS),
        ([POCL, *GPUS], "CPU", (POCL,)),
        ([], None, ()),
    ],
)
def test_gpus_are_preferred_and_no_hardware_is_used_twice(found, wanted, chosen):
    survey = choose_opencl(found, wanted)
    assert (survey.chosen, bool(survey.notes)) == (chosen, not chosen)
