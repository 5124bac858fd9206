"""What can be said of any decoder's file without understanding its layers."""

from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx
from onnx import TensorProto

from duolane.models.onnx_file import read_model

_TYPES: dict[int, tuple[str, int]] = {
    TensorProto.FLOAT: ("fp32", 4),
    TensorProto.FLOAT16: ("fp16", 2),
    TensorProto.BFLOAT16: ("bf16", 2),
    TensorProto.INT8: ("int8", 1),
    TensorProto.UINT8: ("int8", 1),
}


@dataclass(frozen=True, slots=True)
class DecoderSurvey:
    weight_bytes: int
    weight_type: str  # that of most of the bytes
    head_width: int | None  # if the graph tells it


def survey_decoder(path: Path) -> DecoderSurvey:
    graph = read_model(path).graph
    sizes = Counter({"fp32": 0})
    for tensor in graph.initializer:
        if tensor.data_type in _TYPES:
            name, size = _TYPES[tensor.data_type]
            sizes[name] += size * prod(tensor.dims)
    return DecoderSurvey(sizes.total(), sizes.most_common(1)[0][0], head_width_of(graph))


def head_width_of(graph: onnx.GraphProto) -> int | None:
    """From a past's shape or, where that is open, from the product that follows the attention."""
    for value in graph.input:
        sizes = value.type.tensor_type.shape.dim
        if value.name.startswith("past_key_values.") and len(sizes) == 4 and sizes[3].dim_value > 0:
            return int(sizes[3].dim_value)
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    heads: dict[str, int] = {}
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type in ("Cast", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type == "GroupQueryAttention" and numbers.get("num_heads"):
            heads[node.output[0]] = numbers["num_heads"]
        elif len(node.input) > 1 and node.input[0] in heads and shapes.get(node.input[1]):
            return int(numbers.get("K", shapes[node.input[1]][0])) // heads[node.input[0]]
    return None
