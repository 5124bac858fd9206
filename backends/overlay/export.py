"""The scripts that build the engine for a board. Neither has been run with the vendor's tools."""

from typing import Literal, TypeAlias

from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.source import kernel_name

Vendor: TypeAlias = Literal["intel", "xilinx"]

SOURCE_FILE = "overlay.cl"

_SCRIPT = """\
#!/bin/sh
# Builds Duolane's overlay, with {design}. Expect it to take hours.
# Then: {then}
set -eu
board=${{1:?Give the name of the board. {listing} lists them.}}
cd "$(dirname "$0")"
{commands}
"""

_INTEL = f'aoc -board="$board" -report -DSYNTHESIS {SOURCE_FILE} -o overlay.aocx'
_XILINX = f"""\
for kernel in describe {" ".join(map(kernel_name, Unit))}; do
    v++ --compile -t hw --platform "$board" -DSYNTHESIS -k $kernel {SOURCE_FILE} -o $kernel.xo
done
v++ --link -t hw --platform "$board" ./*.xo -o overlay.xclbin"""

_TOOLS = {
    "intel": (_INTEL, "aoc -list-boards", "overlay.aocx"),
    "xilinx": (_XILINX, "platforminfo --list", "overlay.xclbin"),
}


def build_script(design: Design, vendor: Vendor, engines: int = 1) -> str:
    commands, listing, binary = _TOOLS[vendor]
    then = f"duolane serve --overlay-binary {binary} {design.flags}"
    if engines > 1:
        then = f"duolane fpga check --binary {binary} {check_flags(design, engines)}"
    return _SCRIPT.format(design=design, then=then, listing=listing, commands=commands)


def check_flags(design: Design, engines: int) -> str:
    """The flags that make `duolane fpga check` expect this ring."""
    return f"--engines {engines} {design.flags.replace('--overlay-', '--')}"
