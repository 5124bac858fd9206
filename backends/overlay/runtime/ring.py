"""Several engines on one device, joined in a ring. The host only starts them and waits."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np
import pyopencl as cl

from duolane.backends.opencl.runtime.driver import Driver
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Unit
from duolane.backends.overlay.program import Program
from duolane.backends.overlay.runtime.engine import Card, launch
from duolane.backends.overlay.runtime.runner import ProgramOnCard
from duolane.backends.overlay.source import kernel_name, name_in_ring
from duolane.models.spec import Tensors


class OverlayRing(Card):
    def __init__(self, driver: Driver, binary: bytes, design: Design, engines: int) -> None:
        """Raises WrongBinary unless `binary` is this revision of a ring of so many engines."""
        super().__init__(driver, binary, design, engines)
        self._kernels = [
            {
                name: (
                    cl.CommandQueue(driver.context),
                    cl.Kernel(self._program, name_in_ring(name, engine)),
                )
                for name in (*map(kernel_name, Unit), "all_reduce", "core")
            }
            for engine in range(engines)
        ]

    def run(self, programs: Sequence[Program], inputs: Tensors) -> list[Tensors]:
        """Run one program on each engine, in buffers of its own. Returns each engine's outputs."""
        launches = []
        with ExitStack() as stack:
            loaded = [stack.enter_context(closing(ProgramOnCard(self, each))) for each in programs]
            for kernels, program, own in zip(self._kernels, programs, loaded, strict=True):
                for _ in own.fill(program.weights):
                    pass
                own.write_inputs(inputs)
                buffers, count = own.buffers, np.int32(len(program.stream))
                shared = (buffers.stream, buffers.weights, buffers.card, count)
                arguments = {"all_reduce": (buffers.stream, count), "core": (count,)}
                launches += [(*kernels[name], arguments.get(name, shared)) for name in kernels]
            # No engine starts until all are loaded, since one that ran alone would never end.
            for queue, kernel, values in launches:
                launch(queue, kernel, values)
            for queue, _, _ in launches:
                queue.finish()
            return [own.read_outputs() for own in loaded]
