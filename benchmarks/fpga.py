"""The overlay's cycle model, configured as xDNN v3, against the figures that Xilinx published.

python -m benchmarks.fpga

Nothing is timed. Each network is compiled and estimated as `duolane fpga estimate` does it. Its
weights and ranges are made up, since only its shapes count.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.workloads import light
from duolane.backends.graph.importer import import_model
from duolane.backends.overlay.compiler.lowering import lower
from duolane.backends.overlay.compiler.partition import divide_graph
from duolane.backends.overlay.compiler.pipeline import compile_network
from duolane.backends.overlay.design import Board, Design, Schedule
from duolane.backends.overlay.estimate import estimate
from duolane.backends.overlay.layers import ConvLayer
from duolane.backends.overlay.program import Program
from duolane.models.quantize.network import Network
from duolane.models.quantize.prepare import prepared
from duolane.models.quantize.qdq import qdq_model
from duolane.models.quantize.weights import quantize_weights

Programs = Mapping[Schedule, Program]

FLOAT = onnx.TensorProto.FLOAT
XDNN = Design(rows=96, columns=32, memory_kib=9216)
SCHEDULES: Sequence[Schedule] = ("latency", "rate")
# Images a second for each engine, at batch 1, in xDNN v3's latency and throughput modes.
PUBLISHED = {"GoogLeNet v1": (803, 962), "ResNet-50": (287, 307)}
BANDWIDTHS_GBPS = range(5, 21)  # one channel of DDR4-2400 peaks at 19.2


def googlenet() -> onnx.ModelProto:
    """As in Xilinx's ml-suite: no LRN, and Caffe's pools, which round their sizes up."""
    model = light("inception_v1")
    for node in [*model.graph.node]:
        if node.op_type == "LRN":
            _bypass(model, node)
        elif node.op_type == "MaxPool" and _ints(node, "strides") == [2, 2]:
            _set(node, pads=[0, 0, 1, 1])
        elif node.op_type == "AveragePool":
            _set(node, pads=[0, 0, 0, 0])
    return model


def resnet50() -> onnx.ModelProto:
    """Caffe's, in which a block strides in its first 1x1 convolution, not in its 3x3."""
    model = light("resnet50")
    producers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type == "Conv" and _ints(node, "kernel_shape") == [3, 3]:
            first = producers[node.input[0]]
            while first.op_type != "Conv":
                first = producers[first.input[0]]
            if _ints(node, "strides") == [2, 2]:
                _set(node, strides=[1, 1])
                _set(first, strides=[2, 2])
    return model


def vgg16() -> onnx.ModelProto:
    """VGG-19 without the fourth convolution of its last three stages, and without its head."""
    model = light("vgg19")
    nodes = model.graph.node
    del nodes[max(i for i, node in enumerate(nodes) if node.op_type == "MaxPool") + 1 :]
    features = helper.make_tensor_value_info(nodes[-1].output[0], FLOAT, (1, 512, 7, 7))
    model.graph.output[0].CopyFrom(features)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    for node in convolutions[7::4]:
        (relu,) = (each for each in model.graph.node if node.output[0] in each.input)
        _bypass(model, relu)
        _bypass(model, node)
    read = {name for node in nodes for name in node.input}
    for unread in [tensor for tensor in model.graph.initializer if tensor.name not in read]:
        model.graph.initializer.remove(unread)
    return model


NETWORKS: Mapping[str, Callable[[], onnx.ModelProto]] = {
    "GoogLeNet v1": googlenet,
    "ResNet-50": resnet50,
    "VGG-16": vgg16,
    "SqueezeNet 1.1": lambda: light("squeezenet"),
    "Inception v2": lambda: light("inception_v2"),
}


def uncalibrated_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Q and DQ nodes where the quantizer puts them, but with made-up ranges, which is quick."""
    with tempfile.TemporaryDirectory() as scratch:
        floats = Network(prepared(model, Path(scratch)))
    weights = {
        name: quantize_weights(
            floats, layer, np.zeros(floats.constants[layer.node.input[1]].dims[1]), 1 / 255
        )
        for name, layer in floats.layers.items()
        if layer.node.op_type == "Conv"
    }
    return qdq_model(floats, weights, defaultdict(lambda: (0.0, 1.0)), weights)


def compiled(name: str) -> Programs:
    model = NETWORKS[name]()
    shapes = {model.graph.input[0].name: (1, 3, 224, 224)}
    divided = divide_graph(import_model(uncalibrated_int8(model), shapes), XDNN)
    (network,) = (lower(part.graph, XDNN).network for part in divided.parts if part.on_device)
    on_overlay = sum(isinstance(layer, ConvLayer) for layer in network.layers)
    assert on_overlay == sum(node.op_type == "Conv" for node in model.graph.node), divided.reasons
    return {schedule: compile_network(network, XDNN, schedule, 1) for schedule in SCHEDULES}


def errors(networks: Mapping[str, Programs], board: Board) -> Iterator[float]:
    """Of each published figure's estimate, as a share of that figure."""
    for name, programs in networks.items():
        for schedule, published in zip(SCHEDULES, PUBLISHED[name], strict=True):
            yield estimate([programs[schedule]], schedule, board).images_per_s / published - 1


def fit(networks: Mapping[str, Programs]) -> Board:
    """The bandwidth at which the worst error is least."""
    boards = (Board(bandwidth_gbps=bandwidth) for bandwidth in BANDWIDTHS_GBPS)
    return min(boards, key=lambda board: max(map(abs, errors(networks, board))))


def main() -> None:
    networks = {name: compiled(name) for name in NETWORKS}
    board = fit({name: networks[name] for name in PUBLISHED})
    print(f"Fitted: {board.bandwidth_gbps:g} GB/s. The default is {Board().bandwidth_gbps:g}.\n")
    print("| Network | Schedule | Images/s | Published | Error | Latency, ms | Array use |")
    print("|---|---|---|---|---|---|---|")
    for name, programs in networks.items():
        for schedule, published in zip(SCHEDULES, PUBLISHED.get(name, (0, 0)), strict=True):
            found = estimate([programs[schedule]], schedule, board)
            rate = found.images_per_s
            against = f"{published} | {rate / published - 1:+.1%}" if published else "|"
            figures = f"{rate:,.0f} | {against} | {found.latency_ms:.2f} | {found.array_use:.0%}"
            print(f"| {name} | {schedule} | {figures} |")
    print()
    for name in PUBLISHED:
        alone = fit({name: networks[name]})
        rest = {other: networks[other] for other in PUBLISHED if other != name}
        missed = " and ".join(f"{error:+.1%}" for error in errors(rest, alone))
        print(
            f"Fitted to {name} alone: {alone.bandwidth_gbps:g} GB/s; the other is off by {missed}."
        )


def _ints(node: onnx.NodeProto, name: str) -> list[int]:
    return next((list(each.ints) for each in node.attribute if each.name == name), [])


def _set(node: onnx.NodeProto, **attributes: list[int]) -> None:
    kept = [each for each in node.attribute if each.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in attributes.items())])


def _bypass(model: onnx.ModelProto, node: onnx.NodeProto) -> None:
    for reader in model.graph.node:
        reader.input[:] = [node.input[0] if n == node.output[0] else n for n in reader.input]
    model.graph.node.remove(node)


if __name__ == "__main__":
    main()
