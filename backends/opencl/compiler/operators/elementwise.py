"""Element-wise nodes that no epilogue took."""

from math import prod

from duolane.backends.opencl.compiler.epilogue import statement
from duolane.backends.opencl.compiler.formulas import BINARY, UNARY, as_step
from duolane.backends.opencl.compiler.graph import Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.view import merge_axes

_VECTORS_PER_RUN = 256


def _lower(node: Node, lowering: Lowering) -> None:
    step = as_step(node, 0, lowering.graph)
    assert step
    shape, lanes = lowering.graph.shape(node.output), lowering.target.lanes
    given = [lowering.view(name) for name in (node.inputs[0], step.operand) if name]
    # Keeping the layout of the largest input spares a copy here, and most likely one later.
    order = max(given, key=lambda view: view.size).broadcast(shape).order
    views = [lowering.output(node.output, order), *(view.broadcast(shape) for view in given)]
    y, *inputs = merge_axes([view.transpose(order) for view in views])
    reads = dict(zip("ab", inputs, strict=False))
    run = min(y.shape[-1], lanes * _VECTORS_PER_RUN if lanes > 1 else 1)
    runs = prod(y.shape[:-1]) * -(-y.shape[-1] // run)
    items, each = lowering.share(runs, run)
    lowering.launch(
        "map.cl",
        reads,
        {"y": y},
        items,
        flops=y.size,
        inputs=reads,
        y=y,
        statement=statement(step, "b_value"),
        RUN=run,
        RUNS=runs,
        EACH=each,
    )


OPERATORS = dict.fromkeys((*UNARY, *BINARY), Operator(_lower, floats_only))
