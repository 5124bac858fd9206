"""How a matrix product is cut into blocks, one for each work-group. See kernels/gpu/product.cl."""

from collections.abc import Iterator
from dataclasses import dataclass

from duolane.backends.graph.arena import Rows
from duolane.backends.opencl.compiler.lowering import Grid
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Extent, Target

_REGISTER_TILES = ((8, 8), (8, 4), (4, 4), (2, 2))
_FLOAT_BYTES = 4
# Rough ratios, which only set the order in which the tuner tries the blocks.
_LOCAL_LOAD, _GLOBAL_LOAD = 2, 16  # in multiply-adds
_BUSY_ITEMS = 128  # a smaller group leaves part of a compute unit idle


@dataclass(frozen=True, slots=True)
class Block:
    """`down` x `across` items, each of which keeps `rows_each` x `columns_each` sums."""

    down: int
    across: int
    rows_each: int
    columns_each: int
    step: int  # how much of the depth lies in local memory at a time

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return self.down * self.rows_each

    @property
    def columns(self) -> int:
        return self.across * self.columns_each

    @property
    def local_bytes(self) -> int:
        return self.step * (self.rows + 1 + self.columns + 1) * _FLOAT_BYTES

    def count(self, product: Product) -> int:
        return product.batch * -(-product.rows // self.rows) * -(-product.columns // self.columns)

    def grid(self, product: Product, rows: Rows | None = None) -> Grid:
        extent = None
        if rows and product.batch == 1:
            across = -(-product.columns // self.columns) * self.items
            extent = Extent(rows.kind, product.rows // rows.capacity, self.rows, across)
        return Grid((self.count(product) * self.items,), (self.items,), extent)

    def constants(self, product: Product) -> dict[str, int]:
        return {
            "ROWS": product.rows,
            "DEPTH": product.depth,
            "COLUMNS": product.columns,
            "DOWN": self.down,
            "ACROSS": self.across,
            "ROWS_EACH": self.rows_each,
            "COLUMNS_EACH": self.columns_each,
            "STEP": self.step,
        }


def best_blocks(product: Product, target: Target) -> list[Block]:
    """For each register tile, the likeliest block that the device has room for. Best first."""

    def cost(block: Block) -> int:
        waves = -(-block.count(product) // target.threads)
        sums, loads = block.rows_each * block.columns_each, block.rows_each + block.columns_each
        compute = max(block.items, _BUSY_ITEMS) * (sums + _LOCAL_LOAD * loads)
        return waves * (compute + _GLOBAL_LOAD * (block.rows + block.columns))

    best: dict[tuple[int, int], Block] = {}
    for block in sorted(_blocks(product, target), key=cost):
        best.setdefault((block.rows_each, block.columns_each), block)
    return list(best.values())


def _blocks(product: Product, target: Target) -> Iterator[Block]:
    steps = (16, 8, 4) if product.depth > 8 else (8, 4)
    for items in map(target.group_of, (256, 128, 64)):
        for across in (min(items, wanted) for wanted in (16, 8, 32, 4)):
            for tile in _REGISTER_TILES:
                blocks = (Block(items // across, across, *tile, step) for step in steps)
                yield from [b for b in blocks if b.local_bytes <= target.local_bytes][:1]
