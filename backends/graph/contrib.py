"""The output types of the operators that ONNX Runtime's optimiser and quantizer write.

ONNX has no schemas for them. They are listed here so that a model which the device can run whole
is imported without ONNX Runtime.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from duolane.backends.graph.ir import FLOAT, Node, TensorType
from duolane.models.spec import Shape

MICROSOFT = "com.microsoft."

Types: TypeAlias = Mapping[str, TensorType]
# The types of a node's first outputs, with None for one that the rule leaves open.
_Rule: TypeAlias = Callable[[Node, Types], tuple[TensorType | None, ...]]


def contrib_types(node: Node, types: Types) -> dict[str, TensorType]:
    """The types of those of the node's outputs for which there is a rule."""
    if node.op not in _RULES:
        return {}
    try:
        results = _RULES[node.op](node, types)
    except (LookupError, ValueError):  # a malformed node stays untyped, and so goes to the host
        return {}
    return {name: each for name, each in zip(node.outputs, results, strict=False) if name and each}


def projection_sizes(node: Node, types: Types) -> tuple[int, ...]:
    """The widths of the queries, keys and values that lie side by side in Attention's weights."""
    return tuple(
        node.attributes.get("qkv_hidden_sizes") or (types[node.inputs[1]].shape[1] // 3,) * 3
    )


def operand_axes(node: Node, side: str, rank: int) -> tuple[int, ...]:
    """The order in which FusedMatMul takes the axes of its operand "A" or "B"."""
    axes = list(range(rank))
    if node.attributes.get(f"transBatch{side}") and rank > 2:
        axes.insert(-1, axes.pop(0))
    if node.attributes.get(f"trans{side}"):
        axes[-2:] = axes[-2:][::-1]
    return tuple(axes)


def _product_shape(a: Shape, b: Shape) -> Shape:
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError("the depths differ")
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _like_input(node: Node, types: Types) -> tuple[TensorType]:
    return (types[node.inputs[0]],)


def _simplified_normalization(node: Node, types: Types) -> tuple[TensorType]:
    return (TensorType(types[node.inputs[1]].dtype, types[node.inputs[0]].shape),)


def _skip_normalization(node: Node, types: Types) -> tuple[TensorType | None, ...]:
    x = types[node.inputs[0]]
    return x, None, None, x


def _embedding(node: Node, types: Types) -> tuple[TensorType, ...]:
    (batch, length), table = types[node.inputs[0]].shape, types[node.inputs[2]]
    dtype = table.dtype if table.dtype.kind == "f" else FLOAT
    y = TensorType(dtype, (batch, length, table.shape[1]))
    return y, TensorType(np.dtype(np.int32), (batch,)), y


def _attention(node: Node, types: Types) -> tuple[TensorType]:
    x = types[node.inputs[0]]
    dtype = x.dtype if x.dtype.kind == "f" else types[node.inputs[2]].dtype
    batch, length, _ = x.shape
    return (TensorType(dtype, (batch, length, projection_sizes(node, types)[2])),)


def _multi_head_attention(node: Node, types: Types) -> tuple[TensorType]:
    query, value = types[node.inputs[0]], types[node.inputs[2]].shape
    batch, length, _ = query.shape
    width = value[1] * value[3] if len(value) == 4 else value[2]
    return (TensorType(query.dtype, (batch, length, width)),)


def _fused_matmul(node: Node, types: Types) -> tuple[TensorType]:
    a, b = (
        tuple(types[name].shape[axis] for axis in operand_axes(node, side, len(types[name].shape)))
        for side, name in zip("AB", node.inputs, strict=True)
    )
    return (TensorType(types[node.inputs[0]].dtype, _product_shape(a, b)),)


def _fused_gemm(node: Node, types: Types) -> tuple[TensorType]:
    return _fused_matmul(Node(node.op, node.inputs[:2], node.outputs, node.attributes), types)


def _integer_product(node: Node, types: Types) -> tuple[TensorType]:
    a, b, scale = (types[name] for name in node.inputs[:3])
    return (TensorType(scale.dtype, _product_shape(a.shape, b.shape)),)


_RULES: Mapping[str, _Rule] = {
    "SimplifiedLayerNormalization": _simplified_normalization,
    MICROSOFT + "Attention": _attention,
    MICROSOFT + "BiasGelu": _like_input,
    MICROSOFT + "DynamicQuantizeMatMul": _integer_product,
    MICROSOFT + "EmbedLayerNormalization": _embedding,
    MICROSOFT + "FastGelu": _like_input,
    MICROSOFT + "FusedGemm": _fused_gemm,
    MICROSOFT + "FusedMatMul": _fused_matmul,
    MICROSOFT + "Gelu": _like_input,
    MICROSOFT + "MatMulIntegerToFloat": _integer_product,
    MICROSOFT + "MultiHeadAttention": _multi_head_attention,
    MICROSOFT + "QAttention": _attention,
    MICROSOFT + "QEmbedLayerNormalization": _embedding,
    MICROSOFT + "QuickGelu": _like_input,
    MICROSOFT + "SkipLayerNormalization": _skip_normalization,
    MICROSOFT + "SkipSimplifiedLayerNormalization": _skip_normalization,
}
