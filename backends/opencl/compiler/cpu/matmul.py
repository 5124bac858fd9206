"""Gemm and MatMul."""

from dataclasses import replace
from math import prod

import numpy as np

from duolane.backends.opencl.compiler.cpu.tiling import Product, Tile, best_tiles, pack, schedule
from duolane.backends.opencl.compiler.epilogue import Epilogue, lower_epilogue
from duolane.backends.opencl.compiler.graph import Node, Step
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.source import literal
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Tensor


def multiply(
    lowering: Lowering, a: View, b: View | Tensor, y: View, tile: Tile, epilogue: Epilogue
) -> None:
    """y[..., rows, columns] = a[..., rows, depth] @ b[..., depth, columns].

    The leading axes are alike in all three. `a` may have any strides, `b` and `y` need contiguous
    rows, and `y` evenly spaced matrices. An array for `b` is packed into panels.
    """
    *batch, rows, depth = a.shape
    product = Product(prod(batch), rows, depth, y.shape[-1])
    width = tile.vectors * lowering.target.lanes
    if isinstance(b, View):
        w, panel_stride, depth_stride = b, width, b.strides[-2]
    else:
        panels = pack(b.reshape(-1, *b.shape[-2:]), tile, lowering.target)
        w = lowering.reshaped(lowering.constant(panels), (*batch, panels.shape[1], depth * width))
        panel_stride, depth_stride = depth * width, width
    items, constants = schedule(product, tile, lowering.target)
    lowering.launch(
        "cpu/matmul.cl",
        {"a": a, "w": w, **epilogue.reads},
        {"y": y},
        items,
        flops=product.flops,
        a=a,
        w=w,
        y=y,
        epilogue=epilogue,
        packed=not isinstance(b, View),
        **constants,
        DEPTH=depth,
        A_ROW=a.strides[-2],
        A_DEPTH=a.strides[-1],
        W_PANEL=panel_stride,
        W_DEPTH=depth_stride,
        Y_ROW=y.strides[-2],
    )


def _lower_product(node: Node, lowering: Lowering, a: View, b: View | Tensor, y: View) -> None:
    if isinstance(b, View) and b.strides[-1] != 1 and b.shape[-1] > 1:
        b = lowering.row_major(b)
    if isinstance(b, View):
        b = b.broadcast((*a.shape[:-2], *b.shape[-2:]))
    product = Product(prod(a.shape[:-2]), a.shape[-2], a.shape[-1], b.shape[-1])
    signature = f"{product} packed={not isinstance(b, View)}"
    tile = lowering.choose(signature, best_tiles(product, lowering.target)[:3])
    multiply(lowering, a, b, y, tile, lower_epilogue(node, lowering))


def _gemm(node: Node, lowering: Lowering) -> None:
    a = lowering.view(node.inputs[0])
    weights = lowering.graph.constants.get(node.inputs[1])
    b = lowering.view(node.inputs[1]) if weights is None else weights
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    steps = [Step(f"{{a}} * {literal(alpha)}")] if alpha != 1 else []
    if node.input(2) and beta:
        steps.append(Step(f"{{a}} + {{b}} * {literal(beta)}", node.inputs[2]))
    _lower_product(
        replace(node, epilogue=(*steps, *node.epilogue)),
        lowering,
        a.transpose((1, 0)) if node.attributes.get("transA") else a,
        b.transpose((1, 0)) if node.attributes.get("transB") else b,
        lowering.output_rows(node.output, -1),
    )


def _matmul(node: Node, lowering: Lowering) -> None:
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
    _lower_product(node, lowering, a.broadcast((*batch, *a.shape[-2:])), right, y)


OPERATORS = {"Gemm": Operator(_gemm, floats_only), "MatMul": Operator(_matmul, floats_only)}
