import pytest

from duolane.backends.base import HOST, Device
from duolane.backends.catalog import choose_opencl
from duolane.backends.overlay.survey import choose_overlay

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


BOARD = Device("opencl", 4, "U250", "accelerator", "Xilinx", "opencl:4")
EMULATOR = Device("opencl", 5, "Emulation", "accelerator", "Intel", HOST)


@pytest.mark.parametrize(
    ("found", "wanted", "has_binary", "chosen", "preferred"),
    [
        ([POCL, *GPUS], None, False, [POCL], []),
        ([POCL], None, True, [POCL], []),
        ([POCL, BOARD], None, True, [BOARD], [BOARD]),
        ([POCL, BOARD], "cpu", False, [POCL], []),
        ([POCL, EMULATOR], None, False, [EMULATOR], []),
        ([POCL, EMULATOR], None, True, [EMULATOR], [EMULATOR]),
    ],
)
def test_auto_takes_the_overlay_only_on_an_accelerator_that_does_not_compile(
    found, wanted, has_binary, chosen, preferred
):
    survey = choose_overlay(found, [BOARD], wanted, has_binary)
    assert {device.backend for device in survey.chosen} == {"overlay"}
    assert [device.name for device in survey.chosen] == [device.name for device in chosen]
    assert [device.name for device in survey.preferred] == [device.name for device in preferred]


def test_a_board_without_a_binary_is_not_used_and_a_note_says_what_it_needs():
    survey = choose_overlay([POCL, BOARD], [BOARD], None, has_binary=False)
    assert survey.chosen == ()
    assert "U250 cannot compile kernels, so the overlay needs --overlay-binary" in survey.notes[0]
