"""Gemm and MatMul."""

from dataclasses import dataclass, replace
from math import prod

from duolane.backends.graph.arena import Rows
from duolane.backends.graph.ir import Node
from duolane.backends.opencl.compiler.epilogue import Epilogue, lower_epilogue
from duolane.backends.opencl.compiler.gpu.blocks import Block, best_blocks, run_along
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.products import Product, product_operators
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Target
from duolane.models.spec import Tensor

_FEW_ROWS = 4  # these reuse too little to pay for staging, and make too few blocks to fill a GPU


@dataclass(frozen=True, slots=True)
class Strip:
    """A group takes `across` columns of one row, and shares the depth among `down` items each."""

    down: int
    across: int

    def count(self, product: Product) -> int:
        return product.batch * product.rows * -(-product.columns // self.across)

    def grid(self, product: Product, rows: Rows | None, rows_first: bool) -> Grid:
        items = self.down * self.across
        return Grid((self.count(product) * items,), (items,), rows)

    def constants(self, product: Product) -> dict[str, int]:
        return {
            "ROWS": product.rows,
            "DEPTH": product.depth,
            "COLUMNS": product.columns,
            "DOWN": self.down,
            "ACROSS": self.across,
        }


def options(product: Product, target: Target) -> list[Strip | Block]:
    blocks = best_blocks(product, target)
    if product.rows > _FEW_ROWS:
        return [*blocks]
    items = target.group_of(256)
    is_wide = Strip(1, 32).count(product) >= target.threads
    widths = dict.fromkeys(min(items, across) for across in ((32, 8) if is_wide else (8, 32)))
    return [*(Strip(items // across, across) for across in widths), *blocks[:1]]


def multiply(lowering: Lowering, a: View, b: View | Tensor, y: View, epilogue: Epilogue) -> None:
    """y = a @ b. The operands may have any strides, but the rows of `y` are contiguous."""
    *batch, rows, depth = a.shape
    product = Product(prod(batch), rows, depth, b.shape[-1])
    w = b.broadcast((*batch, *b.shape[-2:])) if isinstance(b, View) else lowering.constant(b)
    rows_first = product.batch == 1
    counted = "rows" if rows_first else "batch"
    usual = replace(product, **{counted: lowering.usually(getattr(product, counted), y)})
    signature = f"{usual} transposed={a.strides[-1] != 1, w.strides[-1] != 1}"
    cut = lowering.choose(signature, options(usual, lowering.target))
    lowering.launch(
        "gpu/matvec.cl" if isinstance(cut, Strip) else "gpu/matmul.cl",
        {"a": a, "w": w, **epilogue.reads},
        {"y": y},
        cut.grid(product, y.buffer.rows, rows_first),
        flops=product.flops,
        a=a,
        w=w,
        y=y,
        epilogue=epilogue,
        **cut.constants(product),
        LEFT_RUN=run_along(a, -1, depth),
        RIGHT_RUN=run_along(w, -1, product.columns),
        A_ROW=a.strides[-2],
        A_DEPTH=a.strides[-1],
        W_DEPTH=w.strides[-2],
        W_COLUMN=w.strides[-1],
        Y_ROW=y.strides[-2],
    )


def _lower_product(node: Node, lowering: Lowering, a: View, b: View | Tensor, y: View) -> None:
    multiply(lowering, a, b, y, lower_epilogue(node, lowering))


OPERATORS = product_operators(_lower_product)
