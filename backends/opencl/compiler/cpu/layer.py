"""A convolution as its algorithms see it."""

from dataclasses import astuple, dataclass
from typing import Protocol

from duolane.backends.opencl.compiler.epilogue import Epilogue
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.compiler.window import Window
from duolane.models.spec import Tensor


@dataclass(frozen=True, slots=True)
class Scatter:
    first: int
    strides: tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class Convolution:
    image: View  # [batch, channel, ...], in any layout
    weights: Tensor  # [output, input within the group, height, width]
    window: Window
    groups: int
    epilogue: Epilogue
    y: View  # [pixel, output]
    # Where in `y` the pixels go, as [batch, height, width], if they are only some of its rows.
    scatter: Scatter | None = None

    @property
    def inputs(self) -> int:
        """Channels in each group, as is `outputs`."""
        return int(self.weights.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape[0]) // self.groups

    @property
    def signature(self) -> str:
        kind = "Scattered" if self.scatter else "Conv"
        return f"{kind} {self.groups}x{self.inputs}->{self.outputs} {astuple(self.window)}"


class Algorithm(Protocol):
    """A frozen dataclass, whose `repr` names it in the tuner's cache."""

    def lower(self, layer: Convolution, lowering: Lowering) -> None: ...
