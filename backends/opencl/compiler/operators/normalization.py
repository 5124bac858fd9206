"""Softmax, LRN, and the one kernel behind the other normalisations."""

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import Graph, Node, softmax_axes
from duolane.backends.opencl.compiler.coding import coding_of
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.operators.walks import lower_steps, walk_lines

_MAX_LRN_FLOATS = 4096  # a pixel's squares lie in private memory


def _softmax(node: Node, lowering: Lowering) -> None:
    x, axes = lowering.view(node.inputs[0]), softmax_axes(node, lowering.graph)
    y = lowering.output(node.output, x.order)
    template = "softmax.cl" if node.op == "Softmax" else "log_softmax.cl"
    walk_lines(template, lowering, {"x": x}, y, axes)


def _normalize(node: Node, lowering: Lowering) -> None:
    """x / sqrt(mean(x^2) + `epsilon`) over `axes`, after taking away the mean if `centered`."""
    x = lowering.view(node.inputs[0])
    statements, operands = lower_steps(node.epilogue, lowering)
    walk_lines(
        "normalize.cl",
        lowering,
        {"x": x, **operands},
        lowering.output(node.output, x.order),
        node.attributes["axes"],
        centered=node.attributes["centered"],
        epsilon=literal(node.attributes["epsilon"]),
        operands=list(operands),
        statements=statements,
    )


def _decline_lrn(node: Node, graph: Graph) -> str | None:
    shape, size = graph.shape(node.inputs[0]), node.attributes["size"]
    if len(shape) < 2 or not 0 < size <= _MAX_LRN_FLOATS - shape[1]:
        return f"its channels and its window must come to at most {_MAX_LRN_FLOATS}"
    return floats_only(node, graph)


def _lrn_factor(node: Node) -> str:
    """What a value is multiplied by, given the `sum` of squares."""
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    alpha, beta, bias = (node.attributes.get(*entry) for entry in defaults.items())
    base = f"{literal(bias)} + {literal(alpha / node.attributes['size'])} * sum"
    if beta == 0.75 and alpha >= 0 and bias > 1e-30:
        return f"vpow_minus_three_quarters({base})"
    return f"vexp(-{literal(beta)} * vlog({base}))"


def _lrn(node: Node, lowering: Lowering) -> None:
    x = lowering.rows(lowering.view(node.inputs[0]), 1)
    y = lowering.output_rows(node.output, 1)
    (pixels, channels), size = x.shape, node.attributes["size"]
    items, each = lowering.share(pixels, channels)
    template, items = (
        ("gpu/lrn.cl", y.size) if lowering.target.family == "gpu" else ("lrn.cl", items)
    )
    lowering.launch(
        template,
        {"x": x},
        {"y": y},
        Grid((items,), extent=y.buffer.rows),
        flops=2 * size * y.size,
        factor=_lrn_factor(node),
        source=coding_of(node.inputs[0], lowering.graph),
        result=coding_of(node.output, lowering.graph),
        PIXELS=pixels,
        CHANNELS=channels,
        SIZE=size,
        X_ROW=x.strides[0],
        Y_ROW=y.strides[0],
        EACH=each,
    )


OPERATORS = {
    **dict.fromkeys(("Softmax", "LogSoftmax"), Operator(_softmax, floats_only)),
    "Normalize": Operator(_normalize, floats_only),
    "LRN": Operator(_lrn, _decline_lrn),
}
