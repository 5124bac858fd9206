"""Tells the shared partitioner which nodes the overlay leaves to the host, and why."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.partition import PINNED, Partition, divide, summarize
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.overlay.compiler.lowering import FLOAT_RESULT, IN_FLOAT, NO_UNIT, lower
from duolane.backends.overlay.design import Design
from duolane.models.errors import UnsupportedModel

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_CANDIDATES = {
    *(_QUANTIZE, _DEQUANTIZE, "Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"),
    *("Add", "Sum", "Relu", "Clip", "Max", "Min", "Identity", "Dropout"),
}
_TYPES = ("float32", "uint8", "int8", "bool")  # the last is for Dropout's training_mode
_HOW_TO_QUANTIZE = (
    "The overlay runs only INT8 models in QDQ form, and this one's convolutions are not. "
    "Run `duolane quantize model.onnx SAMPLES -o model.int8.onnx`, and use that file. For a model "
    "that is served, POST /models/{name}/quantize, and get the file with ?precision=int8."
)


def divide_graph(graph: Graph, design: Design, pinned: Collection[int] = ()) -> Partition:
    """Partition a graph. A node's support depends on others, so repeat until all parts lower."""
    graph = prune(graph)
    _check_precision(graph)
    nodes = {node.origins[0]: node for node in graph.nodes}
    causes = dict.fromkeys(_float_tail(graph), FLOAT_RESULT)
    causes |= {place: why for place, node in nodes.items() if (why := _obstacle(node, graph))}
    causes |= {place: PINNED for place in pinned if place in nodes}
    while True:
        causes = dict(_quantizers_after(graph, causes)) | causes
        reasons = {place: f"{nodes[place].op}: {cause}" for place, cause in causes.items()}
        if all(place in causes for place, node in nodes.items() if node.op == "Conv"):
            why = "; ".join(summarize(reasons))
            raise UnsupportedModel(f"No convolution in the model can run on the overlay. {why}.")
        divided = divide(graph, reasons)
        parts = (part.graph for part in divided.parts if part.on_device)
        declined = [each for part in parts for each in lower(part, design).declined]
        if not declined:
            return divided
        # A DequantizeLinear may have other readers, so it goes to the host only as a last resort.
        blamed = {p: why for node, why in declined for p in node.origins if p not in causes}
        blamed = {p: why for p, why in blamed.items() if nodes[p].op != _DEQUANTIZE} or blamed
        if not blamed:
            raise UnsupportedModel(
                f"The overlay cannot run {declined[0][0].output!r}: {declined[0][1]}."
            )
        causes |= blamed


def _check_precision(graph: Graph) -> None:
    convolutions = [node for node in graph.nodes if node.op.endswith(("Conv", "ConvInteger"))]
    if not convolutions:
        raise UnsupportedModel(
            "The overlay runs convolutional networks, quantized to INT8 by `duolane quantize`, "
            "and this model has no convolution."
        )
    if not any(node.op == "Conv" and node.inputs[1] in graph.quantized for node in convolutions):
        raise UnsupportedModel(_HOW_TO_QUANTIZE)


def _obstacle(node: Node, graph: Graph) -> str | None:
    if node.op not in _CANDIDATES:
        return NO_UNIT
    if not all(name in graph.types for name in (*node.reads, node.output)):
        return "a shape is not known ahead of time"
    if any(graph.types[name].dtype.name not in _TYPES for name in (*node.reads, node.output)):
        return "it is not in float32 or 8-bit integers"
    if node.op == "Conv" and node.inputs[1] not in graph.quantized:
        return IN_FLOAT
    return None


def _float_tail(graph: Graph) -> Iterator[int]:
    """The nodes after the last QuantizeLinear. On the overlay they would split earlier layers."""
    quantized = tuple(node.output for node in graph.nodes if node.op == _QUANTIZE)
    body = prune(replace(graph, outputs=quantized)).producers()
    for node in graph.nodes:
        if node.output not in body and node.op != _DEQUANTIZE:
            yield node.origins[0]


def _quantizers_after(graph: Graph, causes: dict[int, str]) -> Iterator[tuple[int, str]]:
    """QuantizeLinear nodes that follow a host node. ONNX Runtime can fuse them, so they stay."""
    producers = graph.producers()
    for node in graph.nodes:
        producer = producers.get(node.inputs[0]) if node.op == _QUANTIZE else None
        if producer and producer.origins[0] in causes:
            yield node.origins[0], "it follows a node on the host"
