"""Where the tiles lie in each tensor. Plain data, so that a worker need not import the tiler."""

from dataclasses import dataclass

from duolane.models.spec import Shape


@dataclass(frozen=True, slots=True)
class Cut:
    """Where the tiles lie along one axis of a tensor."""

    axis: int
    starts: tuple[int, ...]
    halo: int  # leading elements that come out wrong in every tile but the first


@dataclass(frozen=True, slots=True)
class TiledTensor:
    """A tensor that is computed or read one tile at a time."""

    shape: Shape
    cuts: tuple[Cut | None, ...]  # for each axis of the tiling; None where all tiles are alike


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a plan for one tile serves an image that is too large for the device."""

    counts: tuple[int, ...]  # tiles along each axis that is cut
    tensors: dict[str, TiledTensor]  # by port
    outputs: tuple[str, ...]  # the model's own
    has_rest: bool  # whether a second plan then runs on what the tiles put together
    other_bytes: int  # that plan's arena, and the intermediates that are kept on the host
