"""Reads a model for what the CUDA provider needs to know of it, and adds the index checks."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
from onnx import TensorProto

from duolane.backends.ort.cuda.index_checks import add_index_checks
from duolane.backends.ort.rewrites import graphs, inferred_types, parsed

# From this release on, a Conv keeps a cuDNN plan for each shape. Before, as a ConvTranspose still
# does, it kept only the last one, and building another takes many times as long as a run.
CONV_KEEPS_PLANS_SINCE = (1, 32)

_CONVOLUTIONS = ("Conv", "FusedConv", "NhwcConv", "ConvTranspose", "ConvTransposeWithDynamicPads")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True, slots=True)
class Prepared:
    source: Path | bytes
    has_fp16: bool = False  # convolutions
    keeps_one_plan: bool = False  # a node of it builds its cuDNN plan again when the shape changes


def prepare(source: Path) -> Prepared:
    if (model := parsed(source.read_bytes())) is None:
        return Prepared(source)
    types = inferred_types(model)
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    convolutions = [node for node in nodes if node.op_type in _CONVOLUTIONS]
    operands = (name for node in convolutions for name in node.input if name in types)
    has_fp16 = any(types[name].elem_type in _HALVES for name in operands)
    is_old = tuple(map(int, ort.__version__.split(".")[:2])) < CONV_KEEPS_PLANS_SINCE
    keeps_one_plan = any(is_old or "Transpose" in node.op_type for node in convolutions)
    is_changed = add_index_checks(model, types)
    return Prepared(model.SerializeToString() if is_changed else source, has_fp16, keeps_one_plan)
