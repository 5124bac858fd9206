"""Element-wise nodes that were not fused: chains on floats, and single nodes on other types."""

from collections.abc import Iterable, Mapping

import numpy as np

from duolane.backends.graph.formulas import COMPOSED, FORMULAS, as_step, has_formula
from duolane.backends.graph.ir import FLOAT, REINTERPRET, Graph, Node
from duolane.backends.opencl.compiler.coding import coding_of
from duolane.backends.opencl.compiler.lowering import Lowering, Operator
from duolane.backends.opencl.compiler.operators.walks import lower_steps, walk_elements
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.backends.opencl.compiler.view import View

# On single elements of any type. The result is converted to the output's type as it is stored.
_EXPRESSIONS: Mapping[str, str] = {
    "Add": "a + b",
    "Sub": "a - b",
    "Mul": "a * b",
    "Div": "a / b",
    "Max": "MAX(a, b)",
    "Min": "MIN(a, b)",
    "Neg": "-a",
    "Abs": "a < 0 ? -a : a",
    "Sign": "(a > 0) - (a < 0)",
    "Relu": "MAX(a, 0)",
    "Equal": "a == b",
    "Less": "a < b",
    "LessOrEqual": "a <= b",
    "Greater": "a > b",
    "GreaterOrEqual": "a >= b",
    "IsNaN": "a != a",
    "IsInf": "(a == INFINITY) * DETECT_POSITIVE + (a == -INFINITY) * DETECT_NEGATIVE",
    "Not": "!a",
    "And": "a & b",
    "Or": "a | b",
    "Xor": "a ^ b",
    "BitwiseNot": "~a",
    "BitwiseAnd": "a & b",
    "BitwiseOr": "a | b",
    "BitwiseXor": "a ^ b",
    "Where": "a ? b : c",
    "Cast": "a",
}


def _decline(node: Node, graph: Graph) -> str | None:
    if has_formula(node, graph):
        return None
    if node.op not in _EXPRESSIONS:
        return "only float32 is supported"
    if node.op == "Div" and graph.types[node.output].dtype != FLOAT:
        divisor = graph.constants.get(node.inputs[1])
        if divisor is None or (divisor <= 0).any():  # 0 and -1 can make the processor trap
            return "integers are divided only by positive constants"
    return None


def _lower(node: Node, lowering: Lowering) -> None:
    if step := as_step(node, 0, lowering.graph):
        steps = (step, *node.epilogue)
        statements, operands = lower_steps(steps, lowering)
        reads = {"x": lowering.view(node.inputs[0]), **operands}
        y = _result(node, reads.values(), lowering)
        tensors = (node.output, node.inputs[0], *(step.operand for step in steps if step.operand))
        codings = [coding_of(name, lowering.graph) for name in tensors]
        by_name = dict(zip(("y", *reads), codings, strict=True))
        walk_elements("map.cl", lowering, reads, y, statements=statements, codings=by_name)
        return
    reads = {f"x{i}": lowering.view(name) for i, name in enumerate(node.inputs)}
    y = _result(node, reads.values(), lowering)
    switches = ("detect_positive", "detect_negative") if node.op == "IsInf" else ()
    walk_elements(
        "typed_map.cl",
        lowering,
        reads,
        y,
        expression=_expression(node, lowering.graph),
        types=[C_TYPES[view.dtype] for view in reads.values()],
        boolean=y.dtype == np.bool_,
        **{name.upper(): node.attributes.get(name, 1) for name in switches},
    )


def _expression(node: Node, graph: Graph) -> str:
    source, result = (graph.types[name].dtype for name in (node.inputs[0], node.output))
    if node.op == "Cast" and source == FLOAT and result.kind in "iu" and result != np.uint64:
        # A float that does not fit wraps around, as it does in ONNX Runtime.
        return "(long)a" if result in (np.uint32, np.int64) else "(int)a"
    return _EXPRESSIONS[node.op]


def _reinterpret(node: Node, lowering: Lowering) -> None:
    x = lowering.view(node.inputs[0])
    if x.dtype == lowering.graph.types[node.output].dtype:
        lowering.define(node.output, x)
        return
    y, types = _result(node, [x], lowering), [C_TYPES[x.dtype]]
    parameters = {"expression": "a ^ 128", "types": types, "boolean": False}
    walk_elements("typed_map.cl", lowering, {"x0": x}, y, **parameters)


def _result(node: Node, inputs: Iterable[View], lowering: Lowering) -> View:
    # Keeping the layout of the largest input spares a copy here, and most likely one later.
    largest = max(inputs, key=lambda view: view.size)
    y = lowering.place(node.output, largest.broadcast(lowering.graph.shape(node.output)).order)
    lowering.define(node.output, y)
    return y


OPERATORS = {
    **dict.fromkeys((*FORMULAS, *_EXPRESSIONS, COMPOSED), Operator(_lower, _decline)),
    REINTERPRET: Operator(_reinterpret),
}
