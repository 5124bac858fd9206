"""The engine's build-time parameters, and the server's settings for the overlay."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeAlias, cast, get_args

from duolane.models.errors import SetupError

Schedule: TypeAlias = Literal["latency", "rate"]

MOST_ENGINES = 8
RING_WORDS = 512  # results that go round a ring together, each a pixel of one block of channels

_LONGEST_SIDE = 256
_MOST_MEMORY_KIB = 256 << 10
_FILTER_BYTES = 16384  # for each column: a 3x3 window over 1,728 channels, on 96 rows
_FEWEST_PASSES = 128  # an 11x11 window, one pixel at a time


@dataclass(frozen=True, slots=True)
class Array:
    """A systolic array. Each cycle, `rows` inputs meet the weights of `columns` channels."""

    rows: int
    columns: int
    depth: int  # weights that each cell holds, and so the most passes over one window

    @property
    def drain(self) -> int:
        """Cycles from the last word's going in to its sums' coming out."""
        return self.rows + self.columns - 2


@dataclass(frozen=True, slots=True)
class Design:
    """The size of the engine. The defaults are those of Xilinx's xDNN v3."""

    rows: int = 96
    columns: int = 32
    memory_kib: int = 9216

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} cells and {self.memory_kib} KiB on chip"

    @classmethod
    def of(cls, array: str, memory_kib: int) -> Self:
        match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", array.strip().lower())
        if not match or not all(2 <= int(side) <= _LONGEST_SIDE for side in match.groups()):
            raise SetupError(
                f"The overlay's array is {array!r}. Give ROWSxCOLUMNS, such as 96x32, "
                f"each from 2 to {_LONGEST_SIDE}."
            )
        if not 1 <= memory_kib <= _MOST_MEMORY_KIB:
            raise SetupError(
                f"The overlay's memory is {memory_kib} KiB. Give 1 to {_MOST_MEMORY_KIB}."
            )
        return cls(int(match[1]), int(match[2]), memory_kib)

    @property
    def flags(self) -> str:
        """The command-line flags that make a server expect this design."""
        return f"--overlay-array {self.rows}x{self.columns} --overlay-memory-kib {self.memory_kib}"

    @property
    def memory_bytes(self) -> int:
        return self.memory_kib << 10

    @property
    def main(self) -> Array:
        return Array(self.rows, self.columns, max(_FEWEST_PASSES, _FILTER_BYTES // self.rows))

    @property
    def stem(self) -> Array:
        """The small array for a first layer, whose three channels would leave the main one idle."""
        return Array(3, 2 * self.columns, _FEWEST_PASSES)

    @property
    def lanes(self) -> int:
        """Bytes in a word, which is what a unit takes or gives in one cycle."""
        return max(self.rows, self.stem.columns)


@dataclass(frozen=True, slots=True)
class Board:
    """What an estimate assumes of the hardware."""

    clock_mhz: float = 700.0  # xDNN v3's
    bandwidth_gbps: float = 15.0  # of the card's memory, in gigabytes. Fitted by benchmarks/fpga.py
    link_gbits: float = 100.0  # gigabits a second, from one engine of a ring to the next
    link_latency_us: float = 1.0

    @property
    def bytes_per_cycle(self) -> float:
        return 1000 * self.bandwidth_gbps / self.clock_mhz

    @property
    def link_bytes_per_cycle(self) -> float:
        return 1000 * self.link_gbits / 8 / self.clock_mhz


@dataclass(frozen=True, slots=True)
class OverlaySetup:
    design: Design = Design()
    schedule: Schedule = "latency"
    binary: Path | None = None  # the engine, prebuilt

    @classmethod
    def of(cls, array: str, memory_kib: int, schedule: str, binary: Path | None = None) -> Self:
        if schedule not in get_args(Schedule):
            raise SetupError(f"The overlay's schedule is {schedule!r}. Give latency or rate.")
        design = Design.of(array, memory_kib)
        return cls(design, cast(Schedule, schedule), binary and binary.absolute())
