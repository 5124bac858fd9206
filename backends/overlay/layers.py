"""A network as the overlay computes it: integers only, one image, channels last."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from duolane.backends.overlay.isa import Clamp, Reduction, Sweep, Term
from duolane.models.spec import Tensor

MapShape: TypeAlias = tuple[int, int, int]  # height, width, channels


@dataclass(frozen=True, slots=True, eq=False)
class ConvLayer:
    """`(sum((q - zero) * weights) + biases) * multipliers / 2**shifts`, for each output channel."""

    sources: tuple[str]
    target: str
    y: Sweep
    x: Sweep
    zero: int
    weights: Tensor  # int8 [outputs, inputs of a group, height, width]
    biases: Tensor
    multipliers: Tensor
    shifts: Tensor
    clamp: Clamp


@dataclass(frozen=True, slots=True)
class PoolLayer:
    """Max or mean pooling. For a mean, the multiplier is divided by the count, rounding down."""

    sources: tuple[str]
    target: str
    y: Sweep
    x: Sweep
    reduction: Reduction
    term: Term
    shift: int
    clamp: Clamp


@dataclass(frozen=True, slots=True)
class SumLayer:
    """The sum of one or two terms, over `2**shift`. With one it rescales, clamps or copies."""

    sources: tuple[str, ...]
    target: str
    terms: tuple[Term, ...]
    shift: int
    clamp: Clamp


@dataclass(frozen=True, slots=True)
class ConcatLayer:
    """Concatenation along the channels."""

    sources: tuple[str, ...]
    target: str


Layer: TypeAlias = ConvLayer | PoolLayer | SumLayer | ConcatLayer


@dataclass(frozen=True, slots=True)
class LayerList:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]  # in running order
    shapes: Mapping[str, MapShape]
    # For a map, the result of the model's own node behind it, by which host_nodes knows that node.
    labels: Mapping[str, str] = field(default_factory=dict)
