"""Element-wise operators on floats, as expressions that passes can compose and fuse.

A formula is text in OpenCL C's syntax. It works on `vec`, and may call only what an engine's
prelude defines. {a} and {b} are the node's inputs, and any other field is one of its attributes.
"""

import math
from collections.abc import Mapping, Sequence

from duolane.backends.graph.ir import CONVERT, HALVES, EpilogueStep, Graph, Node, Quantization

_SAME_NAME = (
    "Exp Log Erf Sqrt Floor Ceil Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)

# Comparisons are written so that NaN passes through.
FORMULAS: Mapping[str, str] = {
    CONVERT: "{a}",
    "Add": "{a} + {b}",
    "Sub": "{a} - {b}",
    "Mul": "{a} * {b}",
    "Div": "{a} / {b}",
    "Pow": "vpow({a}, {b})",
    "Max": "maximum({a}, {b})",
    "Min": "minimum({a}, {b})",
    "Neg": "-{a}",
    "Abs": "absolute({a})",
    "Sign": "{a} > 0.0f ? (vec)1.0f : {a} < 0.0f ? (vec)-1.0f : {a}",
    "Reciprocal": "1.0f / {a}",
    "Round": "vrint({a})",
    **{op: f"v{op.lower()}({{a}})" for op in _SAME_NAME.split()},
    "Relu": "{a} < 0.0f ? (vec)0.0f : {a}",
    "LeakyRelu": "{a} < 0.0f ? {a} * {alpha} : {a}",
    "PRelu": "{a} < 0.0f ? {a} * {b} : {a}",
    "ThresholdedRelu": "{a} > {alpha} ? {a} : (vec)0.0f",
    "Shrink": "{a} < -{lambd} ? {a} + {bias} : {a} > {lambd} ? {a} - {bias} : (vec)0.0f",
    "Elu": "{a} < 0.0f ? {alpha} * vexpm1({a}) : {a}",
    "Celu": "{a} < 0.0f ? {alpha} * vexpm1({a} / {alpha}) : {a}",
    "Selu": "{gamma} * ({a} < 0.0f ? {alpha} * vexpm1({a}) : {a})",
    "Sigmoid": "1.0f / (1.0f + vexp(-{a}))",
    "HardSigmoid": "maximum(minimum({a} * {alpha} + {beta}, (vec)1.0f), (vec)0.0f)",
    "Swish": "{a} / (1.0f + vexp(-{alpha} * {a}))",
    "HardSwish": "{a} * maximum(minimum({a} * (1.0f / 6) + 0.5f, (vec)1.0f), (vec)0.0f)",
    "Softplus": "vsoftplus({a})",
    "Softsign": "{a} / (1.0f + absolute({a}))",
    "Mish": "{a} * vtanh(vsoftplus({a}))",
    "Gelu": "vgelu({a})",
}
COMPOSED = "Formula"  # made by a pass, which gives it the attribute `formula`

_DEFAULTS: Mapping[str, Mapping[str, float]] = {
    "LeakyRelu": {"alpha": 0.01},
    "Shrink": {"lambd": 0.5, "bias": 0.0},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    **{op: {"alpha": 1.0} for op in ("ThresholdedRelu", "Elu", "Celu", "Swish")},
}
_TANH_GELU = "0.5f * {a} * (1.0f + vtanh(0.79788456f * {a} * (1.0f + 0.044715f * {a} * {a})))"
_POWERS: Mapping[float | None, str] = {1: "{a}", 2: "{a} * {a}", 3: "{a} * {a} * {a}"}


def has_formula(node: Node, graph: Graph) -> bool:
    if node.op not in FORMULAS and node.op != COMPOSED:
        return False
    tensors = [name for name in node.inputs if graph.scalar(name) is None]
    types = [graph.types.get(name) for name in (*tensors, node.output)]
    return len(node.inputs) <= 2 and all(tensor and tensor.is_real for tensor in types)


def expression(node: Node, operands: Sequence[str], graph: Graph) -> str:
    """The node's formula applied to `operands`. Scalar constants are inlined as literals."""
    values = [
        operand if (scalar := graph.scalar(name)) is None else f"(vec){literal(scalar)}"
        for name, operand in zip(node.inputs, operands, strict=False)
    ]
    attributes = {
        name: literal(node.attributes.get(name, default))
        for name, default in _DEFAULTS.get(node.op, {}).items()
    }
    return _formula(node, graph).format(**dict(zip("ab", values, strict=False)), **attributes)


def as_step(node: Node, running: int, graph: Graph) -> EpilogueStep | None:
    """`node` as an epilogue step on its input number `running`, or None if it has no formula."""
    if not has_formula(node, graph):
        return None
    formula = expression(node, ("{b}", "{a}") if running else ("{a}", "{b}"), graph)
    return EpilogueStep(formula, node.inputs[1 - running] if "{b}" in formula else None)


def _formula(node: Node, graph: Graph) -> str:
    if node.op == COMPOSED:
        return str(node.attributes["formula"])
    if node.op == "Gelu" and node.attributes.get("approximate") == "tanh":
        return _TANH_GELU
    if node.op == "Pow":
        return _POWERS.get(graph.scalar(node.inputs[1]), FORMULAS["Pow"])
    return FORMULAS[node.op]


def literal(value: float) -> str:
    """A float as OpenCL C."""
    value = float(value)
    if math.isnan(value):
        return "NAN"
    if math.isinf(value):
        return "INFINITY" if value > 0 else "(-INFINITY)"
    return f"({value:.9e}f)"


def rounding(name: str, graph: Graph) -> tuple[EpilogueStep, ...]:
    """The step that rounds as storing to this tensor would, for a fusion that skips the store."""
    if not (known := graph.quantization(name)) or known == HALVES:
        return ()
    return (
        EpilogueStep(f"nearest({scaled('{a}', known)}, {known.zero}) * {literal(known.scale)}"),
    )


def scaled(value: str, quantization: Quantization) -> str:
    """The expression `value`, divided by the quantization's scale."""
    return value if quantization.scale == 1 else f"({value}) * {literal(1 / quantization.scale)}"
