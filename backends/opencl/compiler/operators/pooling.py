"""Pooling over one or two spatial axes, channels-last."""

from typing import Any

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import HALVES, Graph, Node
from duolane.backends.graph.window import window_of
from duolane.backends.opencl.compiler.coding import coding_of
from duolane.backends.opencl.compiler.lowering import Grid, Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.models.spec import Shape


def _decline(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) not in (3, 4):
        return "only 1-D, 2-D and 3-D are supported"
    window = window_of(node, graph, node.attributes["kernel_shape"])
    overhangs = any(a.reach > a.before + a.size + a.after for a in (window.y, window.x))
    if overhangs and node.attributes.get("count_include_pad"):
        # ONNX's tests count the taps beyond the padding, and ONNX Runtime does not.
        return "count_include_pad is ambiguous where ceil_mode takes a window past the padding"
    return floats_only(node, graph)


def lower_pool(node: Node, lowering: Lowering) -> None:
    graph, image = lowering.graph, lowering.view(node.inputs[0])
    window = window_of(node, graph, node.attributes["kernel_shape"])
    x, y = lowering.rows(image, 1), lowering.output_rows(node.output, 1)
    items, each = lowering.share(window.pixels, x.shape[1] * window.taps * x.dtype.itemsize // 16)
    on_gpu = lowering.target.family == "gpu"
    parts, template, integers = x.shape[1] if on_gpu else 1, "pool.cl", dict[str, Any]()
    if (known := graph.quantization(node.inputs[0])) and known != HALVES:
        width = 1 if on_gpu else min(4 * lowering.target.lanes, 1 << x.shape[1].bit_length() - 1)
        template = "quantized/pool.cl"
        integers = {"scale": literal(known.scale), "ZERO": known.zero, "WIDTH": width}
    lowering.launch(
        template,
        {"x": x},
        {"y": y},
        Grid((items * parts,), extent=y.buffer.rows),
        flops=y.size * window.taps,
        op=node.op,
        power=literal(node.attributes.get("p", 2)),
        count_padding=node.attributes.get("count_include_pad", 0),
        element=C_TYPES[x.dtype],
        source=coding_of(node.inputs[0], graph),
        result=coding_of(node.output, graph),
        **integers,
        **_as_onnx_runtime(image.shape),
        **window.constants,
        CHANNELS=x.shape[1],
        X_ROW=x.strides[0],
        Y_ROW=y.strides[0],
        EACH=each,
        PARTS=parts,
    )


def _as_onnx_runtime(shape: Shape) -> dict[str, Any]:
    """How MaxPool treats what ONNX leaves open. These are the ways of ONNX Runtime on x86.

    Over a line it skips a NaN. Over an image, a NaN replaces the maximum so far, and the next tap
    replaces the NaN. Most of its kernels start from the lowest finite float.
    """
    is_line = len(shape) == 3
    return {
        "skips_nan": is_line,
        "lowest": "-FLT_MAX" if is_line or shape[1] % 8 == 0 else "-INFINITY",
    }


OPERATORS = dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), Operator(lower_pool, _decline))
