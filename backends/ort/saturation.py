"""Whether ONNX Runtime's fast integer kernels could give a wrong answer for a model.

On x86 without VNNI they add two products of a byte and a weight in 16 bits, and clip the sum.
"""

import platform
from pathlib import Path

LARGEST_SAFE_WEIGHT = 64  # 2 * 255 * 64 < 2**15

_MARK = b"uantizeLinear"  # in the name of an operator that all but purely integer models have
# Looked for only where the nodes usually are: first.
_RARER_MARKS = (b"QLinear", b"Integer", b"DynamicQuantize", b"QAttention")
_CHUNK_BYTES = 256 << 10  # searching holds the GIL, and a worker serves while it loads


def may_saturate(model: Path | bytes) -> bool:
    if platform.machine() != "x86_64":
        return False
    if isinstance(model, bytes):
        return any(mark in model for mark in (_MARK, *_RARER_MARKS)) and _has_large_weights(model)
    try:
        return _has_mark(model) and _has_large_weights(model.read_bytes())
    except (OSError, ValueError):  # ONNX Runtime will say what is wrong with the file
        return False


def _has_mark(model: Path) -> bool:
    """Whether the file's bytes name a quantized operator. This saves parsing float models."""
    with model.open("rb") as file:
        tail = b""
        while chunk := file.read(_CHUNK_BYTES):
            if _MARK in tail + chunk or (not tail and any(m in chunk for m in _RARER_MARKS)):
                return True
            tail = chunk[-len(_MARK) :]
    return False


def _has_large_weights(data: bytes) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(data).graph
    except DecodeError:
        return False
    # Weights in blocks meet float activations. The exact mode also fails on such a graph.
    has_blocks = any(a.name == "block_size" and a.i for node in graph.node for a in node.attribute)
    if has_blocks and all(node.op_type != "QuantizeLinear" for node in graph.node):
        return False
    constants = [a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return True
            weights = onnx.numpy_helper.to_array(tensor)
            if max(int(weights.max(initial=0)), -int(weights.min(initial=0))) > LARGEST_SAFE_WEIGHT:
                return True
    return False
