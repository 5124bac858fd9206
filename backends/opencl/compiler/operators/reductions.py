"""Reductions over any axes, global pooling among them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from duolane.backends.graph.ir import FLOAT, Graph, Node, reduced_axes
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only, rows_in_order
from duolane.backends.opencl.compiler.operators.movement import constant_arguments
from duolane.backends.opencl.compiler.operators.pooling import lower_pool
from duolane.backends.opencl.compiler.operators.walks import walk_lines
from duolane.backends.opencl.compiler.view import View


class _Fold(NamedTuple):
    """As OpenCL C: each element `v` gives a term, and the terms are combined into `total`."""

    combine: str = "plus"
    term: str = "v"
    result: str = "total"
    needs_peak: bool = False


_MEAN = _Fold(result="total / (float)LENGTH")
_FOLDS: Mapping[str, _Fold] = {
    "ReduceSum": _Fold(),
    "ReduceMean": _MEAN,
    "ReduceMax": _Fold("maximum"),
    "ReduceMin": _Fold("minimum"),
    "ReduceProd": _Fold("times"),
    "ReduceL1": _Fold(term="absolute(v)"),
    "ReduceL2": _Fold(term="v * v", result="vsqrt(total)"),
    "ReduceSumSquare": _Fold(term="v * v"),
    "ReduceLogSum": _Fold(result="vlog(total)"),
    "ReduceLogSumExp": _Fold(term="vexp(v - peak)", result="vlog(total) + peak", needs_peak=True),
    "GlobalAveragePool": _MEAN,
    "GlobalMaxPool": _Fold("maximum", result="maximum(total, (vec)-FLT_MAX)"),  # as ONNX Runtime
}


def _decline(node: Node, graph: Graph) -> str | None:
    data_only = replace(node, inputs=node.inputs[:1])
    return constant_arguments(node, graph) or floats_only(data_only, graph)


def _lower(node: Node, lowering: Lowering) -> None:
    x, axes = lowering.view(node.inputs[0]), reduced_axes(node, lowering.graph)
    if any(map(lowering.graph.quantization, (node.inputs[0], node.output))):  # GlobalAveragePool
        lower_pool(
            replace(node, op="AveragePool", attributes={"kernel_shape": x.shape[2:]}), lowering
        )
        return
    y = _result(node, x, axes, lowering)
    walk_lines("reduce.cl", lowering, {"x": x}, y, axes, **_FOLDS[node.op]._asdict())


def _decline_position(node: Node, graph: Graph) -> str | None:
    x = graph.types[node.inputs[0]]
    if x.dtype != FLOAT:
        return "only float32 is supported"
    return "a tensor is empty" if 0 in x.shape else None


def _lower_position(node: Node, lowering: Lowering) -> None:
    x = lowering.view(node.inputs[0])
    axes = (node.attributes.get("axis", 0) % len(x.shape),)
    beats = ">" if node.op == "ArgMax" else "<"
    beats += "=" if node.attributes.get("select_last_index") else ""
    y = _result(node, x, axes, lowering)
    walk_lines("position.cl", lowering, {"x": x}, y, axes, scalar=True, beats=beats)


def _result(node: Node, x: View, axes: tuple[int, ...], lowering: Lowering) -> View:
    """Memory for the result in the layout of `x`, seen with the reduced axes kept."""
    tensor = lowering.graph.types[node.output]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    rows = x.buffer.rows if rows_in_order(x, x.order) else None
    y = lowering.scratch(kept, tensor.dtype, x.order, rows)
    lowering.define(node.output, lowering.reshaped(y, tensor.shape))
    return y


OPERATORS = {
    **dict.fromkeys(_FOLDS, Operator(_lower, _decline)),
    **dict.fromkeys(("ArgMax", "ArgMin"), Operator(_lower_position, _decline_position)),
}
