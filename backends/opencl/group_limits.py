"""Keeps each launch within its own kernel's largest work-group, which can be below the device's.

Only the driver knows that limit, once it has built the kernel. A layer that is over it is compiled
again with smaller groups, and the others keep theirs.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import TypeVar

from duolane.backends.graph.tiling.tiler import Fitted
from duolane.backends.opencl.compiler.pipeline import CompiledPlan
from duolane.backends.opencl.runtime.driver import Driver
from duolane.models.errors import UnsupportedModel

Result = TypeVar("Result", CompiledPlan, Fitted[CompiledPlan])


def within_group_limits(
    driver: Driver,
    compile_: Callable[[Mapping[str, int]], Result],
) -> Result:
    """Call `compile_` with a limit for some layers, until the driver can launch the result."""
    limits: dict[str, int] = {}
    while True:
        result = compile_(limits)
        plans = (result.main, result.rest) if isinstance(result, Fitted) else (result,)
        found = {k: v for plan in plans if plan for k, v in _exceeded(driver, plan).items()}
        if not found:
            return result
        if stuck := [layer for layer in found.keys() & limits if found[layer] >= limits[layer]]:
            raise UnsupportedModel(
                f"The OpenCL device allows the kernel for {stuck[0]!r} only {found[stuck[0]]} "
                "items in a work-group, and it needs more."
            )
        limits |= found


def _exceeded(driver: Driver, compiled: CompiledPlan) -> dict[str, int]:
    if not (grouped := [each for each in compiled.plan.launches if prod(each.group or ()) > 1]):
        return {}
    allowed = driver.group_limits(compiled.source)
    return {
        layer: allowed[launch.kernel]
        for launch in grouped
        if prod(launch.group or ()) > allowed[launch.kernel]
        for layer, _ in launch.layers
    }
