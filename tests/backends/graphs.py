"""Small ONNX models for tests, written one node at a time."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import Graph
from duolane.models.spec import Shapes, Tensor


class Net:
    """Many cases fit in one net, each with its own inputs, and then compile as one program."""

    def __init__(self, opset: int = 17) -> None:
        self.feeds: dict[str, Tensor] = {}
        self._opset = opset
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, *shape: int) -> str:
        return self.feed(self._random.standard_normal(shape, np.float32))

    def feed(self, value: Tensor, name: str | None = None) -> str:
        name = name or f"input{len(self.feeds)}"
        self.feeds[name] = value
        return name

    def weights(self, *shape: int) -> str:
        scale = np.prod(shape[1:]) ** -0.5
        return self.constant(self._random.normal(0, scale, shape).astype(np.float32))

    def constant(self, value: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{op}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def add_several(self, op: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        names = [f"{op}{len(self._nodes)}.{number}" for number in range(outputs)]
        self._nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    def scalar(self, value: float) -> str:
        return self.constant(np.float32(value))

    def batch_norm(self, x: str, channels: int) -> str:
        variance = self.constant(self._random.uniform(0.5, 2, channels).astype(np.float32))
        others = (self.weights(channels) for _ in range(3))
        return self.add("BatchNormalization", x, *others, variance)

    @property
    def shapes(self) -> Shapes:
        return {name: value.shape for name, value in self.feeds.items()}

    def model(self, *outputs: str) -> onnx.ModelProto:
        """Without `outputs`, those are all the tensors that nothing reads."""
        read = {name for node in self._nodes for name in node.input}
        ends = [name for node in self._nodes for name in node.output if name not in read]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for name, v in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs or ends]
        graph = helper.make_graph(self._nodes, "test", inputs, results, self._constants)
        opsets = [helper.make_opsetid("", self._opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def graph(self, *outputs: str) -> Graph:
        return import_model(self.model(*outputs), self.shapes)
