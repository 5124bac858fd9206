"""Conv and ConvTranspose as plain convolutions, which the CPU and GPU kernels then implement."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from itertools import product
from math import gcd
from typing import Protocol, TypeAlias

from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.window import Axis, Window, transposed_window_of, window_of
from duolane.backends.opencl.compiler.epilogue import Epilogue, lower_epilogue
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.view import View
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
        """The input channels of each group. `outputs` is also for each group."""
        return int(self.weights.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weights.shape[0]) // self.groups

    @property
    def signature(self) -> str:
        kind = "Scattered" if self.scatter else "Conv"
        return f"{kind} {self.groups}x{self.inputs}->{self.outputs} {astuple(self.window)}"


class Algorithm(Protocol):
    """One way to compute a convolution. A frozen dataclass, whose `repr` the tuner stores."""

    def lower(self, layer: Convolution, lowering: Lowering) -> None: ...


LowerLayer: TypeAlias = Callable[[Convolution, Lowering], None]


def convolution_operators(lower: LowerLayer) -> dict[str, Operator]:
    return {
        "Conv": Operator(partial(_conv, lower), _decline),
        "ConvTranspose": Operator(partial(_conv_transpose, lower), _decline),
    }


def _decline(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) not in (3, 4):
        return "only 1-D and 2-D are supported"
    if node.inputs[1] not in graph.constants:
        return "its weights are not constant"
    inputs, outputs = graph.shape(node.inputs[0])[1], graph.shape(node.output)[1]
    whole, grouped = (outputs, inputs) if node.op == "Conv" else (inputs, outputs)
    groups, bias = node.attributes.get("group", 1), node.input(2)
    weights = graph.shape(node.inputs[1])
    if groups < 1 or whole % groups or (whole, grouped) != (weights[0], weights[1] * groups):
        return "its weights do not match its input"
    if bias and graph.shape(bias) != (outputs,):
        return "its bias does not match its weights"
    return floats_only(node, graph)


def _conv(lower: LowerLayer, node: Node, lowering: Lowering) -> None:
    weights = lowering.graph.constants[node.inputs[1]]
    window = window_of(node, lowering.graph, weights.shape[2:])
    bias = lowering.view(name) if (name := node.input(2)) else None
    layer = Convolution(
        image=lowering.view(node.inputs[0]),
        weights=weights.reshape(*weights.shape[:2], window.y.kernel, window.x.kernel),
        window=window,
        groups=node.attributes.get("group", 1),
        epilogue=lower_epilogue(node, lowering, bias),
        y=lowering.output_rows(node.output, 1),
    )
    lower(layer, lowering)


def _conv_transpose(lower: LowerLayer, node: Node, lowering: Lowering) -> None:
    """Lower to one ordinary convolution for each output position modulo the stride."""
    weights, groups = lowering.graph.constants[node.inputs[1]], node.attributes.get("group", 1)
    window = transposed_window_of(node, lowering.graph, weights.shape[2:])
    down, across = window.y, window.x
    kernel = (down.kernel, across.kernel)
    by_group = weights.reshape(groups, -1, weights.shape[1], *kernel).swapaxes(1, 2)
    weights = by_group.reshape(-1, by_group.shape[2], *kernel)
    bias = lowering.view(name) if (name := node.input(2)) else None
    epilogue, y = lower_epilogue(node, lowering, bias), lowering.output_rows(node.output, 1)
    strides = (down.out * across.out, down.stride * across.out, across.stride)
    for (top, taps_y, axis_y), (left, taps_x, axis_x) in product(_phases(down), _phases(across)):
        layer = Convolution(
            image=lowering.view(node.inputs[0]),
            weights=weights[:, :, taps_y][:, :, :, taps_x],
            window=Window(window.batch, axis_y, axis_x),
            groups=groups,
            epilogue=epilogue,
            y=y,
            scatter=Scatter(top * across.out + left, strides)
            if strides[1:] != (across.out, 1)
            else None,
        )
        lower(layer, lowering)


def _phases(axis: Axis) -> Iterator[tuple[int, list[int], Axis]]:
    """For each remainder of the stride: the taps that reach it, and the window that they form."""
    dilation = axis.dilation // gcd(axis.stride, axis.dilation)
    for phase in range(min(axis.stride, axis.out)):
        lags = {k: k * axis.dilation - axis.before - phase for k in reversed(range(axis.kernel))}
        taps = [k for k, lag in lags.items() if lag % axis.stride == 0]
        out = len(range(phase, axis.out, axis.stride))
        # Outputs that no tap reaches still get the bias: their window lies wholly in the padding.
        taps, before = (taps, lags[taps[0]] // axis.stride) if taps else ([0], out)
        yield phase, taps, Axis(axis.size, out, len(taps), 1, dilation, before)
