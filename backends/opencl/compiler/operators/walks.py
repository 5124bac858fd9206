"""Launches kernels over operands of any layout, element by element or line by line.

The matching template macros are in kernels/elements.cl and kernels/lines.cl.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from duolane.backends.graph.ir import EpilogueStep
from duolane.backends.opencl.compiler.epilogue import statement
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, rows_in_order
from duolane.backends.opencl.compiler.view import View, merge_axes
from duolane.backends.opencl.plan import Target

_VECTORS_PER_RUN = 256
_SHORT_LINE, _MANY_LINES, _LARGEST_TEAM = 32, 1024, 256


def walk_elements(
    template: str, lowering: Lowering, reads: Mapping[str, View], y: View, **parameters: Any
) -> None:
    """Launch a kernel that computes each element of `y` on its own, in the order of memory."""
    if not y.size:
        return
    views = {"y": y, **{name: view.broadcast(y.shape) for name, view in reads.items()}}
    views = _merged(views, y.order)
    *outer, length = views["y"].shape
    lanes = lowering.target.lanes
    run = min(length, lanes * _VECTORS_PER_RUN if lanes > 1 else 1)
    runs = prod(outer) * -(-length // run)
    items, each = lowering.share(runs, run)
    sizes = {"LENGTH": length, "RUN": run, "RUNS": runs, "EACH": each}
    lowering.launch(
        template,
        reads,
        {"y": y},
        Grid((items,), extent=y.buffer.rows),
        flops=y.size,
        views=views,
        **sizes,
        **parameters,
    )


def walk_lines(
    template: str,
    lowering: Lowering,
    reads: Mapping[str, View],
    y: View,
    axes: Collection[int],
    *,
    scalar: bool = False,
    **parameters: Any,
) -> None:
    """Launch a kernel that works on whole lines of `reads["x"]`: all its elements over `axes`."""
    x, lanes = reads["x"], lowering.target.lanes
    views = {name: view.broadcast(x.shape) for name, view in {**reads, "y": y}.items()}
    inner = _merged(views, [axis for axis in x.order if axis in axes])
    outer = _merged(views, [axis for axis in x.order if axis not in axes])
    length, (*planes, width) = inner["x"].size, outer["x"].shape
    along = inner["x"].strides == (1,) and 2 * length >= lanes
    together = 1 if along or scalar else lanes
    groups = prod(planes) * -(-width // together)
    items, each = lowering.share(groups, 2 * length * together)
    rows = x.buffer.rows if rows_in_order(x, x.order) else None
    team = 1 if scalar else _team(length, groups, along, lowering.target)
    lowering.launch(
        template,
        reads,
        {"y": y},
        Grid((items * team,), (team,) if team > 1 else None, rows),
        flops=x.size,
        inner=inner,
        outer=outer,
        along=along,
        LENGTH=length,
        WIDTH=width,
        TOGETHER=together,
        TEAM=team,
        GROUPS=groups,
        EACH=each,
        **parameters,
    )


def lower_steps(
    steps: Iterable[EpilogueStep], lowering: Lowering
) -> tuple[list[str], dict[str, View]]:
    """Statements that update `vec v`, and their operands, each of which is read as <name>_value."""
    statements: list[str] = []
    operands: dict[str, View] = {}
    for step in steps:
        name = f"operand{len(operands)}"
        if step.operand:
            operands[name] = lowering.view(step.operand)
        statements.append(statement(step, f"{name}_value"))
    return statements, operands


def _team(length: int, lines: int, along: bool, target: Target) -> int:
    """How many work-items share a line. With many lines, one item each already fills a GPU."""
    if target.family == "cpu" or length < _SHORT_LINE or (not along and lines >= _MANY_LINES):
        return 1
    return target.group_of(min(max(_SHORT_LINE, length // 2), _LARGEST_TEAM))


def _merged(views: Mapping[str, View], axes: Sequence[int]) -> dict[str, View]:
    merged = merge_axes([view.transpose(axes) for view in views.values()])
    return dict(zip(views, merged, strict=True))
