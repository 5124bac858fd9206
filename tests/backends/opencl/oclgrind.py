"""Runs the GPU family's kernels under Oclgrind, which reports bad accesses and races.

In a real plan all tensors share one arena, where a stray access would land unseen in a neighbour.
Here each has an allocation of exactly its size. The kernels are unchanged: an operand's offset is
its distance from a stand-in for the arena.
"""

import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from duolane.backends.graph.arena import Buffer
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.passes import optimize
from duolane.backends.opencl.compiler.gpu.merging import merge_calls
from duolane.backends.opencl.compiler.lowering import KernelCall
from duolane.backends.opencl.compiler.pipeline import lower_graph
from duolane.backends.opencl.compiler.source import render_program
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target
from duolane.models.spec import Tensor, Tensors
from tests.backends.graphs import Net

_DISTANCE = """
__kernel void distance_to(__global char *from, __global char *to, __global ulong *result) {
    *result = (ulong)to - (ulong)from;
}
"""


@dataclass(frozen=True)
class Trial:
    target: Target
    source: str
    calls: list[KernelCall]
    contents: Mapping[Buffer, Tensor]
    outputs: Mapping[str, View]

    @classmethod
    def of(cls, net: Net, target: Target, choices: Mapping[str, str] | None = None) -> Self:
        return cls.of_graph(optimize(net.graph()), net.feeds, target, choices)

    @classmethod
    def of_graph(
        cls, graph: Graph, given: Tensors, target: Target, choices: Mapping[str, str] | None = None
    ) -> Self:
        lowering, inputs, outputs = lower_graph(graph, target, choices)
        lowering.calls = merge_calls(lowering.calls)
        source = render_program((call.kernel for call in lowering.calls), target)
        feeds = {view.buffer: given[name] for name, view in inputs.items()}
        return cls(target, source, lowering.calls, lowering.weights | feeds, outputs)

    def grind(self, folder: Path, build_options: str = "") -> tuple[Tensors, str]:
        """The outputs, and all that Oclgrind complained of."""
        (file := folder / "trial").write_bytes(pickle.dumps(self))
        command = [
            *("oclgrind", "--data-races", "--uniform-writes", "--max-errors", "5"),
            *("--max-wgsize", str(self.target.group_items)),
            *("--local-mem-size", str(self.target.local_bytes)),
            # Inlined, `restrict` becomes an intrinsic that Oclgrind 21.10 cannot interpret.
            *("--build-options", f"-Drestrict= {build_options}"),
            *(sys.executable, "-m", __name__, file),
        ]
        root = Path(__file__).parents[3]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return pickle.loads(file.read_bytes()), done.stderr


def _run(trial: Trial) -> Tensors:
    import pyopencl as cl

    (platform,) = (found for found in cl.get_platforms() if found.name == "Oclgrind")
    context = cl.Context(platform.get_devices())
    queue = cl.CommandQueue(context)
    program = cl.Program(context, trial.source + _DISTANCE).build(["-w"], cache_dir=False)
    kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
    origin = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)
    memory: dict[Buffer, cl.Buffer] = {}

    def allocated(buffer: Buffer) -> cl.Buffer:
        if buffer not in memory:
            # All ones is a NaN, so whatever is read before it is written spoils the result.
            content = trial.contents.get(buffer, np.full(buffer.size_bytes, 0xFF, np.uint8))
            flags = cl.mem_flags.COPY_HOST_PTR
            memory[buffer] = cl.Buffer(context, flags, hostbuf=content.tobytes() or b"\0")
        return memory[buffer]

    def offset(view: View) -> np.uint64:
        distance = np.empty(1, np.uint64)
        kernels["distance_to"](queue, (1,), None, origin, allocated(view.buffer), origin)
        cl.enqueue_copy(queue, distance, origin)
        return np.uint64(distance.item() + view.offset * view.dtype.itemsize)

    for call in trial.calls:
        offsets = map(offset, call.operands)
        kernels[call.kernel.name](queue, call.grid, call.group, origin, origin, *offsets)
    outputs = {name: np.empty(view.shape, view.dtype) for name, view in trial.outputs.items()}
    for name, view in trial.outputs.items():
        if view.size:
            start = view.offset * view.dtype.itemsize
            cl.enqueue_copy(queue, outputs[name], allocated(view.buffer), src_offset=start)
    return outputs


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(_run(pickle.loads(file.read_bytes()))))
