"""QConv and QGemm, on bytes or halves, and QuantizeRows, for all devices. See docs/engine.md."""

from collections.abc import Mapping

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import Node
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, Operator
from duolane.backends.opencl.compiler.quantized import depthwise, direct, gpu, stem, winograd
from duolane.backends.opencl.compiler.quantized.layer import (
    QuantizedAlgorithm,
    QuantizedLayer,
    layer_of,
)

_ROW_TEAM = 64  # on a GPU, the items that quantize one row


def options(layer: QuantizedLayer, lowering: Lowering) -> list[QuantizedAlgorithm]:
    target = lowering.target
    if special := depthwise.options(layer):
        return special
    if target.family == "gpu":
        return gpu.options(layer, lowering)
    return [
        *stem.options(layer, target),
        *winograd.options(layer, target),
        *direct.options(layer, target),
    ]


def _lower(node: Node, lowering: Lowering) -> None:
    layer = layer_of(node, lowering)
    lowering.choose(layer.signature, options(layer, lowering)).lower(layer, lowering)


def _quantize_rows(node: Node, lowering: Lowering) -> None:
    x = lowering.rows(lowering.view(node.inputs[0]), -1)
    (rows, width), (y, steps) = x.shape, map(lowering.output, node.outputs)
    items, each = lowering.share(rows, width)
    template, grid, shared = "rows", Grid((items,), extent=y.buffer.rows), {}
    if lowering.target.family == "gpu":
        team = lowering.target.group_of(_ROW_TEAM)
        template, grid = "team_rows", Grid((rows * team,), (team,), y.buffer.rows)
        shared = {"SHARED": team}
    lowering.launch(
        f"quantized/{template}.cl",
        {"x": x, "smoothing": lowering.row_major(lowering.view(node.inputs[1]))},
        {"y": y, "steps": steps},
        grid,
        flops=x.size,
        share=literal(node.attributes["share"]),
        least=literal(node.attributes["least"]),
        ROWS=rows,
        WIDTH=width,
        X_ROW=x.strides[0],
        EACH=each,
        **shared,
    )


OPERATORS: Mapping[str, Operator] = {
    **dict.fromkeys(("QConv", "QGemm"), Operator(_lower)),
    "QuantizeRows": Operator(_quantize_rows),
}
