"""Pooling over one or two spatial axes, channels-last."""

from duolane.backends.opencl.compiler.graph import Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.source import literal
from duolane.backends.opencl.compiler.window import window_of


def _decline(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) not in (3, 4):
        return "only 1-D, 2-D and 3-D are supported"
    window = window_of(node, graph, node.attributes["kernel_shape"])
    overhangs = any(a.reach > a.before + a.size + a.after for a in (window.y, window.x))
    if overhangs and node.attributes.get("count_include_pad"):
        # ONNX's tests count the taps beyond the padding, and ONNX Runtime does not.
        return "count_include_pad is ambiguous where ceil_mode takes a window past the padding"
    return floats_only(node, graph)


def _lower(node: Node, lowering: Lowering) -> None:
    image = lowering.view(node.inputs[0])
    window = window_of(node, lowering.graph, node.attributes["kernel_shape"])
    x, y = lowering.rows(image, 1), lowering.output_rows(node.output, 1)
    items, each = lowering.share(window.pixels, x.shape[1] * window.taps // 4)
    parts = x.shape[1] if lowering.target.family == "gpu" else 1
    lowering.launch(
        "pool.cl",
        {"x": x},
        {"y": y},
        items * parts,
        flops=y.size * window.taps,
        op=node.op,
        power=literal(node.attributes.get("p", 2)),
        count_padding=node.attributes.get("count_include_pad", 0),
        **window.constants,
        CHANNELS=x.shape[1],
        X_ROW=x.strides[0],
        Y_ROW=y.strides[0],
        EACH=each,
        PARTS=parts,
    )


OPERATORS = dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), Operator(_lower, _decline))
