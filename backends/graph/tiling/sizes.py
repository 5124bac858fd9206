"""The sizes of picture that a plan for one size serves exactly, by running on overlapping tiles.

Plain data, so that a server need not import onnx. Lengths are counted in *units*: the network's
total stride along a side, by which a picture may grow and a tile may move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from duolane.backends.graph.tiling.layout import Cut, TiledTensor, Tiling
from duolane.models.errors import BadInput
from duolane.models.spec import Shape, Shapes


@dataclass(frozen=True, slots=True)
class Stretch:
    """How one tensor follows a side of the picture."""

    axis: int
    per_unit: int  # elements
    halo: int  # leading elements that come out wrong in every tile but the first


@dataclass(frozen=True, slots=True)
class Side:
    """The height or the width."""

    tensors: dict[str, Stretch]  # those that grow with it
    step_units: int  # from one tile to the next
    most_units: int  # by which a picture may be larger than the tile

    def starts(self, growth: int) -> tuple[int, ...]:
        """The last tile is pushed back to end at the picture's edge."""
        return (*range(0, growth, self.step_units), growth)

    def cut(self, name: str, growth: int) -> Cut | None:
        if not (own := self.tensors.get(name)):
            return None
        return Cut(own.axis, tuple(start * own.per_unit for start in self.starts(growth)), own.halo)


@dataclass(frozen=True, slots=True)
class PictureSizes:
    picture: str  # the largest input
    inputs: dict[str, Shape]  # of the tile
    outputs: dict[str, Shape]
    sides: tuple[Side, ...]

    def accepts(self, shapes: Shapes) -> bool:
        return self._growth(shapes) is not None

    def cost(self, shapes: Shapes) -> int:
        """The number of tile runs. Raises BadInput for shapes that are not accepted."""
        return prod(self.tiling(shapes).counts)

    def tiling(self, shapes: Shapes) -> Tiling:
        """Raises BadInput for shapes that are not accepted."""
        if (growth := self._growth(shapes)) is None:
            step = tuple(side.tensors[self.picture].per_unit for side in self.sides)
            largest = self.grown(self.inputs, [side.most_units for side in self.sides])
            raise BadInput(
                f"This plan needs inputs from {self.inputs} to {largest}, with the sides of "
                f"{self.picture!r} in steps of {step}."
            )
        sides = list(zip(self.sides, growth, strict=True))
        tensors = {
            name: TiledTensor(shape, tuple(side.cut(name, units) for side, units in sides))
            for name, shape in self.grown(self.inputs | self.outputs, growth).items()
        }
        counts = tuple(len(side.starts(units)) for side, units in sides)
        return Tiling(counts, tensors, tuple(self.outputs), has_rest=False, other_bytes=0)

    def grown(self, shapes: Shapes, growth: Sequence[int]) -> Shapes:
        """What shapes of the tile become when each side is longer by its `growth` in units."""
        grown = {name: list(shape) for name, shape in shapes.items()}
        for side, units in zip(self.sides, growth, strict=True):
            for name in grown.keys() & side.tensors:
                grown[name][side.tensors[name].axis] += units * side.tensors[name].per_unit
        return {name: tuple(shape) for name, shape in grown.items()}

    def _growth(self, shapes: Shapes) -> list[int] | None:
        given, tile = shapes.get(self.picture, ()), self.inputs[self.picture]
        if len(given) != len(tile):
            return None
        stretches = (side.tensors[self.picture] for side in self.sides)
        growth = [(given[own.axis] - tile[own.axis]) // own.per_unit for own in stretches]
        in_range = all(
            0 <= n <= side.most_units for side, n in zip(self.sides, growth, strict=True)
        )
        return growth if in_range and shapes == self.grown(self.inputs, growth) else None


def trial_shapes(sizes: PictureSizes) -> list[Shapes]:
    """Two sizes to check at load: one of whole steps, and one whose last tiles are pushed back."""
    steps = [side.step_units for side in sizes.sides]
    # Three tiles along the last side, so that one of them is cut at both ends.
    uneven = [*(1 for _ in steps[:-1]), steps[-1] + 1]
    return [sizes.grown(sizes.inputs, growth) for growth in (steps, uneven)]
