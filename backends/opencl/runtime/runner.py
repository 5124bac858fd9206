"""A plan bound to a device: arguments are set once, and a run only replays the launches."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyopencl as cl

from duolane.backends.opencl.plan import Launch, Plan, Port
from duolane.backends.opencl.runtime.driver import Driver
from duolane.models.errors import BadInput
from duolane.models.spec import Tensor, Tensors


class PlanRunner:
    def __init__(self, driver: Driver, plan: Plan) -> None:
        self.plan = plan
        self._driver = driver
        self._queue = cl.CommandQueue(driver.context)
        self._arena = driver.allocate(plan.arena_bytes)
        self._weights = driver.allocate(plan.weight_bytes)
        self._bound: list[tuple[cl.Kernel, Launch]] = []

    def prepare(self, binary: bytes, weights: Iterable[bytes | memoryview]) -> Iterator[None]:
        """Upload the weights and bind the kernels, yielding between short steps."""
        offset = 0
        for chunk in weights:
            cl.enqueue_copy(self._queue, self._weights, chunk, dst_offset=offset)
            offset += len(chunk)
            yield
        program = self._driver.program(binary)
        for launch in self.plan.launches:
            kernel = cl.Kernel(program, launch.kernel)
            kernel.set_arg(0, self._arena)
            kernel.set_arg(1, self._weights)
            for index, start in enumerate(launch.offsets, start=2):
                kernel.set_arg(index, np.uint64(start))
            self._bound.append((kernel, launch))
            yield

    def run(self, inputs: Tensors) -> Tensors:
        # Dropping the event of a copy waits for it, so they are all kept until the end.
        copies = self._upload(inputs)
        for kernel, launch in self._bound:
            cl.enqueue_nd_range_kernel(self._queue, kernel, launch.grid, launch.group)
        outputs = {port.name: np.empty(port.shape, port.dtype) for port in self.plan.outputs}
        copies += [
            cl.enqueue_copy(
                self._queue, array, self._arena, src_offset=port.offset, is_blocking=False
            )
            for port in self.plan.outputs
            if (array := outputs[port.name]).size
        ]
        self._queue.finish()
        return outputs

    def profile(self, inputs: Tensors) -> list[int]:
        """Run once, and return the nanoseconds that each of the plan's launches took."""
        cl.wait_for_events([*self._upload(inputs), cl.enqueue_marker(self._queue)])
        timing = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._driver.context, properties=timing)
        events = [
            cl.enqueue_nd_range_kernel(queue, kernel, launch.grid, launch.group)
            for kernel, launch in self._bound
        ]
        queue.finish()
        return [event.profile.end - event.profile.start for event in events]

    def close(self) -> None:
        self._queue.finish()
        self._bound.clear()
        # Dropped, not released: on a CPU each object owns the memory that the device was lent.
        del self._arena, self._weights

    def _upload(self, inputs: Tensors) -> list[cl.Event]:
        arrays = [(port, _checked(port, inputs)) for port in self.plan.inputs]
        return [
            cl.enqueue_copy(
                self._queue, self._arena, array, dst_offset=port.offset, is_blocking=False
            )
            for port, array in arrays
            if array.size
        ]


def _checked(port: Port, inputs: Tensors) -> Tensor:
    array = inputs.get(port.name)
    if array is None or array.shape != port.shape or array.dtype != port.dtype:
        raise BadInput(f"This plan needs the input {port.name!r} as {port.dtype} {port.shape}.")
    return np.ascontiguousarray(array)
