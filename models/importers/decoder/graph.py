"""The parts of a decoder's graph that all families share: its ends, its weights and attention.

Inputs and outputs are named and shaped as in Optimum's exports. All arithmetic is in FP32.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duolane.models.importers.decoder.weights import Weights
from duolane.models.spec import Tensor

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"

_OPSET, _IR_VERSION = 21, 10
_ROWS, _NEW, _PAST = "batch_size", "sequence_length", "past_sequence_length"
_TOTAL = f"{_PAST} + {_NEW}"
_SMALLEST_EXTERNAL = 1 << 16  # bytes


class DecoderGraph:
    """Call it to append a node. A number or a list among the inputs becomes a constant."""

    def __init__(self, weights: Weights, data: Path | None) -> None:
        """With `data`, large weights go straight to that file."""
        self.weights, self._data = weights, data
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="duolane"
        )
        self._graph = self.model.graph
        self._graph.name = "decoder"
        self._constants: dict[str, str] = {}
        for name, length in ((IDS, _NEW), (MASK, _TOTAL), (POSITIONS, _NEW)):
            self._graph.input.append(
                helper.make_tensor_value_info(name, TensorProto.INT64, [_ROWS, length])
            )
        self._graph.output.add(name="logits")
        self._attention_bias = self._causal_bias()

    def __call__(
        self, op: str, *inputs: str | float | list[int], output: str = "", **attributes: Any
    ) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{op}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, names, [output or name], name, **attributes))
        return output or name

    def stored(self, name: str, array: Tensor) -> str:
        """An initializer, in the array's own type."""
        tensor = numpy_helper.from_array(array, name)
        if self._data and array.nbytes >= _SMALLEST_EXTERNAL:
            with self._data.open("ab") as file:
                place = (self._data.name, file.tell(), file.write(tensor.raw_data))
            onnx.external_data_helper.set_external_data(tensor, *place)
            tensor.ClearField("raw_data")
        self._graph.initializer.append(tensor)
        return name

    def widened(self, x: str, like: Tensor) -> str:
        return x if like.dtype == np.float32 else self("Cast", x, to=TensorProto.FLOAT)

    def weight(self, name: str, array: Tensor) -> str:
        """A weight in FP32, which the file holds in its own type."""
        return self.widened(self.stored(name, array), array)

    def vector(self, name: str, size: int) -> str:
        return self.weight(name, self.weights.read(name, size))

    def lookup(self, name: str, table: Tensor, indices: str) -> str:
        return self.widened(self("Gather", self.stored(name, table), indices), table)

    def linear(self, x: str, name: str, matrix: Tensor, bias: Tensor | None = None) -> str:
        """`matrix` is [inputs, outputs]."""
        y = self("MatMul", x, self.weight(f"{name}.weight", matrix))
        return y if bias is None else self("Add", y, self.weight(f"{name}.bias", bias))

    def heads(self, x: str, count: int, size: int) -> str:
        """From [rows, tokens, count * size] to [rows, count, tokens, size]."""
        return self("Transpose", self("Reshape", x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def attend(
        self, layer: int, q: str, k: str, v: str, heads: tuple[int, int], size: int, scale: float
    ) -> str:
        """Causal attention over the cache. `heads` counts those of queries, and of keys."""
        k, v = (self._cached(layer, kind, x, heads, size) for kind, x in (("key", k), ("value", v)))
        scores = self("Mul", self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2])), scale)
        shares = self("Softmax", self("Add", scores, self._attention_bias), axis=-1)
        mixed = self("Transpose", self("MatMul", shares, v), perm=[0, 2, 1, 3])
        return self("Reshape", mixed, [0, 0, heads[0] * size])

    def predict(self, x: str, embedding: str, table: Tensor, is_tied: bool) -> None:
        """End in the logits. Like Transformers, it unties a head that is stored and differs."""
        head = table
        if not is_tied or "lm_head.weight" in self.weights:
            head = self.weights.read("lm_head.weight", *table.shape)
        if head is table or (is_tied and np.array_equal(head, table)):
            matrix = self("Transpose", self.widened(embedding, table), perm=[1, 0])
        else:
            matrix = self.weight("lm_head.weight", head.T)
        self("MatMul", x, matrix, output="logits")
        self._graph.output[0].CopyFrom(_floats("logits", _ROWS, _NEW, len(table)))

    def _cached(self, layer: int, kind: str, new: str, heads: tuple[int, int], size: int) -> str:
        """The past and the new keys or values, repeated for each query head that shares them."""
        past, present = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
        queries, own = heads
        self._graph.input.append(_floats(past, _ROWS, own, _PAST, size))
        self._graph.output.append(_floats(present, _ROWS, own, _TOTAL, size))
        self("Concat", past, new, axis=2, output=present)
        if queries == own:
            return present
        repeated = self("Expand", self("Unsqueeze", present, [2]), [1, 1, queries // own, 1, 1])
        return self("Reshape", repeated, [0, queries, -1, size])

    def _causal_bias(self) -> str:
        """[rows, 1, new tokens, all tokens]: 0 where a token may look, and else very low."""
        new, total = (self("Gather", self("Shape", x), 1) for x in (IDS, MASK))
        queries = self("Unsqueeze", self("Range", self("Sub", total, new), total, 1), [1])
        is_earlier = self("LessOrEqual", self("Range", 0, total, 1), queries)
        is_token = self("Unsqueeze", self("Cast", MASK, to=TensorProto.BOOL), [1, 2])
        lowest = float(np.finfo(np.float32).min)
        return self("Where", self("And", is_earlier, is_token), 0.0, lowest)

    def _constant(self, value: float | list[int]) -> str:
        if (key := repr(value)) not in self._constants:
            array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
            self._constants[key] = self.stored(f"constant_{len(self._constants)}", array)
        return self._constants[key]


def _floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _silu(add: DecoderGraph, x: str) -> str:
    return add("Mul", x, add("Sigmoid", x))


def _gelu(add: DecoderGraph, x: str) -> str:
    return add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, 2**0.5)), 1.0)), 0.5)


def _tanh_gelu(add: DecoderGraph, x: str) -> str:
    inner = add("Mul", add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    return add("Mul", add("Mul", x, 0.5), add("Add", add("Tanh", inner), 1.0))


ACTIVATIONS: Mapping[str, Callable[[DecoderGraph, str], str]] = {
    "silu": _silu,
    "swish": _silu,
    "gelu": _gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": lambda add, x: add("Relu", x),
}
