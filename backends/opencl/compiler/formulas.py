"""Element-wise operators as OpenCL C, for a kernel of their own or for another's epilogue.

A formula works on `vec`, and may call only what the prelude defines.
"""

from collections.abc import Mapping

from duolane.backends.opencl.compiler.graph import FLOAT, Graph, Node, Step
from duolane.backends.opencl.compiler.source import literal

# Comparisons are written so that NaN passes through.
UNARY: Mapping[str, str] = {
    "Relu": "{a} < 0.0f ? (vec)0.0f : {a}",
    "LeakyRelu": "{a} < 0.0f ? {a} * {alpha} : {a}",
    "Sigmoid": "1.0f / (1.0f + vexp(-{a}))",
    "Tanh": "vtanh({a})",
    "Exp": "vexp({a})",
    "Erf": "verf({a})",
    "Neg": "-{a}",
}
BINARY: Mapping[str, str] = {
    "Add": "{a} + {b}",
    "Sub": "{a} - {b}",
    "Mul": "{a} * {b}",
    "Div": "{a} / {b}",
}
_DEFAULTS: Mapping[str, Mapping[str, float]] = {"LeakyRelu": {"alpha": 0.01}}


def as_step(node: Node, running: int, graph: Graph) -> Step | None:
    """`node` as a step on its input number `running`, or None if it is not of that kind."""
    tensors = [graph.types.get(name) for name in (*node.reads, node.output)]
    if any(tensor is None or tensor.dtype != FLOAT for tensor in tensors):
        return None
    if node.op in UNARY and running == 0:
        defaults = _DEFAULTS.get(node.op, {})
        values = {key: literal(node.attributes.get(key, value)) for key, value in defaults.items()}
        return Step(UNARY[node.op].format(a="{a}", **values))
    if node.op in BINARY:
        a, b = ("{a}", "{b}") if running == 0 else ("{b}", "{a}")
        other = node.inputs[1 - running]
        if other in graph.constants and graph.constants[other].size == 1:
            scalar = f"(vec){literal(graph.constants[other].item())}"
            return Step(BINARY[node.op].format(a=a, b=b).format(a="{a}", b=scalar))
        return Step(BINARY[node.op].format(a=a, b=b), other)
    return None
