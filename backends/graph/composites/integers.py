"""Dynamic quantization, on the kernels that were written for constant scales.

The bytes get a constant scale of 1, so that QGemm sums them as they are. The scale and the zero
point that were found at run time are applied to the sums afterwards:

    sum((x - zero) * weights) = sum(x * weights) - zero * sum(weights)
"""

from math import prod

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.contrib import MICROSOFT
from duolane.backends.graph.formulas import COMPOSED
from duolane.backends.graph.ir import BYTE, CONVERT, FLOAT, REINTERPRET, Node, Quantization
from duolane.models.spec import Tensor

INTEGER_PRODUCTS = (
    "MatMulInteger",
    MICROSOFT + "DynamicQuantizeMatMul",
    MICROSOFT + "MatMulIntegerToFloat",
    MICROSOFT + "QAttention",
)

_EXACT = 2**24  # float32 holds every integer up to this
_STEP = "({a} == 0.0f ? (vec)1.0f : {a} / 255.0f)"  # of a range; a tensor of zeros gets 1


def integer_weights(weights: str, zero: str | None, expansion: Expansion) -> Tensor:
    """Constant weights less their zero point, as [depth, outputs]."""
    values = expansion.constants.get(weights)
    if values is None or values.ndim != 2:
        raise Declined("its weights are not a constant matrix")
    zeros = expansion.known(zero).reshape(-1) if zero else np.zeros(1, np.int16)
    if zeros.size not in (1, values.shape[1]):
        raise Declined("its zero points do not match its weights")
    return np.asarray(values.astype(np.int16) - zeros, np.int16)


def column_scales(name: str, columns: int, expansion: Expansion) -> Tensor:
    scales = expansion.known(name).reshape(-1)
    if scales.size not in (1, columns):
        raise Declined("its scales do not match its weights")
    return np.broadcast_to(scales, columns)


def scaled_product(
    x: str, scale: str, zero: str | None, weights: Tensor, scales: Tensor, expansion: Expansion
) -> str:
    """The real product of bytes by `integer_weights`, which have `column_scales`."""
    factors = expansion.add("Mul", _scalar(scale, expansion), expansion.constant(scales))
    return expansion.add("Mul", _sums(x, zero, weights, expansion), factors)


def _sums(x: str, zero: str | None, weights: Tensor, expansion: Expansion) -> str:
    """(x - zero) @ weights, as floats."""
    shape, (depth, outputs) = expansion.shape(x), weights.shape
    if 0 in (*shape, outputs) or shape[-1:] != (depth,):
        raise Declined("a tensor is empty" if 0 in (*shape, outputs) else "its shapes do not match")
    if _largest_sum(weights) >= 2**31:
        raise Declined("its sums may not fit 32 bits")
    if not expansion.graph.quantization(x):
        signed = expansion.types[x].dtype == np.int8
        x = expansion.retype(REINTERPRET, x, BYTE, Quantization(1, 128 * signed))
    narrow = weights.astype(np.int8)
    rows = np.ascontiguousarray((narrow if np.array_equal(narrow, weights) else weights).T)
    operands = (
        expansion.constant(rows, rows.dtype),
        expansion.constant(np.ones(outputs)),
        expansion.constant(np.zeros(outputs)),
    )
    sums = expansion.add("QGemm", x, *operands, shape=(*shape[:-1], outputs), dtype=FLOAT)
    if not zero:
        return sums
    totals = expansion.constant(weights.sum(0, np.int64))
    return expansion.add("Sub", sums, expansion.add("Mul", _scalar(zero, expansion), totals))


def _largest_sum(weights: Tensor) -> int:
    return 256 * int(np.abs(weights).sum(0, np.int64).max(initial=0))


def _scalar(name: str, expansion: Expansion) -> str:
    """An activation's scale or zero point, as a float."""
    if prod(expansion.shape(name)) != 1:
        raise Declined("its input has more than one scale or zero point")
    if expansion.shape(name):
        name = expansion.reshape(name, ())
    return name if expansion.types[name].dtype == FLOAT else expansion.cast(name, FLOAT)


def _quantized(x: str, expansion: Expansion) -> tuple[str, str, str]:
    """The bytes, and as floats the scale and zero point, that spread x and 0 over 0 to 255."""
    origin = expansion.constant(0)
    low = expansion.add("Min", _extreme("ReduceMin", x, expansion), origin)
    high = expansion.add("Max", _extreme("ReduceMax", x, expansion), origin)
    scale = expansion.add(COMPOSED, expansion.add("Sub", high, low), formula=_STEP)
    zero = expansion.add("Round", expansion.add("Div", expansion.add("Neg", low), scale))
    steps = expansion.add("Add", expansion.add("Round", expansion.add("Div", x, scale)), zero)
    return expansion.retype(CONVERT, steps, BYTE, Quantization(1, 0)), scale, zero


def _extreme(op: str, x: str, expansion: Expansion) -> str:
    """Row by row first, which threads can share."""
    rows = expansion.shape(x)[:-1]
    if rows:
        x = expansion.add(op, x, shape=rows, axes=(len(rows),), keepdims=0)
    return expansion.add(op, x, shape=(), keepdims=0) if expansion.shape(x) else x


def _dynamic_quantize(node: Node, expansion: Expansion) -> tuple[str, ...]:
    y, scale, zero = _quantized(node.inputs[0], expansion)
    return expansion.retype(REINTERPRET, y, BYTE), scale, expansion.cast(zero, BYTE)


def _matmul_integer(node: Node, expansion: Expansion) -> str:
    weights, graph = integer_weights(node.inputs[1], node.input(3), expansion), expansion.graph
    only_as_floats = node.output not in graph.outputs and all(
        reader.op == "Cast" and graph.types[reader.output].dtype == FLOAT
        for reader in graph.readers()[node.output]
    )
    if _largest_sum(weights) > _EXACT and not only_as_floats:
        raise Declined("its sums are used as integers, and may be too large to be exact")
    sums = _sums(node.inputs[0], node.input(2), weights, expansion)
    # `whole` tells skip_integer_sums that this Cast rounds nothing.
    return expansion.add("Cast", sums, dtype=np.dtype(np.int32), whole=True)


def _matmul_to_float(node: Node, expansion: Expansion) -> str:
    x, matrix, scale, matrix_scale = node.inputs[:4]
    weights = integer_weights(matrix, node.input(5), expansion)
    # ONNX Runtime's optimiser may give the two scales in either order.
    if scale in expansion.constants and matrix_scale not in expansion.constants:
        scale, matrix_scale = matrix_scale, scale
    scales = column_scales(matrix_scale, weights.shape[1], expansion)
    y = scaled_product(x, scale, node.input(4), weights, scales, expansion)
    return expansion.plus(y, node.input(6))


def _dynamic_matmul(node: Node, expansion: Expansion) -> str:
    weights = integer_weights(node.inputs[1], node.input(3), expansion)
    scales = column_scales(node.inputs[2], weights.shape[1], expansion)
    x, scale, zero = _quantized(node.inputs[0], expansion)
    return expansion.plus(scaled_product(x, scale, zero, weights, scales, expansion), node.input(4))


COMPOSITES: dict[str, Composite] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    MICROSOFT + "DynamicQuantizeMatMul": _dynamic_matmul,
    MICROSOFT + "MatMulIntegerToFloat": _matmul_to_float,
}
