"""QConv and QGemm, on bytes or halves, for both families of devices. See docs/engine.md."""

from collections.abc import Mapping

from duolane.backends.graph.ir import Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator
from duolane.backends.opencl.compiler.quantized import depthwise, direct, gpu, stem, winograd
from duolane.backends.opencl.compiler.quantized.layer import (
    QuantizedAlgorithm,
    QuantizedLayer,
    layer_of,
)
from duolane.backends.opencl.plan import Target


def options(layer: QuantizedLayer, target: Target) -> list[QuantizedAlgorithm]:
    if special := depthwise.options(layer):
        return special
    if target.family == "gpu":
        return gpu.options(layer, target)
    return [
        *stem.options(layer, target),
        *winograd.options(layer, target),
        *direct.options(layer, target),
    ]


def _lower(node: Node, lowering: Lowering) -> None:
    layer = layer_of(node, lowering)
    lowering.choose(layer.signature, options(layer, lowering.target)).lower(layer, lowering)


OPERATORS: Mapping[str, Operator] = dict.fromkeys(("QConv", "QGemm"), Operator(_lower))
