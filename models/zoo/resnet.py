"""ResNets as ONNX, written straight from their weights so that PyTorch is not needed."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duolane.models.spec import Tensor

Weights = Mapping[str, Tensor]  # named as in torchvision and timm

_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")


class _Graph:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def weight(self, name: str) -> str:
        values = self.weights[name].astype(np.float32)
        self.initializers.append(numpy_helper.from_array(values, name))
        return name

    def node(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def conv_norm(self, x: str, conv: str, norm: str, stride: int) -> str:
        size = self.weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.node("Conv", conv, x, self.weight(f"{conv}.weight"), **window)
        statistics = (self.weight(f"{norm}.{part}") for part in _BATCH_NORM)
        return self.node("BatchNormalization", norm, x, *statistics)

    def block(self, x: str, name: str, stride: int) -> str:
        is_bottleneck = f"{name}.conv3.weight" in self.weights
        y = x
        for i, step in enumerate((1, stride, 1) if is_bottleneck else (stride, 1), start=1):
            if i > 1:
                y = self.node("Relu", f"{name}.act{i - 1}", y)
            y = self.conv_norm(y, f"{name}.conv{i}", f"{name}.bn{i}", step)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.node("Relu", f"{name}.act", self.node("Add", f"{name}.add", y, x))


def resnet(weights: Weights, side: int = 224) -> onnx.ModelProto:
    """The network that `weights` belong to: its depth and kind of block follow from their names."""
    graph = _Graph(weights)
    x = graph.node("Relu", "act1", graph.conv_norm("input", "conv1", "bn1", stride=2))
    x = graph.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for index in count():
            name = f"layer{stage}.{index}"
            if f"{name}.conv1.weight" not in weights:
                break
            x = graph.block(x, name, stride=2 if stage > 1 and index == 0 else 1)
    x = graph.node("Flatten", "flatten", graph.node("GlobalAveragePool", "pool", x))
    graph.node("Gemm", "logits", x, graph.weight("fc.weight"), graph.weight("fc.bias"), transB=1)

    classes = len(weights["fc.bias"])
    inputs = [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["N", 3, side, side])]
    outputs = [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["N", classes])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "resnet", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )


def untrained_weights(widths: Sequence[int], classes: int, seed: int = 0) -> Weights:
    """Seeded weights for a ResNet with one basic block for each of up to four `widths`."""
    random = np.random.default_rng(seed)
    weights: dict[str, Tensor] = {}

    def add(conv: str, norm: str, inputs: int, outputs: int, size: int) -> None:
        spread = (inputs * size * size) ** -0.5
        weights[f"{conv}.weight"] = random.normal(0, spread, (outputs, inputs, size, size))
        for part, mean in zip(_BATCH_NORM, (1, 0, 0, 1), strict=True):
            weights[f"{norm}.{part}"] = random.normal(mean, 0.1, outputs)

    add("conv1", "bn1", 3, widths[0], 7)
    for stage, (inputs, outputs) in enumerate(zip([widths[0], *widths], widths, strict=False), 1):
        name = f"layer{stage}.0"
        add(f"{name}.conv1", f"{name}.bn1", inputs, outputs, 3)
        add(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3)
        if stage > 1:
            add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1)
    weights["fc.weight"] = random.normal(0, widths[-1] ** -0.5, (classes, widths[-1]))
    weights["fc.bias"] = np.zeros(classes)
    return weights
