"""Gemm and MatMul as batched matrix products, which the CPU and GPU kernels then implement."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import EpilogueStep, Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Tensor

# Takes `a`, `b` and `y`, and stores a @ b in `y` after the node's epilogue. `a` and `y` have the
# same leading axes. So has `b` if it is an array of weights; a view may need broadcasting.
LowerProduct: TypeAlias = Callable[[Node, Lowering, View, View | Tensor, View], None]


@dataclass(frozen=True, slots=True)
class Product:
    """`batch` independent products of [rows, depth] by [depth, columns]."""

    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns


def product_operators(lower: LowerProduct) -> dict[str, Operator]:
    return {
        "Gemm": Operator(partial(_gemm, lower), _decline_gemm),
        "MatMul": Operator(partial(_matmul, lower), floats_only),
    }


def _decline_gemm(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) != 2:
        return "only matrices are supported"
    return floats_only(node, graph)


def _gemm(lower: LowerProduct, node: Node, lowering: Lowering) -> None:
    a = lowering.view(node.inputs[0])
    weights = lowering.graph.constants.get(node.inputs[1])
    b = lowering.view(node.inputs[1]) if weights is None else weights
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    steps = [EpilogueStep(f"{{a}} * {literal(alpha)}")] if alpha != 1 else []
    if node.input(2) and beta:
        steps.append(EpilogueStep(f"{{a}} + {{b}} * {literal(beta)}", node.inputs[2]))
    lower(
        replace(node, epilogue=(*steps, *node.epilogue)),
        lowering,
        a.transpose((1, 0)) if node.attributes.get("transA") else a,
        b.transpose((1, 0)) if node.attributes.get("transB") else b,
        lowering.output_rows(node.output, -1),
    )


def _matmul(lower: LowerProduct, node: Node, lowering: Lowering) -> None:
    a, b = lowering.view(node.inputs[0]), lowering.view(node.inputs[1])
    depth = a.shape[-1]
    if len(b.shape) == 1:
        b = lowering.reshaped(b, (depth, 1))
    if len(b.shape) == 2:  # one matrix for the whole batch, which is then just more rows
        a = lowering.reshaped(a, (a.size // depth, depth))
    elif len(a.shape) == 1:
        a = lowering.reshaped(a, (1, depth))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = lowering.reshaped(lowering.output(node.output), (*batch, a.shape[-2], b.shape[-1]))
    weights = lowering.graph.constants.get(node.inputs[1])
    packable = weights is not None and b.shape[:-2] == batch
    right = weights.reshape(b.shape) if weights is not None and packable else b
    lower(node, lowering, a.broadcast((*batch, *a.shape[-2:])), right, y)
