"""The layers of a graph, and which of its nodes and tensors become integers with them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import inf

import onnx
from onnx import numpy_helper

from duolane.models.quantize.ranges import Range
from duolane.models.spec import Tensor

# Without weights, so they are integers only to spare their neighbours a trip through floats.
MOVES = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}
COMBINES = {"Add", "Concat", "AveragePool", "GlobalAveragePool"}


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A node, together with the Relu or Clip after it if quantizing its output does that work."""

    node: onnx.NodeProto
    inputs: tuple[str, ...]  # those that carry activations
    clamp: onnx.NodeProto | None = None
    bounds: Range = (-inf, inf)  # of the clamp

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [self.node, self.clamp] if self.clamp else [self.node]

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]


@dataclass(frozen=True, slots=True)
class Placement:
    steps: tuple[Step, ...]  # that run in integers
    tensors: frozenset[str]  # that are quantized


class Network:
    def __init__(self, model: onnx.ModelProto, takes_tokens: bool = False) -> None:
        """`model` is prepared, and is never changed.

        If it takes tokens and has MatMul layers, only those count, and they are scaled per token.
        """
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in model.graph.node:
            for name in reads(node):
                self._readers[name].append(node)
        for value in model.graph.output:
            self._readers[value.name].append(None)
        nodes = [node for node in model.graph.node if node.domain in ("", "ai.onnx")]
        self.layers = {node.name: self._step(node) for node in nodes if self._is_layer(node)}
        dense = {name: each for name, each in self.layers.items() if each.node.op_type == "MatMul"}
        self.is_per_token = takes_tokens and bool(dense)
        if self.is_per_token:
            self.layers = dense
        self._steps = [
            self.layers.get(node.name) or self._step(node)
            for node in nodes
            if node.name in self.layers
            or (node.op_type in MOVES | COMBINES and len(node.output) == 1)
        ]

    def values(self, constant: str) -> Tensor:
        return numpy_helper.to_array(self.constants[constant])

    def bias_after(self, layer: onnx.NodeProto) -> tuple[onnx.NodeProto, int] | None:
        """The Add that alone reads a MatMul's result, and which of its inputs is the bias."""
        reader, *others = self._readers[layer.output[0]] or [None]
        if reader is None or others or reader.op_type != "Add":
            return None
        index = int(reader.input[0] == layer.output[0])
        bias, weight = self.constants.get(reader.input[index]), self.constants[layer.input[1]]
        return (reader, index) if bias and bias.dims[-1:] == weight.dims[-1:] else None

    def place(self, names: Collection[str]) -> Placement:
        """The steps and tensors to quantize, if the named layers are and the others stay in float.

        A step without weights is quantized if its inputs are and its output leads to such a layer.
        """
        layers = [self.layers[name] for name in names]
        inputs = {layer.inputs[0] for layer in layers}
        # ONNX Runtime has integer products with a float result, but no such convolution.
        tensors = inputs | {layer.output for layer in layers if layer.node.op_type == "Conv"}
        useful = self._leading_to(inputs)
        steps = []
        for step in self._steps:
            if step.name in self.layers:
                if step.name in names:
                    steps.append(step)
            elif step.output in useful and tensors.issuperset(step.inputs):
                steps.append(step)
                tensors.add(step.output)
        return Placement(tuple(steps), frozenset(tensors))

    def _leading_to(self, tensors: set[str]) -> set[str]:
        """These tensors, and all that flow into them through steps without weights."""
        found = set(tensors)
        for step in reversed(self._steps):
            if step.name not in self.layers and step.output in found:
                found.update(step.inputs)
        return found

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in self.constants:
            return False
        weight, *bias = (self.constants.get(name) for name in node.input[1:] if name)
        if weight is None or weight.data_type != onnx.TensorProto.FLOAT or 0 in weight.dims:
            return False
        if node.op_type != "Conv" and len(weight.dims) != 2:
            return False
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        channels = weight.dims[channel_axis(node)]
        shapes = ([channels], [1, channels])
        has_usual_bias = all(each is not None and list(each.dims) in shapes for each in bias)
        return is_plain and has_usual_bias and not attribute(node, "transA", 0)

    def _step(self, node: onnx.NodeProto) -> Step:
        inputs = tuple(node.input if node.op_type in COMBINES else node.input[:1])
        reader, *others = self._readers[node.output[0]] or [None]
        if node.op_type in ("Conv", "Gemm", "MatMul", "Add") and reader and not others:
            bounds = self._bounds(reader)
            if bounds and bounds[0] <= 0 <= bounds[1]:  # every quantized range has 0 in it
                return Step(node, inputs, reader, bounds)
        return Step(node, inputs)

    def _bounds(self, node: onnx.NodeProto) -> Range | None:
        if node.op_type == "Relu":
            return 0, inf
        if node.op_type != "Clip" or any(n and n not in self.constants for n in node.input[1:]):
            return None
        low, high, *_ = *node.input[1:], "", ""
        return self.values(low).item() if low else -inf, self.values(high).item() if high else inf


def attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return float(next(found, default))


def channel_axis(layer: onnx.NodeProto) -> int:
    """The axis of its weights that counts its output channels."""
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB", 0) else 1


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, including those in its subgraphs."""
    yield from node.input
    for each in node.attribute:
        for graph in (each.g, *each.graphs):
            yield from (value.name for value in graph.output)
            for inner in graph.node:
                yield from reads(inner)


def with_nodes(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], added: Sequence[onnx.TensorProto] = ()
) -> onnx.ModelProto:
    """A model with the same inputs and outputs, and only the constants that `nodes` need."""
    old = model.graph
    needed = {name for node in nodes for name in reads(node)} | {value.name for value in old.output}
    new = onnx.ModelProto(
        ir_version=model.ir_version,
        producer_name="duolane",
        opset_import=model.opset_import,
        functions=model.functions,
        metadata_props=model.metadata_props,
    )
    new.graph.name = old.name or "graph"
    new.graph.node.extend(nodes)
    new.graph.input.extend(old.input)
    new.graph.output.extend(old.output)
    new.graph.initializer.extend(t for t in (*old.initializer, *added) if t.name in needed)
    return new
