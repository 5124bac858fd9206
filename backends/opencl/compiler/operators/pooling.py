"""Pooling over one or two spatial axes, channels-last."""

from duolane.backends.opencl.compiler.graph import Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.window import window_of


def _decline(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) not in (3, 4):
        return "only 1-D and 2-D are supported"
    if any(node.outputs[1:]):
        return "indices are not supported"
    return floats_only(node, graph)


def _lower(node: Node, lowering: Lowering) -> None:
    image = lowering.view(node.inputs[0])
    window = window_of(node, lowering.graph, node.attributes.get("kernel_shape", image.shape[2:]))
    x, y = lowering.rows(image, 1), lowering.output_rows(node.output, 1)
    items, each = lowering.share(window.pixels, x.shape[1] * window.taps // 4)
    lowering.launch(
        "pool.cl",
        {"x": x},
        {"y": y},
        items,
        flops=y.size * window.taps,
        maximum="Max" in node.op,
        count_padding=node.attributes.get("count_include_pad", 0),
        **window.constants,
        PAD_BOTTOM=window.y.after,
        PAD_RIGHT=window.x.after,
        CHANNELS=x.shape[1],
        X_ROW=x.strides[0],
        Y_ROW=y.strides[0],
        EACH=each,
    )


OPERATORS = dict.fromkeys(
    ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), Operator(_lower, _decline)
)
