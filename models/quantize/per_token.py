"""Quantizes a text model's dense layers, with a scale for each token that is found at run time.

A range fixed in advance would be set by a few extreme tokens, and one taken from the whole batch
would make a text's answer depend on its neighbours. Each MatMul becomes:

    xs   = x * smooth                     a constant for each channel, undone in the weights
    step = max(max(abs(xs)) / 127, tiny)  over each token's channels
    d    = DequantizeLinear(QuantizeLinear(xs / step))
    y    = MatMul(d, DequantizeLinear(weights)) * step

The OpenCL compiler recognises exactly this form.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duolane.models.errors import BadInput
from duolane.models.processing.synthetic import is_mask
from duolane.models.quantize.network import Network, with_nodes
from duolane.models.quantize.qdq import copy_of, with_a_switch
from duolane.models.quantize.weights import LARGEST_WEIGHT
from duolane.models.spec import Tensor, Tensors

# How much of the difference between an input's channels is moved into the weights.
STRENGTHS = (0.5, 0.65, 0.8)

LARGEST_LEVEL, ZERO_LEVEL = 127, 128
SMALLEST_STEP = 1e-12  # for a token that is all zeros
_AXES_AS_INPUT_OPSET = 18


class ChannelStatistics:
    """The largest magnitude and the mean of each channel that a layer reads, without padding."""

    def __init__(self, network: Network) -> None:
        self.tensors = {layer.inputs[0] for layer in network.layers.values()}
        self.peaks: dict[str, Tensor] = {}
        self.values_seen = 0
        self._sums: dict[str, Tensor] = {}
        self._counts = dict.fromkeys(self.tensors, 0)
        self._mask = next((x.name for x in network.model.graph.input if is_mask(x.name)), None)

    def add(self, tensors: Tensors) -> None:
        """Add one run's inputs and outputs, which must include all of `tensors`."""
        for name in self.tensors:
            values = tensors[name]
            self.values_seen += values.size
            if self._mask and tensors[self._mask].shape == values.shape[:-1]:
                values = values[tensors[self._mask] != 0]
            if not np.isfinite(values).all():
                raise BadInput(f"It makes {name!r:.100} NaN or infinite, which no range can hold.")
            rows = values.reshape(-1, values.shape[-1])
            peaks = np.abs(rows).max(axis=0, initial=0)
            self.peaks[name] = np.maximum(self.peaks.get(name, 0), peaks)
            self._sums[name] = self._sums.get(name, 0) + rows.sum(axis=0, dtype=np.float64)
            self._counts[name] += len(rows)

    def means(self, tensor: str) -> Tensor:
        return (self._sums[tensor] / max(1, self._counts[tensor])).astype(np.float32)


@dataclass(frozen=True, slots=True)
class DenseWeights:
    smooth: Tensor  # for each input channel, and the same in all layers that read that input
    integers: Tensor
    scales: Tensor  # for each output channel
    drift: Tensor  # what rounding the weights adds to each output channel on average


def smoothed_weights(
    network: Network, statistics: ChannelStatistics, strength: float
) -> dict[str, DenseWeights]:
    readers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, layer in network.layers.items():
        readers[layer.inputs[0]][name] = layer.node.input[1]
    found = {}
    for tensor, constants in readers.items():
        weights = {name: network.values(constant) for name, constant in constants.items()}
        weight_peaks = np.max([np.abs(each).max(axis=1) for each in weights.values()], axis=0)
        smooth = _relative(weight_peaks) ** (1 - strength)
        smooth /= _relative(statistics.peaks[tensor]) ** strength
        for name, values in weights.items():
            found[name] = _rounded(values, smooth, statistics.means(tensor))
    return found


def _relative(peaks: Tensor) -> Tensor:
    """Each peak over the usual one. A quiet channel may be loud in other texts, so none is tiny."""
    usual = np.median(peaks[peaks > 0]) if peaks.any() else 1
    return np.maximum(peaks / usual, 0.5, dtype=np.float32)


def _rounded(weights: Tensor, smooth: Tensor, input_means: Tensor) -> DenseWeights:
    exact = weights / smooth[:, None]
    scales = np.maximum(np.abs(exact).max(axis=0) / LARGEST_WEIGHT, np.float32(1e-30))
    exact /= scales
    rounded = np.rint(exact)
    drift = (input_means * smooth) @ (rounded - exact) * scales
    return DenseWeights(smooth, rounded.astype(np.int8), scales, drift)


