"""The size of a matrix product, which both kernel families plan their tiles from."""

from dataclasses import dataclass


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
