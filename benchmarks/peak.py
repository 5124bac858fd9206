"""The most arithmetic that a CPU device can do: multiply-adds that never leave the registers."""

import time
from collections.abc import Callable

import pyopencl as cl

from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.compiler.source import render_program

CHAINS, STEPS, ITEMS_PER_THREAD = 12, 50_000, 16

SOURCE = """
WIDE __attribute__((noinline)) void multiply_add(__global float *memory) {
    const vec factor = load(memory), term = load(memory + LANES);
    vec chains[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = load(memory + i * LANES);
    ROLLED for (int step = 0; step < STEPS; step++)
        UNROLL for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + term;
    UNROLL for (int i = 0; i < CHAINS; i++) store(memory + i * LANES, chains[i]);
}

__kernel void peak(__global float *memory) {
    multiply_add(memory + get_global_id(0) * CHAINS * LANES);
}
"""


def peak_meter(backend: OpenCLBackend) -> Callable[[], float]:
    """A function that measures the peak in GFLOP/s, as the best of a few short runs."""
    driver, target = backend.driver, backend.target
    constants = f"enum {{ CHAINS = {CHAINS}, STEPS = {STEPS} }};"
    program = driver.program(driver.compile(render_program((), target) + constants + SOURCE))
    kernel, queue = cl.Kernel(program, "peak"), cl.CommandQueue(driver.context)
    items = target.threads * ITEMS_PER_THREAD
    memory = driver.allocate(4 * items * CHAINS * target.lanes)

    def seconds() -> float:
        start = time.perf_counter()
        kernel(queue, (items,), (1,), memory).wait()
        return time.perf_counter() - start

    return lambda: 2e-9 * items * STEPS * CHAINS * target.lanes / min(seconds() for _ in range(8))
