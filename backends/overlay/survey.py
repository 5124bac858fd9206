"""Which OpenCL devices run the overlay."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from duolane.backends.base import Device, Survey
from duolane.backends.opencl.devices import select
from duolane.models.errors import SetupError

BACKEND = "overlay"


def choose_overlay(
    listed: Sequence[Device], boards: Collection[Device], wanted: str | None, has_binary: bool
) -> Survey:
    """Choose the devices that match `wanted`, or by default the accelerators, or else the CPU.

    `boards` are the devices without a compiler. With a binary, any accelerator is used as one.
    """
    matches = select(listed, wanted, kinds=("accelerator", "cpu"))
    if has_binary and not matches:
        raise SetupError("--overlay-binary is given, but there is no OpenCL device to load it on.")
    chosen = [device for device in matches if has_binary or device not in boards]
    preferred = [d for d in chosen if has_binary and (d in boards or d.kind == "accelerator")]
    notes = [
        f"{board.name} cannot compile kernels, so the overlay needs --overlay-binary to use it. "
        "`duolane fpga export` writes the source to build that from."
        for board in matches
        if board not in chosen
    ]
    if not matches:
        notes.append(
            "No OpenCL device can run the overlay. `duolane devices` tells how to get one."
        )
    return Survey(_own(listed), _own(chosen), tuple(notes), preferred=_own(preferred))


def _own(listed: Sequence[Device]) -> tuple[Device, ...]:
    return tuple(replace(device, backend=BACKEND) for device in listed)
