"""Convolution: picks an algorithm for each layer."""

from duolane.backends.opencl.compiler.cpu import direct, winograd
from duolane.backends.opencl.compiler.cpu.layer import Algorithm, Convolution
from duolane.backends.opencl.compiler.epilogue import lower_epilogue
from duolane.backends.opencl.compiler.graph import Graph, Node
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.window import window_of


def _decline(node: Node, graph: Graph) -> str | None:
    if len(graph.shape(node.inputs[0])) not in (3, 4):
        return "only 1-D and 2-D are supported"
    if node.inputs[1] not in graph.constants:
        return "its weights are not constant"
    channels, weights = graph.shape(node.inputs[0])[1], graph.shape(node.inputs[1])
    groups, bias = node.attributes.get("group", 1), node.input(2)
    if channels != weights[1] * groups or weights[0] % groups:
        return "its weights do not match its input"
    if bias and graph.shape(bias) != weights[:1]:
        return "its bias does not match its weights"
    return floats_only(node, graph)


def _lower(node: Node, lowering: Lowering) -> None:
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
    options: list[Algorithm] = [
        *winograd.options(layer, lowering.target),
        *direct.options(layer, lowering.target),
    ]
    lowering.choose(layer.signature, options).lower(layer, lowering)


OPERATORS = {"Conv": Operator(_lower, _decline)}
