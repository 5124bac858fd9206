"""A convolution as its algorithms see it."""

from dataclasses import astuple, dataclass
from typing import Protocol

from duolane.backends.opencl.compiler.epilogue import Epilogue
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.compiler.window import Window
from duolane.models.spec import Tensor


@dataclass(frozen=True, slots=True)
class Convolution:
    image: View  # [batch, channel, ...], in any layout
    weights: Tensor  # [output, input within the group, height, width]
    window: Window
    groups: int
    epilogue: Epilogue
    y: View  # [pixel, output]

    @property
    def inputs(self) -> int:
        """Channels in each group, as is `outputs`."""
        return int(self.weights.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape[0]) // self.groups

    @property
    def signature(self) -> str:
        return f"Conv {self.groups}x{self.inputs}->{self.outputs} {astuple(self.window)}"


class Algorithm(Protocol):
    """A frozen dataclass, whose `repr` names it in the tuner's cache."""

    def lower(self, layer: Convolution, lowering: Lowering) -> None: ...