def per_token_model(
    network: Network, layers: Collection[str], weights: Mapping[str, DenseWeights]
) -> onnx.ModelProto:
    """The model with these layers quantized."""
    writer = _Writer(network, {name: weights[name] for name in layers}, "int8")
    return with_nodes(network.model, writer.rewrite(network.model.graph.node), writer.constants)


def switched_per_token_model(
    network: Network, weights: Mapping[str, DenseWeights]
) -> onnx.ModelProto:
    """A float model that quantizes the one layer chosen by the extra input CHOSEN_LAYER."""

    def quantized(name: str, tag: str) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        writer = _Writer(network, {name: weights[name]}, tag)
        return writer.alone(network.layers[name].nodes), writer.constants

    return with_a_switch(network, quantized)


class _Writer:
    def __init__(self, network: Network, weights: Mapping[str, DenseWeights], tag: str) -> None:
        self.constants: list[onnx.TensorProto] = []
        self._network, self._weights, self._tag = network, weights, tag
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, tuple[str, str]] = {}  # a tensor's levels and its steps
        opsets = network.model.opset_import
        self._opset = max(each.version for each in opsets if each.domain in ("", "ai.onnx"))

    def rewrite(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        corrected: dict[str, onnx.NodeProto] = {}
        for node in nodes:
            if node.name not in self._weights:
                self._nodes.append(corrected.get(node.name, node))
                continue
            self._write(node, node.output[0])
            # Pooling averages away the noise in each token, but not an error that all share.
            if found := self._network.bias_after(node):
                adder, index = copy_of(found[0]), found[1]
                bias = self._network.values(adder.input[index]) - self._weights[node.name].drift
                adder.input[index] = self._constant(node.name, "bias", bias)
                corrected[adder.name] = adder
        return self._nodes

    def alone(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """One layer without its bias, so the correction to that bias gets a node of its own."""
        layer, *others = nodes
        if self._network.bias_after(layer):
            product = self._name(layer.name, "uncorrected")
            self._write(layer, product)
            drift = self._constant(layer.name, "drift", self._weights[layer.name].drift)
            self._add("Sub", [product, drift], layer.output[0])
        else:
            self._write(layer, layer.output[0])
        return [*self._nodes, *others]

    def _write(self, layer: onnx.NodeProto, output: str) -> None:
        tensor, weights = layer.input[0], self._weights[layer.name]
        if tensor not in self._inputs:
            self._inputs[tensor] = self._quantize(tensor, weights.smooth)
        levels, step = self._inputs[tensor]
        owner, zeros = f"{layer.name}/weight", np.zeros(len(weights.scales), np.int8)
        parts = {"quantized": weights.integers, "scale": weights.scales, "zero": zeros}
        stored = [self._constant(owner, role, values) for role, values in parts.items()]
        restored = self._add("DequantizeLinear", stored, self._name(owner, "restored"), axis=1)
        product = self._name(layer.name, "product")
        self._nodes.append(helper.make_node("MatMul", [levels, restored], [product], layer.name))
        self._add("Mul", [product, step], output)

    def _quantize(self, tensor: str, smooth: Tensor) -> tuple[str, str]:
        def add(op: str, inputs: Sequence[str], role: str, **attributes: Any) -> str:
            return self._add(op, inputs, self._name(tensor, role), **attributes)

        def constant(role: str, values: Any, dtype: type = np.float32) -> str:
            return self._constant(tensor, role, np.array(values, dtype))

        smoothed = add("Mul", [tensor, constant("smooth", smooth)], "smoothed")
        sizes = add("Abs", [smoothed], "sizes")
        if self._opset >= _AXES_AS_INPUT_OPSET:
            peak = add("ReduceMax", [sizes, constant("axes", [-1], np.int64)], "peak", keepdims=1)
        else:
            peak = add("ReduceMax", [sizes], "peak", axes=[-1], keepdims=1)
        step = add("Mul", [peak, constant("per_level", 1 / LARGEST_LEVEL)], "any_step")
        step = add("Max", [step, constant("smallest_step", SMALLEST_STEP)], "step")
        exact = add("Div", [smoothed, step], "exact")
        grid = [constant("scale", 1), constant("zero", ZERO_LEVEL, np.uint8)]
        integers = add("QuantizeLinear", [exact, *grid], "quantized")
        return add("DequantizeLinear", [integers, *grid], "restored"), step

    def _add(self, op: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        name = self._name(output, op)
        self._nodes.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def _constant(self, owner: str, role: str, values: Tensor) -> str:
        self.constants.append(numpy_helper.from_array(values, self._name(owner, role)))
        return self.constants[-1].name

    def _name(self, owner: str, role: str) -> str:
        return f"{owner}/{self._tag}.{role}"
