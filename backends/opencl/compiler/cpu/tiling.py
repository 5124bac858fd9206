"""How a matrix product is cut up for a processor's registers, caches and threads.

A *tile* is the block of the result that stays in registers while the depth is summed over. A
*panel* is the strip of the weights that one tile reads. A work-item takes some panels, and runs
each over some tiles.
"""

from dataclasses import dataclass

import numpy as np

from duolane.backends.graph.arena import Rows
from duolane.backends.opencl.compiler.lowering import Grid
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Extent, Target
from duolane.models.spec import Tensor

STACK_BYTES = 256 << 10  # what one work-item may keep in private arrays
_CACHED_BYTES = 256 << 10  # what can be counted on to stay in a core's second-level cache
_MAX_ROWS = 14  # in a convolution, each row of a tile needs an address register
_MAX_VECTORS = 8
_BLOCK_TILES = 20
ROOM_ROWS = 8  # a packed plan never uses its last rows, so that a tile may read on into them
_ITEMS_PER_THREAD = 32  # so that one slow thread does not hold up the rest for long


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    vectors: int

    @property
    def heights(self) -> list[int]:
        """Its own, and those of the lower tiles that take the last rows. Each is compiled."""
        return sorted({ceil_div(self.rows * thirds, 3) for thirds in (1, 2, 3)}, reverse=True)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def best_tiles(product: Product, target: Target, max_rows: int = _MAX_ROWS) -> list[Tile]:
    """The best tile of each width, the most promising first."""
    vectors = ceil_div(product.columns, target.lanes)
    # With 16 registers one must be kept for the broadcast; with 32 it is folded into the multiply.
    usable = target.registers - (target.registers <= 16)

    def cost(tile: Tile) -> float:
        multiplies, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        step = max(multiplies, loads, 8) + 0.08 * tile.rows + 0.2 * tile.vectors
        return ceil_div(product.rows, tile.rows) * ceil_div(vectors, tile.vectors) * step

    best = []
    for width in range(1, min(vectors, _MAX_VECTORS) + 1):
        tallest = min(product.rows, max_rows, usable // width - 1)
        if tallest:
            best.append(min((Tile(rows, width) for rows in range(1, tallest + 1)), key=cost))
    return sorted(best, key=cost)


def schedule(product: Product, tile: Tile, target: Target) -> tuple[int, dict[str, int]]:
    """The number of work-items, and the constants that tell each its share."""
    tiles = ceil_div(product.rows, tile.rows)
    panels = ceil_div(product.columns, tile.vectors * target.lanes)
    wanted = ceil_div(target.threads * _ITEMS_PER_THREAD, product.batch)
    # Threads divide the larger side between them, and each reads all of the smaller.
    tall = product.rows >= product.columns
    if tall:
        cached_tiles = max(1, 2 * _CACHED_BYTES // (4 * product.depth * tile.rows))
        tiles_each, panels_each = min(cached_tiles, ceil_div(tiles, wanted)), panels
    else:
        tiles_each = ceil_div(tiles, ceil_div(wanted, panels))
        panels_each = _even_share(panels, wanted)
    tiles_each = ceil_div(tiles, ceil_div(tiles, tiles_each))
    items = product.batch * ceil_div(tiles, tiles_each) * ceil_div(panels, panels_each)
    return items, {
        "ROWS": product.rows,
        "COLUMNS": product.columns,
        "TILE_ROWS": tile.rows,
        "TILE_VECTORS": tile.vectors,
        "TILES": tiles,
        "PANELS": panels,
        "TILES_EACH": tiles_each,
        "PANELS_EACH": panels_each,
        # How many tiles a thread runs over one panel before it needs the next.
        "TILES_IN_A_ROW": tiles_each if tall else tiles,
        # With weights that all stay in cache, whole rows are better written one after another.
        "ROWS_FIRST": tall and 4 * product.batch * product.depth * product.columns <= _CACHED_BYTES,
    }


def schedule_packed(
    product: Product, tile: Tile, target: Target, rows: Rows
) -> tuple[Grid, dict[str, int]]:
    """As `schedule`, for rows counted at run time. See kernels/cpu/packed_tile.cl."""
    panels = ceil_div(product.columns, tile.vectors * target.lanes)
    extent = Extent(rows.kind, product.rows // rows.capacity, _BLOCK_TILES * tile.rows, panels)
    return (
        Grid((extent.items(rows.capacity),), extent=extent),
        {
            "COUNT": extent.kind,
            "ROWS_EACH": extent.each,
            "BLOCK_ROWS": extent.per,
            "COLUMNS": product.columns,
            "TILE_ROWS": tile.rows,
            "TILE_VECTORS": tile.vectors,
            "PANELS": panels,
        },
    )


def _even_share(count: int, parts: int) -> int:
    """The largest share that divides `count` into at least `parts`, or else one."""
    return max((n for n in range(1, count // parts + 1) if count % n == 0), default=1)


def pack(weights: Tensor, tile: Tile, target: Target) -> Tensor:
    """[batch, depth, columns] to [batch, panel, depth, column], filled up with zeros."""
    batch, depth, columns = weights.shape
    width = tile.vectors * target.lanes
    if columns % width:
        weights = np.pad(weights, ((0, 0), (0, 0), (0, -columns % width)))
    return weights.reshape(batch, depth, -1, width).transpose(0, 2, 1, 3)
