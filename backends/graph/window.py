"""The geometry of a sliding window, shared by convolution and pooling."""

from dataclasses import dataclass, replace

from duolane.backends.graph.ir import Graph, Node
from duolane.models.spec import Shape


@dataclass(frozen=True, slots=True)
class Axis:
    """Tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    size: int = 1
    out: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How much of the padded input the windows cover."""
        return (self.out - 1) * self.stride + self.span

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.reach - self.before > self.size


@dataclass(frozen=True, slots=True)
class Window:
    """Always two-dimensional: a 1-D window has a height of one."""

    batch: int
    y: Axis
    x: Axis

    @property
    def pixels(self) -> int:
        """In the output, over the whole batch."""
        return self.batch * self.y.out * self.x.out

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def constants(self) -> dict[str, int]:
        """For a kernel's source."""
        constants = {"BATCH": self.batch}
        for suffix, axis in (("H", self.y), ("W", self.x)):
            constants |= {
                f"IN_{suffix}": axis.size,
                f"OUT_{suffix}": axis.out,
                f"KERNEL_{suffix}": axis.kernel,
                f"STRIDE_{suffix}": axis.stride,
                f"DILATION_{suffix}": axis.dilation,
                f"PAD_{suffix}": axis.before,
            }
        return constants


def transposed_window_of(node: Node, graph: Graph, kernel: Shape) -> Window:
    """Here, tap `k` of input `i` adds to output `i * stride + k * dilation - before`."""
    window = window_of(node, graph, kernel)
    mode = node.attributes.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME") and "output_shape" not in node.attributes:
        return window
    axes = []
    extras = (0, 0, *node.attributes.get("output_padding", ()))[-2:]
    for axis, extra in zip((window.y, window.x), extras, strict=True):
        total = max(0, (axis.size - 1) * axis.stride + axis.span + extra - axis.out)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        axes.append(replace(axis, before=before, after=total - before))
    return Window(window.batch, *axes)


def window_of(node: Node, graph: Graph, kernel: Shape) -> Window:
    batch, _, *sizes = graph.shape(node.inputs[0])
    outs, rank = graph.shape(node.output)[2:], len(sizes)
    strides = node.attributes.get("strides", (1,) * rank)
    dilations = node.attributes.get("dilations", (1,) * rank)
    mode = node.attributes.get("auto_pad", "NOTSET")
    pads = node.attributes.get("pads") if mode == "NOTSET" else None
    axes = [Axis()] * (2 - rank)
    for i in range(rank):
        geometry = (sizes[i], outs[i], kernel[i], strides[i], dilations[i])
        before, after = (pads[i], pads[rank + i]) if pads else (0, 0)
        if mode.startswith("SAME"):
            total = max(0, Axis(*geometry).reach - sizes[i])
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        axes.append(Axis(*geometry, before, after))
    return Window(batch, *axes)
