"""How a matrix product is cut into blocks, one for each work-group. See kernels/gpu/product.cl."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from duolane.backends.graph.arena import Rows
from duolane.backends.opencl.compiler.lowering import GROUP_ITEMS, Grid
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.plan import Extent, Target

# An item's rows and quads of columns, and the most slices that go with them. A small layer should
# take few registers, as all the layers in its launch get as many.
_REGISTER_TILES = {(8, 2): 1, (8, 1): 2, (4, 1): 16}
_MOST_LOCAL_BYTES = 32 << 10  # so that several groups share a compute unit
_MOST_FETCHED = 16  # words that an item holds in registers for the next step
_RESULTS_EACH = 16  # that an item passes through local memory at a time
_OPTIONS = 6
# Rough costs in an item's instructions, which only set the order in which the tuner tries blocks.
_LOCAL_LOAD, _FETCH, _STORE, _WAIT = 6, 14, 20, 150


@dataclass(frozen=True, slots=True)
class Block:
    """`slices` sets of `down` x `across` items, each with `rows_each` x 4 `quads_each` sums."""

    slices: int
    down: int
    across: int
    rows_each: int
    quads_each: int
    step: int  # how much of the depth lies in local memory at a time

    @property
    def items(self) -> int:
        return self.slices * self.down * self.across

    @property
    def rows(self) -> int:
        return self.down * self.rows_each

    @property
    def columns(self) -> int:
        return self.across * self.quads_each * 4

    @property
    def fetched(self) -> int:
        return -(-(self.rows + self.columns) * self.step // self.items)

    @property
    def local_words(self) -> int:
        tiles = self.rows * (self.step + 4) + self.step * (self.columns + 4)
        return max(tiles, self.items * _RESULTS_EACH)

    def count(self, product: Product) -> int:
        return product.batch * -(-product.rows // self.rows) * -(-product.columns // self.columns)

    def grid(self, product: Product, rows: Rows | None, rows_first: bool) -> Grid:
        """The run-time `rows` are the product's if it has them first, and otherwise its batch's."""
        extent: Extent | Rows | None = rows
        if rows and rows_first:
            times = product.batch * -(-product.columns // self.columns) * self.items
            extent = Extent(rows.kind, product.rows // rows.capacity, self.rows, times)
        return Grid((self.count(product) * self.items,), (self.items,), extent)

    def constants(self, product: Product) -> dict[str, int]:
        return {
            "PRODUCTS": product.batch,
            "ROWS": product.rows,
            "DEPTH": product.depth,
            "COLUMNS": product.columns,
            "SLICES": self.slices,
            "DOWN": self.down,
            "ACROSS": self.across,
            "ROWS_EACH": self.rows_each,
            "QUADS_EACH": self.quads_each,
            "ROWS_AT_ONCE": _RESULTS_EACH // (4 * self.quads_each),
            "STEP": self.step,
            "SHARED": self.local_words,
        }


def run_along(view: View, axis: int, length: int) -> int:
    """4 if every `length` elements along `axis` can be loaded as aligned vectors of four, or 1."""
    axis %= len(view.shape)
    others = (n for i, n in enumerate(view.strides) if i != axis and view.shape[i] > 1)
    is_aligned = not any(n % 4 for n in (length, view.offset, *others))
    return 4 if view.strides[axis] == 1 and is_aligned else 1


def group_sizes(target: Target) -> list[int]:
    """From the largest down. A smaller group needs less local memory."""
    largest = target.group_of(GROUP_ITEMS)
    return [largest >> shift for shift in range(largest.bit_length())]


def local_words(target: Target) -> int:
    return min(target.local_bytes, _MOST_LOCAL_BYTES) // 4


def best_blocks(product: Product, target: Target) -> list[Block]:
    """The likeliest blocks that the device has room for, each of another size. Best first."""

    def cost(block: Block) -> int:
        sums = block.rows_each * block.quads_each * 4
        loads = block.rows_each / 4 + block.quads_each
        step = block.step / block.slices * (sums + _LOCAL_LOAD * loads) + _FETCH * block.fetched
        steps = -(-product.depth // block.step)
        finish = sums * (1 + _STORE / block.slices)
        # A compute unit takes its groups in turn. Those that it has registers for wait together.
        turns = -(-block.count(product) // target.threads)
        waits = -(-turns // (1 if block.quads_each > 1 else 2))
        return int(turns * (steps * step + finish) + waits * (steps + 2) * _WAIT)

    blocks = next(filter(None, ([*_blocks(items, target)] for items in group_sizes(target))))
    best: dict[tuple[int, int], Block] = {}
    for block in sorted(blocks, key=cost):
        best.setdefault((block.rows, block.columns), block)
    return [*best.values()][:_OPTIONS]


def _blocks(items: int, target: Target) -> Iterator[Block]:
    choices = combinations((1, 2, 4, 8, 16), (16, 8, 4), _REGISTER_TILES, (16, 8, 4))
    for slices, wanted, tile, deep in choices:
        across = min(items, wanted)
        if slices <= _REGISTER_TILES[tile] and (down := items // (slices * across)):
            block = Block(slices, down, across, *tile, slices * deep)
            is_least = (slices, tile, deep) == (1, (4, 1), 4)
            if block.local_words <= local_words(target) and (
                block.fetched <= _MOST_FETCHED or is_least
            ):
                yield block
