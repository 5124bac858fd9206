"""ONNX Runtime's fused activations, products, normalisations and embeddings, taken apart again.

The passes then fuse the pieces as they do those of a model that was never optimised.
"""

from functools import partial

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.contrib import MICROSOFT, operand_axes
from duolane.backends.graph.ir import FLOAT, Node

_INDEX = np.dtype(np.int32)
_ACTIVATIONS = "Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu"


def _gelu(approximate: str, node: Node, expansion: Expansion) -> str:
    x = expansion.plus(node.inputs[0], node.input(1))
    return expansion.add("Gelu", x, approximate=approximate)


def _quick_gelu(node: Node, expansion: Expansion) -> str:
    return expansion.add("Swish", node.inputs[0], alpha=node.attributes.get("alpha", 1.702))


def _matmul(node: Node, expansion: Expansion) -> str:
    a, b = (
        expansion.transpose(name, operand_axes(node, side, len(expansion.shape(name))))
        for side, name in zip("AB", node.inputs, strict=True)
    )
    y = expansion.add("MatMul", a, b, shape=expansion.shape(node.output))
    alpha = node.attributes.get("alpha", 1.0)
    return y if alpha == 1 else expansion.add("Mul", y, expansion.constant(alpha))


def _gemm(node: Node, expansion: Expansion) -> str:
    given = node.attributes
    if given.get("activation") not in _ACTIVATIONS.split():
        raise Declined("its activation is not supported")
    own = {name: given[name] for name in ("alpha", "beta", "transA", "transB") if name in given}
    y = expansion.add("Gemm", *node.inputs, shape=expansion.shape(node.output), **own)
    parameters = {
        name: given[f"activation_{name}"]
        for name in ("alpha", "beta", "gamma")
        if f"activation_{name}" in given
    }
    return expansion.add(given["activation"], y, **parameters)


def _simplified_normalization(node: Node, expansion: Expansion) -> str:
    x, scale = node.inputs
    axes = tuple(range(len(expansion.shape(x)))[node.attributes.get("axis", -1) :])
    epsilon = node.attributes.get("epsilon", 1e-5)
    y = expansion.add("Normalize", x, axes=axes, epsilon=epsilon, centered=False)
    return expansion.add("Mul", y, scale)


def _skip_normalization(centered: bool, node: Node, expansion: Expansion) -> tuple[str, ...]:
    x, skip, gamma = node.inputs[:3]
    beta, bias = (node.input(3), node.input(4)) if centered else (None, node.input(3))
    total = expansion.plus(expansion.add("Add", x, skip), bias)
    return _normalized(total, gamma, beta, expansion, centered), "", "", total


def _normalized(
    x: str, gamma: str, beta: str | None, expansion: Expansion, centered: bool = True
) -> str:
    axes = (len(expansion.shape(x)) - 1,)
    epsilon = expansion.node.attributes.get("epsilon", 1e-12)
    y = expansion.add("Normalize", x, axes=axes, epsilon=epsilon, centered=centered)
    return expansion.plus(expansion.add("Mul", y, gamma), beta)


def _embedding(node: Node, expansion: Expansion) -> tuple[str, ...]:
    quantized = node.op == MICROSOFT + "QEmbedLayerNormalization"

    def real(name: str, position: int) -> str:
        """`name` holds values of the input at `position`, whose scale and zero come later."""
        if not quantized:
            return name
        scale, zero = node.inputs[position + 6], node.inputs[position + 11]
        if name in expansion.constants:
            steps = expansion.constants[name].astype(FLOAT) - expansion.known(zero)
            return expansion.constant(steps * expansion.known(scale))
        zero = expansion.constant(expansion.known(zero))
        return expansion.add("Mul", expansion.add("Sub", expansion.cast(name, FLOAT), zero), scale)

    words, positions, segments = node.inputs[2:5]
    if not quantized and (position_ids := node.input(8)):
        places = _rows(positions, position_ids, expansion)
    else:
        length = expansion.shape(node.inputs[0])[1]
        if length > expansion.shape(positions)[0]:
            raise Declined("the input is longer than its table of positions")
        places = expansion.part(positions, 0, 0, length)
    total = real(_rows(words, node.inputs[0], expansion), 2)
    total = expansion.add("Add", total, real(places, 3))
    if segment_ids := node.input(1):
        total = expansion.add("Add", total, real(_rows(segments, segment_ids, expansion), 4))
    y = _normalized(total, real(node.inputs[5], 5), real(node.inputs[6], 6), expansion)
    return y, _token_counts(node, expansion), total


def _rows(table: str, ids: str, expansion: Expansion) -> str:
    """Gather would count a negative id from the end. Here it is an error, so it is moved out."""
    count, width = expansion.shape(table)
    negative = expansion.compare("Less", ids, expansion.constant(0, _INDEX))
    ids = expansion.where(negative, expansion.constant(-count - 1, _INDEX), ids)
    return expansion.add("Gather", table, ids, shape=(*expansion.shape(ids), width), axis=0)


def _token_counts(node: Node, expansion: Expansion) -> str:
    batch = expansion.shape(node.inputs[0])[0]
    if not (mask := node.input(7)):
        return expansion.constant(np.zeros(batch), _INDEX)
    ones = expansion.cast(expansion.compare("Equal", mask, expansion.constant(1, _INDEX)), FLOAT)
    counts = expansion.add("ReduceSum", ones, shape=(batch,), axes=(1,), keepdims=0)
    return expansion.cast(counts, _INDEX)


COMPOSITES: dict[str, Composite] = {
    "SimplifiedLayerNormalization": _simplified_normalization,
    MICROSOFT + "BiasGelu": partial(_gelu, "none"),
    MICROSOFT + "EmbedLayerNormalization": _embedding,
    MICROSOFT + "FastGelu": partial(_gelu, "tanh"),
    MICROSOFT + "FusedGemm": _gemm,
    MICROSOFT + "FusedMatMul": _matmul,
    MICROSOFT + "Gelu": partial(_gelu, "none"),
    MICROSOFT + "QEmbedLayerNormalization": _embedding,
    MICROSOFT + "QuickGelu": _quick_gelu,
    MICROSOFT + "SkipLayerNormalization": partial(_skip_normalization, True),
    MICROSOFT + "SkipSimplifiedLayerNormalization": partial(_skip_normalization, False),
}
