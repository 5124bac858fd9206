"""What the compiler hands to the runtime and to the cycle model."""

from collections.abc import Mapping

from msgspec import Struct, structs

from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Instruction, MapView
from duolane.models.spec import Shape


class InstructionInfo(Struct, frozen=True):
    """The layer that an instruction belongs to, for listings and estimates."""

    layer: str
    products: int = 0  # the multiply-adds that the layer asks of it, without those of idle cells


class Program(Struct, frozen=True):
    """Instructions and weights. Each image has a frame of card memory, for ports and spills."""

    design: Design
    images: int
    stream: tuple[Instruction, ...]  # one image's after another's
    steps: tuple[InstructionInfo, ...]  # for each of one image's instructions
    inputs: dict[str, MapView]  # in the first frame
    outputs: dict[str, MapView]
    frame_bytes: int
    chip_bytes: int  # how much of the on-chip memory it uses
    weights: bytes
    engines: int = 1  # in the ring, if this is the program of one of several

    def relabelled(self, names: Mapping[str, str]) -> "Program":
        steps = (
            InstructionInfo(names.get(step.layer, step.layer), step.products) for step in self.steps
        )
        return structs.replace(self, steps=tuple(steps))


class Edge(Struct, frozen=True):
    """One of the model's tensors, channels first, and the feature map that stands for it."""

    tensor: str
    feature_map: str
    dtype: str  # float32, uint8 or int8
    shape: Shape
    scale: float  # of a float32 tensor, which the host converts
    zero: int


class Executable(Struct, frozen=True):
    program: Program
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
