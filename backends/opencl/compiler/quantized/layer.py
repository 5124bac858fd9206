"""A quantized layer as its kernels see it. A QGemm is a 1x1 convolution of one line of pixels."""

from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

import numpy as np

from duolane.backends.graph.ir import HALF, Node
from duolane.backends.graph.window import Axis, Window, window_of
from duolane.backends.opencl.compiler.coding import Coding
from duolane.backends.opencl.compiler.epilogue import Epilogue, lower_epilogue
from duolane.backends.opencl.compiler.lowering import Grid, Lowering
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.compiler.view import View
from duolane.models.spec import Tensor


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    image: View  # [batch, channel, height, width] of bytes or halves, in any layout
    zero: int  # the byte that stands for 0, and so for padding
    weights: Tensor  # [output, input within the group, height, width]
    window: Window
    groups: int
    epilogue: Epilogue  # on the sum as a float
    result: Coding
    y: View  # [pixel, output]

    @property
    def inputs(self) -> int:
        """The input channels of each group. `outputs` is also for each group."""
        return int(self.weights.shape[1])

    @property
    def outputs(self) -> int:
        return len(self.weights) // self.groups

    @property
    def in_halves(self) -> bool:
        return self.image.dtype == HALF

    @property
    def product(self) -> Product:
        window = self.window
        return Product(self.groups, window.pixels, window.taps * self.inputs, self.outputs)

    @property
    def signature(self) -> str:
        return (
            f"{self.image.dtype} {self.groups}x{self.inputs}->{self.outputs} {astuple(self.window)}"
        )

    def launch(
        self,
        template: str,
        lowering: Lowering,
        reads: dict[str, View],
        work: int | Grid,
        *,
        shift: int = 0,
        **parameters: Any,
    ) -> None:
        """Call a kernel that sums (x - `shift`) * weight, and ends with quantized/finish.cl."""
        corrected = shift != self.zero and not self.in_halves
        if corrected:
            totals = self.weights.sum((1, 2, 3), np.int32)
            reads = {**reads, "corrections": lowering.constant((shift - self.zero) * totals)}
        lowering.launch(
            template,
            {**reads, **self.epilogue.reads},
            {"y": self.y},
            work,
            epilogue=self.epilogue,
            result=self.result,
            corrected=corrected,
            halves=self.in_halves,
            Y_ROW=self.y.strides[0],
            **{"flops": self.product.flops, **parameters},
        )


class QuantizedAlgorithm(Protocol):
    """One way to compute a layer. A frozen dataclass, whose `repr` the tuner stores."""

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None: ...


def layer_of(node: Node, lowering: Lowering) -> QuantizedLayer:
    graph, x = lowering.graph, lowering.view(node.inputs[0])
    weights, scales, bias = (graph.constants[name] for name in node.inputs[1:])
    source, result = graph.quantization(node.inputs[0]), graph.quantization(node.output)
    assert source
    if node.op == "QGemm":
        x = lowering.rows(x, -1).transpose((1, 0))
        window, channels = Window(1, Axis(), Axis(x.shape[1], x.shape[1])), x.shape[0]
    else:
        window, channels = window_of(node, graph, weights.shape[2:]), x.shape[1]
    if x.dtype == HALF and lowering.target.has_half_arithmetic:
        weights, scales = _without_overflow(weights, scales)
    if result and not node.epilogue:  # saves a multiplication
        scales, bias, result = scales / result.scale, bias / result.scale, replace(result, scale=1)
    rest = lower_epilogue(node, lowering)
    return QuantizedLayer(
        image=lowering.reshaped(x, (window.batch, channels, window.y.size, window.x.size)),
        zero=source.zero,
        weights=weights.reshape(*weights.shape[:2], window.y.kernel, window.x.kernel),
        window=window,
        groups=node.attributes.get("group", 1),
        epilogue=Epilogue(
            ("v = v * load(scales + column) + load(bias + column);", *rest.statements),
            {"scales": lowering.constant(scales), "bias": lowering.constant(bias), **rest.reads},
        ),
        result=Coding(result),
        y=lowering.output_rows(node.output, -1 if node.op == "QGemm" else 1),
    )


def _without_overflow(weights: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the weights to at most 0.5, so that a sum of two float16 products cannot overflow."""
    _, exponents = np.frexp(np.abs(weights).reshape(len(weights), -1).max(axis=1))
    shifts = np.maximum(0, exponents + 1)
    return np.ldexp(weights.T, -shifts).T, np.ldexp(scales, shifts)
