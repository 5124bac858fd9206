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
    head_width: int | None  # if a GroupQueryAttention tells it


def survey_decoder(path: Path) -> DecoderSurvey:
    graph = read_model(path).graph
    sizes = Counter({"fp32": 0})
    for tensor in graph.initializer:
        if tensor.data_type in _TYPES:
            name, size = _TYPES[tensor.data_type]
            sizes[name] += size * prod(tensor.dims)
    return DecoderSurvey(sizes.total(), sizes.most_common(1)[0][0], _head_width(graph))


def _head_width(graph: onnx.GraphProto) -> int | None:
    """From the product that follows the attention, since its inputs leave the width open."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    heads: dict[str, int] = {}
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "GroupQueryAttention" and numbers.get("num_heads"):
            heads[node.output[0]] = numbers["num_heads"]
        elif len(node.input) > 1 and node.input[0] in heads and shapes.get(node.input[1]):
            return int(numbers.get("K", shapes[node.input[1]][0])) // heads[node.input[0]]
    return None
