"""Writes standard QDQ graphs: float operators between DequantizeLinear and QuantizeLinear."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization.quant_utils import compute_scale_zp

from duolane.models.quantize.network import (
    MOVES,
    Network,
    Placement,
    Step,
    channel_axis,
    with_nodes,
)
from duolane.models.quantize.ranges import Range
from duolane.models.quantize.weights import Weights
from duolane.models.spec import Tensor

CHOSEN_LAYER = "duolane/chosen_layer"


def qdq_model(
    network: Network,
    layers: Collection[str],
    ranges: Mapping[str, Range],
    weights: Mapping[str, Weights],
) -> onnx.ModelProto:
    """The model with these layers quantized."""
    writer = _Writer(network.place(layers), ranges, weights)
    return with_nodes(network.model, writer.rewrite(network.model.graph.node), writer.constants)


def switched_model(
    network: Network, ranges: Mapping[str, Range], weights: Mapping[str, Weights]
) -> onnx.ModelProto:
    """A float model that quantizes the one layer chosen by the extra input CHOSEN_LAYER."""

    def quantized(name: str, tag: str) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        writer = _Writer(network.place([name]), ranges, weights, tag)
        return writer.rewrite(network.layers[name].nodes), writer.constants

    return with_a_switch(network, quantized)


def with_a_switch(
    network: Network,
    quantized: Callable[[str, str], tuple[list[onnx.NodeProto], list[onnx.TensorProto]]],
) -> onnx.ModelProto:
    """The model with each layer in an If, which quantizes it when CHOSEN_LAYER is its index.

    One session can then try every layer, where opening one for each would take far longer.
    `quantized` takes a layer's name and a tag for new names, and gives its nodes and constants.
    """
    constants, replacements = [], dict[str, list[onnx.NodeProto]]()
    for index, (name, layer) in enumerate(network.layers.items()):
        in_integers, added = quantized(name, f"layer{index}")
        number = f"{name}/layer{index}.index"
        branches: dict[str, Any] = {
            "then_branch": _branch(in_integers, f"{number}/then"),
            "else_branch": _branch(layer.nodes, f"{number}/else"),
        }
        replacements |= {node.name: [] for node in layer.nodes}
        replacements[name] = [
            helper.make_node("Equal", [CHOSEN_LAYER, number], [f"{number}/is_chosen"]),
            helper.make_node("If", [f"{number}/is_chosen"], [layer.output], **branches),
        ]
        constants += [numpy_helper.from_array(np.array(index), number), *added]
    nodes = [
        new for node in network.model.graph.node for new in replacements.get(node.name, [node])
    ]
    model = with_nodes(network.model, nodes, constants)
    model.graph.input.append(
        helper.make_tensor_value_info(CHOSEN_LAYER, onnx.TensorProto.INT64, ())
    )
    return model


def scale_and_zero(span: Range) -> tuple[Tensor, Tensor]:
    low, high = (np.array(end, np.float32) for end in span)
    zero, scale = compute_scale_zp(low, high, np.array(0, np.uint8), np.array(255, np.uint8))
    return np.asarray(scale), zero


class _Writer:
    def __init__(
        self,
        placement: Placement,
        ranges: Mapping[str, Range],
        weights: Mapping[str, Weights],
        tag: str = "int8",
    ) -> None:
        self.constants: list[onnx.TensorProto] = []
        self._steps = {step.name: step for step in placement.steps}
        self._tensors = placement.tensors
        self._ranges = _shared(placement, ranges)
        self._weights = weights
        self._tag = tag
        self._nodes: list[onnx.NodeProto] = []
        self._restored: dict[str, str] = {}  # what an integer step reads in place of a tensor

    def rewrite(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
        absorbed = set()
        for node in nodes:
            if step := self._steps.get(node.name):
                self._write(step)
                if step.clamp and step.output in self._tensors:
                    absorbed.add(step.clamp.name)
            elif node.name not in absorbed:
                self._nodes.append(node)
        return self._nodes

    def constant(self, owner: str, role: str, values: Tensor) -> str:
        self.constants.append(numpy_helper.from_array(values, self._name(owner, role)))
        return self.constants[-1].name

    def _write(self, step: Step) -> None:
        node = copy_of(step.node)
        for i, tensor in enumerate(step.inputs):
            if tensor not in self._restored:  # it comes from a float node, whose readers keep it
                self._round_trip(tensor, tensor, self._name(tensor, "restored"))
            node.input[i] = self._restored[tensor]
        if step.name in self._weights:
            node.input[1:] = self._parameters(step, self._weights[step.name])
        self._nodes.append(node)
        if step.output in self._tensors:
            node.output[0] = self._name(step.output, "exact")
            self._round_trip(step.output, node.output[0], step.output)

    def _round_trip(self, tensor: str, source: str, result: str) -> None:
        scale, zero = scale_and_zero(self._ranges[tensor])
        levels = [self.constant(tensor, "scale", scale), self.constant(tensor, "zero", zero)]
        integers = self._name(tensor, "quantized")
        self._add("QuantizeLinear", [source, *levels], integers)
        self._restored[tensor] = self._add("DequantizeLinear", [integers, *levels], result)

    def _parameters(self, layer: Step, weights: Weights) -> list[str]:
        axis = channel_axis(layer.node)
        names = [self._dequantized(f"{layer.name}/weight", weights.integers, weights.scales, axis)]
        if weights.bias is not None:
            scales = weights.scales * scale_and_zero(self._ranges[layer.inputs[0]])[0]
            limits = np.iinfo(np.int32)
            bias = np.rint(weights.bias.astype(np.float64) / scales).clip(limits.min, limits.max)
            names.append(self._dequantized(f"{layer.name}/bias", bias.astype(np.int32), scales, 0))
        return names

    def _dequantized(self, owner: str, integers: Tensor, scales: Tensor, axis: int) -> str:
        zeros = np.zeros(len(scales), integers.dtype)
        parts = {"quantized": integers, "scale": scales, "zero": zeros}
        inputs = [self.constant(owner, role, values) for role, values in parts.items()]
        return self._add("DequantizeLinear", inputs, self._name(owner, "restored"), axis=axis)

    def _add(self, op: str, inputs: Sequence[str], output: str, axis: int | None = None) -> str:
        self._nodes.append(
            helper.make_node(op, inputs, [output], self._name(output, op), axis=axis)
        )
        return output

    def _name(self, owner: str, role: str) -> str:
        return f"{owner}/{self._tag}.{role}"


def _shared(placement: Placement, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Tensors whose values are only moved into each other get one range, so none is rescaled."""
    shared = {tensor: ranges[tensor] for tensor in placement.tensors}
    groups = {tensor: {tensor} for tensor in placement.tensors}
    for step in placement.steps:
        if step.node.op_type in (*MOVES, "Concat"):
            group = set[str]().union(*(groups[name] for name in (*step.inputs, step.output)))
            low, high = min(shared[n][0] for n in group), max(shared[n][1] for n in group)
            # A range that stands in for a Relu must not reach below 0.
            bounds = (each.bounds for each in placement.steps if each.output in group)
            if all(least <= low and high <= most for least, most in bounds):
                groups |= dict.fromkeys(group, group)
                shared |= dict.fromkeys(group, (low, high))
    return shared


def _branch(nodes: Sequence[onnx.NodeProto], output: str) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, output, [], [result])
    graph.node[-1].output[0] = output
    return graph


def copy_of(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto.FromString(node.SerializeToString())
