"""Moves a plan's inputs and outputs between the host and a GPU, through pinned memory.

A GPU copies pinned memory by itself, while the host goes on. The pinned block mirrors the start of
the arena, where a GPU's plan keeps its inputs and outputs side by side, so one copy carries many.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pyopencl as cl

from duolane.backends.opencl.plan import Port
from duolane.backends.opencl.runtime.driver import Driver
from duolane.models.spec import Tensor, Tensors

_GAP_BYTES = 128 << 10  # copying this much takes about as long as asking for another copy


@dataclass(frozen=True, slots=True)
class Run:
    """The ports have the shapes that are in use."""

    inputs: Sequence[tuple[Port, Tensor]]
    launch: Callable[[], None]  # enqueues the kernels
    outputs: Sequence[Port]


@dataclass(frozen=True, slots=True)
class _Slot:
    """The memory of one run that is under way."""

    pinned: Tensor
    # On the device. No two queues may use one buffer at once, so inputs wait here for the arena.
    inbox: cl.Buffer | None


class Staging:
    def __init__(
        self,
        driver: Driver,
        queue: cl.CommandQueue,
        arena: cl.Buffer,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        overlaps: bool,
    ) -> None:
        """If it `overlaps`, it takes the memory to upload one run while another computes."""
        self._queue, self._arena = queue, arena
        self._uploads = cl.CommandQueue(driver.context)
        inbox_bytes, pinned_bytes = (
            max((1, *map(_end, ports))) for ports in (inputs, (*inputs, *outputs))
        )
        self._slots = [
            _Slot(
                driver.pinned(queue, pinned_bytes),
                driver.resident(queue, inbox_bytes) if overlaps else None,
            )
            for _ in range(2 if overlaps else 1)
        ]

    def run(self, runs: Iterable[Run]) -> list[Tensors]:
        """Each run's outputs. A run is taken from `runs` while the one before it computes."""
        results: list[Tensors] = []
        # Dropping the event of a copy waits for it, so each is kept until its run has ended.
        flying: deque[tuple[Run, _Slot, list[cl.Event]]] = deque()
        try:
            for number, run in enumerate(runs):
                if len(flying) == len(self._slots):
                    results.append(_collect(*flying.popleft()))
                slot = self._slots[number % len(self._slots)]
                flying.append((run, slot, self._submit(run, slot, is_behind=bool(flying))))
            return results + [_collect(*each) for each in flying]
        except BaseException:
            self._uploads.finish()  # so that the next caller finds the slots free
            self._queue.finish()
            raise

    def _submit(self, run: Run, slot: _Slot, is_behind: bool) -> list[cl.Event]:
        for port, array in run.inputs:
            _mirrored(port, slot)[...] = array
        events = []
        for start, end in spans(port for port, _ in run.inputs):
            queue, place = (self._uploads, slot.inbox) if is_behind else (self._queue, self._arena)
            assert place
            source = slot.pinned[start:end]
            events.append(
                cl.enqueue_copy(queue, place, source, dst_offset=start, is_blocking=False)
            )
            if is_behind:
                queue.flush()  # or the other queue could wait for this copy for ever
                cl.enqueue_copy(
                    self._queue,
                    self._arena,
                    place,
                    byte_count=end - start,
                    src_offset=start,
                    dst_offset=start,
                    wait_for=events[-1:],
                )
        run.launch()
        events += [
            cl.enqueue_copy(
                self._queue,
                slot.pinned[start:end],
                self._arena,
                src_offset=start,
                is_blocking=False,
            )
            for start, end in spans(run.outputs)
        ]
        self._queue.flush()
        return events


def spans(ports: Iterable[Port]) -> list[tuple[int, int]]:
    """The starts and ends of as few stretches of the arena as are worth copying for these ports."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted((port.offset, _end(port)) for port in ports if prod(port.shape)):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    return joined


def _collect(run: Run, slot: _Slot, events: list[cl.Event]) -> Tensors:
    if events:
        cl.wait_for_events(events)
    return {port.name: _mirrored(port, slot).copy() for port in run.outputs}


def _mirrored(port: Port, slot: _Slot) -> Tensor:
    return slot.pinned[port.offset : _end(port)].view(port.dtype).reshape(port.shape)


def _end(port: Port) -> int:
    return port.offset + prod(port.shape) * np.dtype(port.dtype).itemsize
