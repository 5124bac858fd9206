"""A plan bound to a device: arguments are set once, and a run only replays the launches."""

from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from mmap import mmap
from typing import TypeAlias, cast

import numpy as np
import pyopencl as cl

from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.plan import AllReduce, Indices, Plan, Port, TracedTensor
from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.opencl.runtime.staging import Run, Staging
from duolane.models.errors import BadInput
from duolane.models.spec import Shape, Tensor, Tensors

_Bound: TypeAlias = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...] | None]  # its grid and group


class PlanRunner:
    def __init__(self, driver: Driver, plan: Plan, mapped: memoryview | None = None) -> None:
        """A CPU can read `mapped` weights in place. Otherwise `prepare` uploads them."""
        self.plan = plan
        self._driver = driver
        self._queue = cl.CommandQueue(driver.context)
        self._arena = driver.resident(self._queue, plan.arena_bytes)
        self._weights = driver.borrow(mapped) if mapped else driver.allocate(plan.weight_bytes)
        self._state = driver.allocate(plan.persistent.state_bytes) if plan.persistent else None
        computed = (each.port for each in plan.indices if each.port not in plan.inputs)
        self._downloads = (*plan.outputs, *computed)
        self._bound: list[_Bound] = []
        # A part's persistent kernel, for each stretch between all-reduces: binding anew is slow.
        self._stretches: dict[tuple[int, int], cl.Kernel] = {}
        self._staging = None
        if not driver.is_host:
            ports = plan.inputs, self._downloads
            self._staging = Staging(driver, self._queue, self._arena, *ports, bool(plan.packed))

    def prepare(self, binary: bytes, weights: Iterable[bytes | memoryview]) -> Iterator[None]:
        """Upload the weights and bind the kernels, yielding between short steps."""
        offset = 0
        for chunk in weights:
            cl.enqueue_copy(self._queue, self._weights, chunk, dst_offset=offset)
            offset += len(chunk)
            yield
        yield from self._bind(self._driver.program(binary))

    def run(self, inputs: Tensors) -> Tensors:
        if self._staging:
            return self.run_each([inputs])[0]
        # Dropping the event of a copy waits for it, so they are all kept until the end.
        copies = self._upload(inputs)
        for launch in self._launches(inputs):
            cl.enqueue_nd_range_kernel(self._queue, *launch)
        return self._download(inputs, copies)

    def in_place(self, port: Port) -> Tensor:
        """A persistent plan's own memory for a port, with room for all of its rows."""
        assert self.plan.persistent
        return np.ndarray(port.shape, port.dtype, cast(mmap, self._arena.hostbuf), port.offset)

    def run_in_place(self) -> None:
        """Run on what `in_place` holds. A copy would cost a trip to the driver's threads."""
        cl.enqueue_nd_range_kernel(self._queue, *self._bound[0]).wait()

    def run_each(self, pieces: Iterable[Tensors]) -> list[Tensors]:
        """Several runs. On a GPU, one's inputs are made and copied while another computes."""
        if not self._staging:
            return [*map(self.run, pieces)]
        with self._driver.watched():
            return [*map(self._outputs, self._staging.run(map(self._staged, pieces)))]

    @property
    def layers(self) -> list[str]:
        return [layer.port.name for layer in self.plan.layers]

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        """The outputs and the layers in `names`, from a run that stops to read each of those."""
        with self._driver.watched():
            return self._trace(inputs, names)

    def _trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        copies, layers, done = self._upload(inputs), {}, 0
        for layer in sorted(self.plan.layers, key=lambda layer: layer.after):
            if layer.port.name in names:
                self._launch(inputs, done, layer.after)
                in_use = _in_use(layer.port, inputs)
                layers[layer.port.name] = self._read(replace(layer, port=in_use))
                done = layer.after
        self._launch(inputs, done, len(self.plan.launches))
        return {**layers, **self._download(inputs, copies)}

    def profile(self, inputs: Tensors) -> list[int]:
        """Run once, and return the nanoseconds that each of the plan's launches took."""
        cl.wait_for_events([*self._upload(inputs), cl.enqueue_marker(self._queue)])
        timing = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._driver.context, properties=timing)
        events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches(inputs)]
        queue.finish()
        times = [event.profile.end - event.profile.start for event in events]
        return self._split(times[0]) if self.plan.persistent else times

    def run_part(self, inputs: Tensors) -> Generator[Tensor, None, Tensors]:
        """Run one rank's part. It yields each partial sum, for the caller to complete in place."""
        copies, done = self._upload(inputs), 0
        for all_reduce in self.plan.all_reduces:
            self._launch(inputs, done, all_reduce.after)
            yield from self._lend(all_reduce, inputs)
            done = all_reduce.after
        self._launch(inputs, done, len(self.plan.launches))
        return self._download(inputs, copies)

    def _lend(self, all_reduce: AllReduce, inputs: Tensors) -> Iterator[Tensor]:
        rows = 1 if all_reduce.rows is None else int(inputs[COUNTS][all_reduce.rows])
        height, width = all_reduce.tile or (1, all_reduce.floats)
        shape = (-(-rows // height) * all_reduce.floats // width, height, width)
        if self._driver.is_host:
            self._queue.finish()
            arena = cast(mmap, self._arena.hostbuf)
            memory = np.ndarray(shape, np.float32, arena, all_reduce.offset)
        else:
            memory = np.empty(shape, np.float32)
            cl.enqueue_copy(self._queue, memory, self._arena, src_offset=all_reduce.offset)
        if rows < height:
            yield (in_use := memory[:, :rows].copy())
            memory[:, :rows] = in_use
        else:
            yield memory
        if not self._driver.is_host:
            cl.enqueue_copy(self._queue, self._arena, memory, dst_offset=all_reduce.offset)

    def close(self) -> None:
        with self._driver.watched():
            self._queue.finish()
        self._bound.clear()
        self._stretches.clear()
        # Dropped, not released: on a CPU each object owns the memory that the device was lent.
        del self._arena, self._weights, self._state, self._staging

    def _staged(self, inputs: Tensors) -> Run:
        given = [(_in_use(port, inputs), check_input(port, inputs)) for port in self.plan.inputs]
        self._check_indices(inputs)
        launch = partial(self._launch, inputs, 0, len(self.plan.launches))
        return Run(given, launch, [_in_use(port, inputs) for port in self._downloads])

    def _outputs(self, tensors: Tensors) -> Tensors:
        self._check_indices(tensors)
        return {port.name: tensors[port.name] for port in self.plan.outputs}

    def _check_indices(self, tensors: Tensors) -> None:
        for indices in self.plan.indices:
            if indices.port.name in tensors:
                _check_range(indices, tensors[indices.port.name])

    def _bind(self, program: cl.Program) -> Iterator[None]:
        def kernel(name: str, *arguments: cl.Buffer | np.uint64 | None) -> cl.Kernel:
            bound = cl.Kernel(program, name)
            for index, argument in enumerate([self._arena, self._weights, *arguments]):
                bound.set_arg(index, argument)
            return bound

        if persistent := self.plan.persistent:
            self._bound.append((kernel(persistent.kernel, self._state), (persistent.groups,), (1,)))
            _limit(self._bound[0][0], 0, len(self.plan.launches))
            stops = [each.after for each in self.plan.all_reduces]
            for stretch in pairwise((0, *stops, len(self.plan.launches))) if stops else ():
                self._stretches[stretch] = kernel(persistent.kernel, self._state)
                _limit(self._stretches[stretch], *stretch)
                yield
            return
        for launch in self.plan.launches:
            offsets = map(np.uint64, launch.offsets)
            self._bound.append((kernel(launch.kernel, *offsets), launch.grid, launch.group))
            yield

    def _launches(self, inputs: Tensors) -> list[_Bound]:
        """The bound kernels, with their grids cut down to the rows that are in use."""
        if self.plan.persistent or COUNTS not in inputs:
            return self._bound
        counts, launches = inputs[COUNTS].tolist(), []
        for (kernel, grid, group), launch in zip(self._bound, self.plan.launches, strict=True):
            if (extent := launch.extent) and group:
                items = extent.items(counts[extent.kind])
                grid = (items + -items % group[0],)
            launches.append((kernel, grid, group))
        return launches

    def _launch(self, inputs: Tensors, start: int, stop: int) -> None:
        if not self.plan.persistent:
            for launch in self._launches(inputs)[start:stop]:
                cl.enqueue_nd_range_kernel(self._queue, *launch)
        elif stretch := self._stretches.get((start, stop)):
            cl.enqueue_nd_range_kernel(self._queue, stretch, *self._bound[0][1:])
        elif start < stop:
            kernel, grid, group = self._bound[0]
            _limit(kernel, start, stop)
            cl.enqueue_nd_range_kernel(self._queue, kernel, grid, group)
            _limit(kernel, 0, len(self.plan.launches))

    def _read(self, layer: TracedTensor) -> Tensor:
        port = layer.port
        spans = [(n - 1) * stride for n, stride in zip(port.shape, layer.strides, strict=True)]
        before = -sum(span for span in spans if span < 0)
        memory = np.empty(sum(map(abs, spans)) + np.dtype(port.dtype).itemsize, np.uint8)
        cl.enqueue_copy(self._queue, memory, self._arena, src_offset=port.offset - before)
        return np.ndarray(port.shape, port.dtype, memory, before, layer.strides).copy()

    def _download(self, inputs: Tensors, copies: list[cl.Event]) -> Tensors:
        results = {
            port.name: np.empty(_shape_in_use(port, inputs), port.dtype) for port in self._downloads
        }
        copies += [
            cl.enqueue_copy(
                self._queue, array, self._arena, src_offset=port.offset, is_blocking=False
            )
            for port in self._downloads
            if (array := results[port.name]).size
        ]
        self._queue.finish()
        return self._outputs({**inputs, **results})

    def _split(self, total_ns: int) -> list[int]:
        """Divide a persistent kernel's time among its launches. Overlap counts for the earlier."""
        assert self._state
        clock = np.empty(len(self.plan.launches) + 1, np.int64)
        cl.enqueue_copy(self._queue, clock, self._state)
        ticks = np.diff(np.maximum.accumulate(clock))
        return [int(time) for time in ticks * (total_ns / max(1, ticks.sum()))]

    def _upload(self, inputs: Tensors) -> list[cl.Event]:
        arrays = [(port, check_input(port, inputs)) for port in self.plan.inputs]
        return [
            cl.enqueue_copy(
                self._queue, self._arena, array, dst_offset=port.offset, is_blocking=False
            )
            for port, array in arrays
            if array.size
        ]


def _limit(persistent: cl.Kernel, start: int, stop: int) -> None:
    persistent.set_arg(3, np.int32(start))
    persistent.set_arg(4, np.int32(stop))


def _shape_in_use(port: Port, inputs: Tensors) -> Shape:
    return port.shape if port.rows is None else (int(inputs[COUNTS][port.rows]), *port.shape[1:])


def _in_use(port: Port, inputs: Tensors) -> Port:
    return port if port.rows is None else replace(port, shape=_shape_in_use(port, inputs))


def check_input(port: Port, inputs: Tensors) -> Tensor:
    array, shape = inputs.get(port.name), _shape_in_use(port, inputs)
    if array is None or array.shape != shape or array.dtype != port.dtype:
        raise BadInput(f"This plan needs the input {port.name!r} as {port.dtype} {shape}.")
    return np.ascontiguousarray(array)


def _check_range(indices: Indices, values: Tensor) -> None:
    for index in (int(values.min(initial=0)), int(values.max(initial=0))):
        if not -indices.size <= index < indices.size:
            raise BadInput(
                f"The model failed on this input: the index {index} in {indices.port.name!r} "
                f"is outside the range [{-indices.size}, {indices.size - 1}]."
            )
