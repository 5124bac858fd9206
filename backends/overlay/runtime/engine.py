"""The engine on a device: its binary, checked, and a queue for each of its kernels."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.overlay import isa
from duolane.backends.overlay.design import MOST_ENGINES, Design
from duolane.backends.overlay.isa import Instruction, Unit
from duolane.backends.overlay.source import MAGIC, kernel_name, revision
from duolane.models.spec import Tensor

_ONE = (1,)


class WrongBinary(Exception):
    """The message completes "The binary ..."."""


@dataclass(frozen=True, slots=True)
class Buffers:
    """A program's share of the card's memory."""

    stream: cl.Buffer
    weights: cl.Buffer
    card: cl.Buffer


def aligned(size: int) -> Tensor:
    """Host bytes that start on a page. FPGA drivers copy any others once more before a transfer."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def launch(
    queue: cl.CommandQueue,
    kernel: cl.Kernel,
    arguments: Sequence[cl.Buffer | np.int32],
    after: Sequence[cl.Event] = (),
) -> cl.Event:
    kernel.set_args(*arguments)
    event = cl.enqueue_nd_range_kernel(queue, kernel, _ONE, _ONE, wait_for=list(after))
    queue.flush()  # other queues wait for it
    return event


class Card:
    """A device that holds the overlay's binary, and that device's memory."""

    def __init__(self, driver: Driver, binary: bytes, design: Design, engines: int) -> None:
        if not binary:
            raise WrongBinary("is empty")
        self._driver = driver
        self._transfers = cl.CommandQueue(driver.context)
        try:
            self._program = driver.program(binary)
        except cl.Error as error:
            raise WrongBinary(f"was not built for {driver.device.name.strip()}") from error
        self.has_channels = self._check(design, engines)

    def allocate(self, size: int) -> cl.Buffer:
        return cl.Buffer(self._driver.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def write(self, buffer: cl.Buffer, content: Tensor, offset: int = 0) -> None:
        cl.enqueue_copy(self._transfers, buffer, content, dst_offset=offset)

    def read(self, buffer: cl.Buffer, content: Tensor, offset: int = 0) -> None:
        cl.enqueue_copy(self._transfers, content, buffer, src_offset=offset)

    def _check(self, design: Design, engines: int) -> bool:
        """Ask the binary what it is. Returns whether its units are joined by channels."""
        facts = np.zeros(64, np.int32)  # with room for what a later revision may say
        buffer = self.allocate(facts.nbytes)
        try:
            self.write(buffer, facts)
            describe = cl.Kernel(self._program, "describe")
            describe.set_args(buffer)
            cl.enqueue_nd_range_kernel(self._transfers, describe, _ONE, _ONE)
            self.read(buffer, facts)
        except cl.Error as error:
            raise WrongBinary("is not Duolane's overlay") from error
        finally:
            buffer.release()
        magic, found_revision, rows, columns, memory_kib, has_channels = facts[:6].tolist()
        if magic != MAGIC:
            raise WrongBinary("is not Duolane's overlay")
        if found_revision != revision(engines):
            for count in range(1, MOST_ENGINES + 1):
                if found_revision == revision(count):
                    raise WrongBinary(f"was exported with --engines {count}, not {engines}")
            raise WrongBinary(
                f"holds revision {found_revision:08x} of the engine, and this Duolane compiles for "
                f"{revision(engines):08x}. Build it again from `duolane fpga export`"
            )
        if (found := Design(rows, columns, memory_kib)) != design:
            raise WrongBinary(
                f"has {found}, but the server expects {design}. To use it, give {found.flags}"
            )
        return bool(has_channels)


class OverlayEngine(Card):
    def __init__(self, driver: Driver, binary: bytes, design: Design) -> None:
        """Raises WrongBinary unless `binary` is this revision of the engine, built as `design`."""
        super().__init__(driver, binary, design, engines=1)
        self._kernels = [cl.Kernel(self._program, kernel_name(unit)) for unit in Unit]
        if self.has_channels:
            self._kernels.append(cl.Kernel(self._program, "core"))
        else:
            self._chip = self.allocate(design.memory_bytes)
        self._queues = [cl.CommandQueue(driver.context) for _ in self._kernels]

    def execute(self, stream: Sequence[Instruction], buffers: Buffers) -> None:
        """Returns when every unit has finished."""
        shared = (buffers.stream, buffers.weights, buffers.card)
        if self.has_channels:
            count = np.int32(len(stream))
            for unit in Unit:
                self._launch(unit, *shared, count)
            self._launch(len(Unit), count)
        else:
            events: list[cl.Event] = []
            for number, needed in enumerate(isa.prerequisites(stream)):
                arguments = (*shared, np.int32(number), self._chip)
                after = [events[earlier] for earlier in needed]
                events.append(self._launch(stream[number].unit, *arguments, after=after))
        for queue in self._queues:
            queue.finish()

    def _launch(
        self, index: int, *arguments: cl.Buffer | np.int32, after: Sequence[cl.Event] = ()
    ) -> cl.Event:
        return launch(self._queues[index], self._kernels[index], arguments, after)
