"""The instruction set. kernels/isa.cl declares the same fields, in the same order.

Each unit runs its own instructions in order, and all units run at once. An instruction starts when
it has taken one flag from each unit in `waits`. When it ends, it raises one for each in `signals`.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
from msgspec import Struct, structs

from duolane.backends.overlay.design import Array, Design
from duolane.models.spec import Tensor

# Before a block's weights come its columns' biases (4 bytes), multipliers (4) and shifts (1).
HEADER_ROWS = 9


class Unit(IntEnum):
    DOWNLOAD = 0  # from the card's memory to the chip's
    CONVOLVE = 1
    STEM = 2
    POOL = 3
    ELEMENTWISE = 4
    UPLOAD = 5  # and back


class Reduction(IntEnum):
    MAX = 0
    MEAN = 1  # of the whole window, padding included
    MEAN_INSIDE = 2
    RING_SUM = 3  # of a convolution whose input channels are shared among a ring's engines


class MapView(Struct, frozen=True, array_like=True):
    """A box of bytes, channels last. Channel c of (y, x) is at address + y*line + x*pixel + c."""

    address: int = 0
    line: int = 0
    pixel: int = 0
    height: int = 0
    width: int = 0
    channels: int = 0

    @classmethod
    def dense(cls, address: int, height: int, width: int, channels: int) -> "MapView":
        return cls(address, width * channels, channels, height, width, channels)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    @property
    def end(self) -> int:
        last_pixel = (self.height - 1) * self.line + (self.width - 1) * self.pixel
        return self.address + last_pixel + self.channels

    def crop(self, ys: range, xs: range, channels: range) -> "MapView":
        address = self.address + ys.start * self.line + xs.start * self.pixel + channels.start
        return MapView(address, self.line, self.pixel, len(ys), len(xs), len(channels))

    def moved(self, distance: int) -> "MapView":
        return structs.replace(self, address=self.address + distance)


class Sweep(Struct, frozen=True, array_like=True):
    """Along one axis, tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def span(self, outputs: int) -> int:
        """How many inputs, padding included, lie under this many neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Term(Struct, frozen=True, array_like=True):
    """An operand's byte `q` counts as `(q - zero) * multiplier`."""

    zero: int = 0
    multiplier: int = 0


class Clamp(Struct, frozen=True, array_like=True):
    """A result `r` is stored as `r + zero`, kept from `low` to `high`."""

    zero: int = 0
    low: int = 0
    high: int = 255


class Instruction(Struct, frozen=True, array_like=True):
    unit: Unit
    waits: int = 0  # a bit for each unit
    signals: int = 0
    source: MapView = MapView()
    other: MapView = MapView()  # the second operand of an addition
    target: MapView = MapView()
    y: Sweep = Sweep()
    x: Sweep = Sweep()
    run: int = 0  # bytes that one tap reads. On a thin layer, those of several pixels
    padding: int = 0  # the byte that lies outside the source
    weights: int = 0  # the address of a convolution's, which carry their own multipliers
    reduction: Reduction = Reduction.MAX
    source_term: Term = Term()
    other_term: Term = Term()
    shift: int = 1
    clamp: Clamp = Clamp()

    @property
    def is_split(self) -> bool:
        return self.reduction == Reduction.RING_SUM

    def array(self, design: Design) -> Array | None:
        return {Unit.CONVOLVE: design.main, Unit.STEM: design.stem}.get(self.unit)

    def words_per_window(self, width: int) -> int:
        return self.y.taps * self.x.taps * pieces(self.run, width)


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def units_in(flags: int) -> list[Unit]:
    return [unit for unit in Unit if flags >> unit & 1]


def prerequisites(stream: Sequence[Instruction]) -> list[list[int]]:
    """For each instruction, those whose flags it takes."""
    raised: defaultdict[tuple[Unit, Unit], deque[int]] = defaultdict(deque)
    found = []
    for number, instruction in enumerate(stream):
        unit = instruction.unit
        found.append([raised[other, unit].popleft() for other in units_in(instruction.waits)])
        for other in units_in(instruction.signals):
            raised[unit, other].append(number)
    return found


def encode(stream: Sequence[Instruction]) -> Tensor:
    """One row of 32-bit integers for each instruction."""
    return np.array([list(_integers(instruction)) for instruction in stream], "<i4")


def _integers(record: Struct) -> Iterator[int]:
    for value in structs.astuple(record):
        yield from _integers(value) if isinstance(value, Struct) else (value,)
