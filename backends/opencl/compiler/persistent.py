"""Generates the persistent kernel that runs a whole plan on a CPU. See its .cl template."""

from collections.abc import Sequence

from duolane.backends.graph.arena import Layout
from duolane.backends.opencl.compiler.liveness import prerequisites
from duolane.backends.opencl.compiler.lowering import KernelCall
from duolane.backends.opencl.compiler.source import render
from duolane.backends.opencl.plan import Launch, PersistentKernel, Target

_LINE_BYTES = 64
# PoCL hands a thread several work-groups at a time, so one group for each would leave some without.
_GROUPS_PER_THREAD = 4


def persistent_kernel(
    calls: Sequence[KernelCall],
    launches: Sequence[Launch],
    arena: Layout,
    target: Target,
    counts: int | None,
) -> tuple[PersistentKernel, str]:
    """`counts` is where in the arena the run-time counts are, if the plan has any."""
    steps = [
        {
            "kernel": launch.kernel,
            "size": launch.grid[0],
            "extent": launch.extent,
            "after": after,
            "operands": [
                (kind, "weights" if view.buffer.constant else "arena", offset)
                for kind, view, offset in zip(
                    call.kernel.types, (*call.reads, *call.writes), launch.offsets, strict=True
                )
            ],
        }
        for call, launch, after in zip(calls, launches, prerequisites(calls, arena), strict=True)
    ]
    workers = min(target.threads, max(launch.grid[0] for launch in launches))
    groups = workers * _GROUPS_PER_THREAD if workers > 1 else 1
    # A line for the clock, for the step and for each worker's share of it; and the same once more.
    state_bytes = (len(steps) + 1) * (workers + 2) * _LINE_BYTES
    source = render("cpu/persistent.cl", steps=steps, workers=workers, groups=groups, counts=counts)
    return PersistentKernel("run_plan", groups, state_bytes), source
