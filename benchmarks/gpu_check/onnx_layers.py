"""Writes the networks as ONNX, in the operators that PyTorch's exporter would use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.gpu_check.networks import NETWORKS, PLACES, WORDS, conv_spread, sample, weights


class Value(NamedTuple):
    name: str
    width: int  # its channels or features


def as_onnx(name: str, is_small: bool) -> onnx.ModelProto:
    layers, given = OnnxLayers(), sample(name, 1, is_small)
    result = NETWORKS[name](layers, *(Value(key, x.shape[1]) for key, x in given.items()), is_small)
    lengths = ["L"] if name == "encoder" else []
    inputs = [
        helper.make_tensor_value_info(
            key, helper.np_dtype_to_tensor_dtype(x.dtype), ["N", *(lengths or x.shape[1:])]
        )
        for key, x in given.items()
    ]
    layers.nodes[-1].output[0] = "output"
    shape = ["N", *lengths, result.width]
    output = helper.make_tensor_value_info("output", TensorProto.FLOAT, shape)
    graph = helper.make_graph(layers.nodes, name, inputs, [output], layers.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class OnnxLayers:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def conv(
        self, name: str, x: Value, width: int, size: int, stride: int = 1, relu: bool = True
    ) -> Value:
        kernel = weights(name, (width, x.width, size, size), conv_spread(x.width, size, relu))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        y = Value(
            self._node("Conv", x, kernel, weights(f"{name}+", (width,), 0.1), **window), width
        )
        return self.relu(y) if relu else y

    def relu(self, x: Value) -> Value:
        return self._like("Relu", x)

    def add(self, x: Value, y: Value) -> Value:
        return self._like("Add", x, y)

    def max_pool(self, x: Value, stride: int) -> Value:
        return self._like("MaxPool", x, kernel_shape=[3, 3], strides=[stride] * 2, pads=[1] * 4)

    def lrn(self, x: Value) -> Value:
        return self._like("LRN", x, size=5)

    def concat(self, *parts: Value) -> Value:
        return Value(self._node("Concat", *parts, axis=1), sum(part.width for part in parts))

    def mean_pool(self, x: Value) -> Value:
        return self._like("Flatten", self._like("GlobalAveragePool", x))

    def dense(self, name: str, x: Value, width: int) -> Value:
        product = self._node("MatMul", x, weights(name, (width, x.width), x.width**-0.5).T)
        return Value(self._node("Add", product, weights(f"{name}+", (width,), 0.1)), width)

    def embed(self, ids: Value, width: int) -> Value:
        length = self._node("Shape", ids, start=1)
        places = self._node("Slice", weights("places", (PLACES, width), 1), [0], length, [0])
        words = self._node("Gather", weights("words", (WORDS, width), 1), ids)
        return Value(self._node("Add", words, places), width)

    def hiding(self, mask: Value) -> str:
        unseen = self._node("Sub", np.float32(1), self._node("Cast", mask, to=TensorProto.FLOAT))
        return self._node("Mul", self._node("Unsqueeze", unseen, [1, 2]), np.finfo(np.float32).min)

    def attention(self, q: Value, k: Value, v: Value, bias: str, heads: int) -> Value:
        def by_head(x: Value, order: Sequence[int]) -> str:
            split = self._node("Reshape", x, [0, 0, heads, x.width // heads])
            return self._node("Transpose", split, perm=order)

        scores = self._node("MatMul", by_head(q, (0, 2, 1, 3)), by_head(k, (0, 2, 3, 1)))
        scaled = self._node("Mul", scores, np.float32((q.width // heads) ** -0.5))
        shares = self._node("Softmax", self._node("Add", scaled, bias), axis=-1)
        mixed = self._node("MatMul", shares, by_head(v, (0, 2, 1, 3)))
        by_token = self._node("Transpose", mixed, perm=(0, 2, 1, 3))
        return Value(self._node("Reshape", by_token, [0, 0, q.width]), q.width)

    def gelu(self, x: Value) -> Value:
        bent = self._node("Erf", self._node("Div", x, np.float32(2**0.5)))
        doubled = self._like("Mul", x, self._node("Add", bent, np.float32(1)))
        return self._like("Mul", doubled, np.float32(0.5))

    def norm(self, name: str, x: Value) -> Value:
        gain, shift = weights(name, (x.width,), 0.1, 1), weights(f"{name}+", (x.width,), 0.1)
        return self._like("LayerNormalization", x, gain, shift)

    def _like(self, op: str, x: Value, *others: Any, **attributes: Any) -> Value:
        return Value(self._node(op, x, *others, **attributes), x.width)

    def _node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Each input is a Value, a tensor's name, or a constant."""
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, map(self._name, inputs), [name], name, **attributes))
        return name

    def _name(self, given: Any) -> str:
        if isinstance(given, Value | str):
            return given.name if isinstance(given, Value) else given
        self.constants.append(numpy_helper.from_array(np.array(given), f"c{len(self.constants)}"))
        return self.constants[-1].name
