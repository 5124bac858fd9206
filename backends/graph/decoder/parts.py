"""Recognises the small parts of a layer in a flow: products, norms and activations.

Each function takes the name of a part's result, and returns the name of its input with the part.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from duolane.backends.graph.decoder.flow import Flow, Operation
from duolane.backends.graph.decoder.layers import Activation, Matrix, Norm
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensor

_erf = np.vectorize(math.erf)
_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "tanh_gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
_POINTWISE: Mapping[str, Callable[..., Tensor]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": _erf,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": _ACTIVATIONS["relu"],
    "Gelu": _ACTIVATIONS["gelu"],
    "FastGelu": _ACTIVATIONS["tanh_gelu"],
}
_SAMPLES = np.linspace(-12, 12, 97)
_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")


def expect(flow: Flow, name: str, what: str, *ops: str) -> Operation:
    if flow[name].op not in ops:
        raise UnsupportedModel(f"it has {flow[name].op:.60} where {what} should be")
    return flow[name]


def with_constant(flow: Flow, name: str, op: str) -> tuple[str, str] | None:
    """The live operand and the other one, if the value is `op` of such a pair."""
    if flow[name].op != op or sum(map(flow.is_live, flow[name].inputs)) != 1:
        return None
    first, second = flow[name].inputs
    if flow.is_live(first):
        return first, second
    return (second, first) if op in ("Add", "Mul") else None


def scalar(flow: Flow, name: str) -> float:
    if flow.is_live(name) or flow.value(name).size != 1:
        raise UnsupportedModel("it has a tensor where a single number should be")
    return float(flow.value(name).item())


def vector(flow: Flow, name: str) -> Tensor:
    if not flow.is_stored(name):
        raise UnsupportedModel("a bias or a norm's weight is not constant")
    return flow.value(name).astype(np.float32).reshape(-1)


def matrix(flow: Flow, name: str) -> Matrix:
    """A stored matrix, whose first axis is that of its inputs."""
    if not flow.is_stored(name):
        raise UnsupportedModel("a product's weights are not constant")
    source = flow[name]
    if source.op == "DequantizeLinear":
        values, scales = map(flow.value, source.inputs[:2])
        return quantized(source, values, scales, axis=0)
    if source.op == "Transpose":
        return Matrix(_floats(flow.value(source.inputs[0])).T)
    return matrix(flow, source.inputs[0]) if source.inputs else Matrix(_floats(flow.value(name)))


def quantized(source: Operation, values: Tensor, scales: Tensor, axis: int) -> Matrix:
    """What a DequantizeLinear gives, if its blocks run along `axis`."""
    group = source.attributes.get("block_size", 0)
    is_along = source.attributes.get("axis", 1) == axis
    if not (group and is_along and values.dtype == np.int8) or source.input(2):
        raise UnsupportedModel("its weights are not quantized as `duolane quantize` does it")
    return Matrix(values, scales.astype(np.float32), group)


def _floats(values: Tensor) -> Tensor:
    if values.ndim != 2 or values.dtype.name not in ("float32", "float16", "bfloat16"):
        raise UnsupportedModel(f"a weight is {values.dtype.name} with {values.ndim} axes")
    return values


def is_linear(flow: Flow, name: str) -> bool:
    source = flow[name]
    if source.op in ("Split", "Slice"):
        return is_linear(flow, source.inputs[0])
    if biased := with_constant(flow, name, "Add"):
        source = flow[biased[0]]
    return source.op.startswith(("MatMul", "Gemm")) and not flow.is_live(source.inputs[1])


def linear(flow: Flow, name: str) -> tuple[str, Matrix]:
    """A product with constant weights, perhaps with a bias, or some of the columns of one."""
    source = flow[name]
    if source.op in ("Split", "Slice"):
        x, whole = linear(flow, source.inputs[0])
        return x, whole.columns(*_span(flow, source, whole.outputs))
    name, bias = with_constant(flow, name, "Add") or (name, "")
    source = expect(flow, name, "a product with weights", "MatMul", "Gemm")
    found = matrix(flow, source.inputs[1])
    if source.attributes.get("transB") and found.scales is None:
        found = Matrix(found.values.T)
    biases = [vector(flow, each) for each in (bias, source.input(2)) if each]
    if any(len(each) != found.outputs for each in biases):
        raise UnsupportedModel("a bias does not have one value for each output")
    return source.inputs[0], replace(found, bias=np.sum(biases, axis=0) if biases else None)


def _span(flow: Flow, source: Operation, columns: int) -> tuple[int, int]:
    if source.op == "Slice" and source.input(2):
        start, stop = (int(flow.value(name).flat[-1]) for name in source.inputs[1:3])
        return slice(start, stop).indices(columns)[:2]
    if source.input(1):
        sizes = flow.value(source.inputs[1]).tolist()
    elif count := source.attributes.get("num_outputs"):
        sizes = [columns // count] * count
    elif not (sizes := source.attributes.get("split")):
        raise UnsupportedModel(f"a {source.op} does not give its sizes")
    return sum(sizes[: source.result]), sum(sizes[: source.result + 1])


def norm(flow: Flow, name: str) -> tuple[str, Norm]:
    """As one operator, or spelt out."""
    source = flow[name]
    if source.op in _NORMS:
        bias = vector(flow, source.inputs[2]) if source.input(2) else None
        epsilon, is_centred = source.attributes.get("epsilon", 1e-5), source.op == _NORMS[0]
        return source.inputs[0], Norm(vector(flow, source.inputs[1]), bias, epsilon, is_centred)
    name, added = with_constant(flow, name, "Add") or (name, "")
    name, weight = with_constant(flow, name, "Mul") or (name, "")
    x, root = expect(flow, name, "a norm", "Div", "Mul").inputs
    if flow[name].op == "Mul":
        root = expect(flow, root, "a norm's reciprocal", "Div", "Reciprocal").inputs[-1]
    variance = with_constant(flow, expect(flow, root, "a norm's root", "Sqrt").inputs[0], "Add")
    if not variance:
        raise UnsupportedModel("a norm has no epsilon")
    expect(flow, variance[0], "a norm's mean", "ReduceMean")
    if is_centred := flow[x].op == "Sub":
        x = flow[x].inputs[0]
    bias = vector(flow, added) if added else None
    return x, Norm(vector(flow, weight), bias, scalar(flow, variance[1]), is_centred)


def activation(flow: Flow, name: str) -> tuple[str, Activation]:
    """Known by its values, since each can be written in many ways. Its input is a product."""
    values: dict[str, Tensor] = {}
    products = []

    def compute(name: str) -> Tensor | float:
        if not flow.is_live(name):
            return scalar(flow, name)
        if name not in values:
            if is_linear(flow, name):
                products.append(name)
                values[name] = _SAMPLES
            else:
                source = expect(flow, name, "an activation", *_POINTWISE)
                op = "FastGelu" if source.attributes.get("approximate") == b"tanh" else source.op
                values[name] = _POINTWISE[op](*map(compute, source.inputs))
        return values[name]

    with np.errstate(all="ignore"):
        found = compute(name)
    errors = {kind: np.abs(known(_SAMPLES) - found).max() for kind, known in _ACTIVATIONS.items()}
    nearest = min(errors, key=errors.__getitem__)
    if len(products) != 1 or not errors[nearest] < 2e-4:  # constants in FP16 are this far off
        raise UnsupportedModel(f"its activation is none of {', '.join(_ACTIVATIONS)}")
    return products[0], nearest
