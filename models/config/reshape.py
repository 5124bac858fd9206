"""The `reshape` section: a tensor has one shape for callers and another in the model."""

from math import prod
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from duolane.models.config.section import Section
from duolane.models.spec import VARIABLE, Shape

Sizes = Annotated[tuple[Annotated[int, Field(ge=VARIABLE, lt=1 << 62)], ...], Field(max_length=32)]


class Reshape(Section):
    """Triton's `reshape`, with the batch axis written out. The -1s are paired in order."""

    dims: Sizes = Field(description="The shape that callers send or get. -1 is any size.")
    shape: Sizes | None = Field(
        default=None, description="The model's own shape. Leave it out for a scalar."
    )

    @field_validator("dims", "shape")
    @classmethod
    def _refuse_zeros(cls, sizes: Shape | None) -> Shape | None:
        if 0 in (sizes or ()):
            raise ValueError("a size is 1 or more, or -1 for any")
        return sizes

    @model_validator(mode="after")
    def _hold_the_same_values(self) -> Self:
        if _fixed_runs(self.dims) != _fixed_runs(self.shape or ()):
            raise ValueError(
                "dims and shape must have as many -1s, and as many values before and after each"
            )
        return self


def _fixed_runs(sizes: Shape) -> list[int]:
    """The number of values in each run of fixed axes between the -1s."""
    cuts = [axis for axis, size in enumerate(sizes) if size == VARIABLE]
    spans = zip([-1, *cuts], [*cuts, len(sizes)], strict=True)
    return [prod(sizes[start + 1 : end]) for start, end in spans]
