"""The element-wise work that a heavy kernel does on its result before storing it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from duolane.backends.graph.ir import EpilogueStep, Node
from duolane.backends.graph.passes.elementwise import ROW_AXIS
from duolane.backends.opencl.compiler.coding import coding_of
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View


@dataclass(frozen=True, slots=True)
class Epilogue:
    """Statements that update `vec v`, the part of the result that starts at (`row`, `column`)."""

    statements: tuple[str, ...] = ()
    reads: Mapping[str, View] = field(default_factory=dict)

    @property
    def is_light(self) -> bool:
        """Whether it is short enough to repeat for every register of a tile."""
        return len("".join(self.statements)) < 160 and self.is_inline

    @property
    def is_inline(self) -> bool:
        """Whether it calls none of the prelude's long functions, whose names start with v."""
        return not re.search(r"\bv\w+\(", "".join(self.statements))


def lower_epilogue(node: Node, lowering: Lowering, bias: View | None = None) -> Epilogue:
    """The node's epilogue, after adding `bias`, which has one value for each column."""
    shape, axis = lowering.graph.shape(node.output), ROW_AXIS[node.op]
    operands = {"bias": lowering.row_major(bias)} if bias else {}
    statements = ["v += load(bias + column);"] if bias else []
    for step in node.epilogue:
        operand = ""
        if step.operand:
            name = f"operand{len(operands)}"
            view, coding = lowering.view(step.operand), coding_of(step.operand, lowering.graph)
            is_per_row = axis == -1 and view.shape[-1:] == (1,)
            wanted = (*shape[:-1], 1) if is_per_row else shape
            operands[name] = lowering.rows(view.broadcast(wanted), axis)
            row = f"{name} + row * {operands[name].strides[0]}"
            if is_per_row:
                operand = coding.read("load_strided", f"{row}, 0, 1")
            else:
                operand = coding.read("load", f"{row} + column")
        statements.append(statement(step, operand))
    return Epilogue(tuple(statements), operands)


def statement(step: EpilogueStep, operand: str) -> str:
    return f"v = {step.formula.format(a='v', b=operand)};"
