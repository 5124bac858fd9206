"""Gemm and MatMul."""

from math import prod

from duolane.backends.graph.ir import Node
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.compiler.cpu.tiling import (
    Tile,
    best_tiles,
    pack,
    schedule,
    schedule_packed,
)
from duolane.backends.opencl.compiler.epilogue import Epilogue, lower_epilogue
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.products import Product, product_operators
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
    if y.buffer.rows and not batch and not isinstance(b, View):
        _multiply_packed(lowering, a, w, y, tile, epilogue)
        return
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


def _multiply_packed(
    lowering: Lowering, a: View, w: View, y: View, tile: Tile, epilogue: Epilogue
) -> None:
    assert y.buffer.rows
    product = Product(1, a.shape[0], a.shape[1], y.shape[1])
    items, constants = schedule_packed(product, tile, lowering.target, y.buffer.rows)
    lowering.launch(
        "cpu/packed_matmul.cl",
        {"a": a, "w": w, "counts": lowering.view(COUNTS), **epilogue.reads},
        {"y": y},
        items,
        flops=product.flops,
        epilogue=epilogue,
        heights=tile.heights,
        **constants,
        DEPTH=product.depth,
        A_ROW=a.strides[0],
        A_DEPTH=a.strides[1],
        Y_ROW=y.strides[0],
    )


def _lower_product(node: Node, lowering: Lowering, a: View, b: View | Tensor, y: View) -> None:
    if isinstance(b, View) and b.strides[-1] != 1 and b.shape[-1] > 1:
        b = lowering.row_major(b)
    if isinstance(b, View):
        b = b.broadcast((*a.shape[:-2], *b.shape[-2:]))
    product = Product(prod(a.shape[:-2]), a.shape[-2], a.shape[-1], b.shape[-1])
    signature = f"{product} packed={not isinstance(b, View)}"
    tile = lowering.choose(signature, best_tiles(product, lowering.target, max_rows=16)[:4])
    multiply(lowering, a, b, y, tile, lower_epilogue(node, lowering))


OPERATORS = product_operators(_lower_product)
