"""Lets nodes read and write quantized tensors themselves, so that the Converts between them go.

A node reads the real values that its inputs stand for, and its result is rounded to the type of
its output. No rounding to bytes is ever skipped. Two operators are new:

QConv   (x, weights, scales, bias), with the attributes of Conv
QGemm   the same, for x [..., depth] and weights [outputs, depth]

Both give scales * sum((x - zero) * weights) + bias, where a sum of bytes is proved to fit 32 bits.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from duolane.backends.graph.composites.integers import INTEGER_PRODUCTS
from duolane.backends.graph.formulas import has_formula
from duolane.backends.graph.ir import (
    CONVERT,
    FLOAT,
    HALF,
    HALVES,
    Graph,
    Node,
    Quantization,
    TensorType,
)
from duolane.backends.graph.passes.simplify import prune
from duolane.models.spec import Tensor

QUANTIZED_LAYERS = ("QConv", "QGemm")
# These only pick elements, so their result has the quantization of their input.
_PICKING = (
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "MaxPool",
)
_COMMUTING = ("Concat", "MaxPool", "Flatten", "Reshape")  # with rounding
_WINDOWS = ("AveragePool", "GlobalAveragePool", "LRN")


def read_quantized(graph: Graph) -> Graph:
    """Nodes that read a dequantized tensor read the quantized one instead, if they can."""
    if not any(tensor.quantization for tensor in graph.types.values()):
        return graph
    rewriter = _Rewriter(graph)
    nodes = tuple(new for node in graph.nodes for new in rewriter.rewrite(node))
    return prune(replace(rewriter.graph, nodes=nodes))


def write_quantized(graph: Graph) -> Graph:
    """Nodes whose result is only ever quantized do that themselves, if they can."""
    single_use = graph.single_use()
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        while node.op == CONVERT and node.inputs[0] in single_use:
            host = nodes.get(node.inputs[0])
            merged = _merged(host, node, graph) if host else None
            if not merged:
                break
            del nodes[node.inputs[0]]
            node = merged
        if node.op == CONVERT and graph.types[node.inputs[0]] == graph.types[node.output]:
            node = replace(node, op="Identity")
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def may_multiply_bytes(graph: Graph) -> bool:
    """Whether the passes may give an imported graph a QConv or QGemm on bytes."""
    return any(node.op in ("DequantizeLinear", *INTEGER_PRODUCTS) for node in graph.nodes)


def takes_quantized(node: Node, graph: Graph) -> bool:
    """Whether any of the node's tensors may be quantized, each in its own way."""
    if node.op in _WINDOWS:
        shape = graph.shape(node.inputs[0])
        return len(shape) in (3, 4) and 256 * prod(shape[2:]) < 2**31
    return node.op in QUANTIZED_LAYERS or has_formula(node, graph)


def _merged(host: Node, convert: Node, graph: Graph) -> Node | None:
    given, wanted = graph.types[host.output], graph.types[convert.output]
    if not wanted.quantization or len(host.outputs) > 1:
        return None
    if given != wanted and (given.quantization or not takes_quantized(host, graph)):
        return None
    clamps = wanted.quantization != HALVES and wanted.quantization.zero == 0
    op = CONVERT if host.op == "Relu" and clamps else host.op
    return replace(host, op=op, outputs=convert.outputs, origins=host.origins + convert.origins)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._types, self._constants = dict(graph.types), dict(graph.constants)
        self.graph = replace(graph, types=self._types, constants=self._constants)
        self._readers, self._single_use = graph.readers(), graph.single_use()
        self._dequantized: dict[str, Node] = {}  # the Convert that gives each such tensor

    def rewrite(self, node: Node) -> Iterator[Node]:
        for new in self._rewritten(node):
            if new.op == CONVERT and not self.graph.quantization(new.output):
                self._dequantized[new.output] = new
            yield new

    def _rewritten(self, node: Node) -> list[Node]:
        graph = self.graph
        converts = [self._dequantized[name] for name in node.inputs if name in self._dequantized]
        if not all(name in graph.types for name in (*node.reads, node.output)) or not node.inputs:
            return [node]
        direct = replace(
            node,
            inputs=tuple(self._source(name) for name in node.inputs),
            origins=(*node.origins, *(origin for each in converts for origin in each.origins)),
        )
        first = graph.quantization(direct.inputs[0])
        if node.op in _PICKING and first and len(node.outputs) == 1:
            return self._keeping(direct, first)
        if node.op in _COMMUTING and len(node.outputs) == 1:
            return self._rounding_first(direct) or [node]
        if node.op in ("Conv", "Gemm", "MatMul"):
            return [self._layer(direct, first) or node] if first else [node]
        return [direct if takes_quantized(node, graph) else node]

    def _source(self, name: str) -> str:
        return self._dequantized[name].inputs[0] if name in self._dequantized else name

    def _keeping(self, node: Node, quantization: Quantization) -> list[Node]:
        result = self._twin(node.output, quantization)
        return [replace(node, outputs=(result,)), Node(CONVERT, (result,), node.outputs)]

    def _rounding_first(self, node: Node) -> list[Node]:
        """Quantize the node's inputs instead of its result, so that their producers can do it."""
        kinds = {self.graph.quantization(name) for name in node.inputs}
        last = node
        while last.op in _COMMUTING and last.output in self._single_use and len(last.outputs) == 1:
            last = self._readers[last.output][0]
        if last.op == CONVERT:
            kinds = {self.graph.quantization(last.output)}
        if len(kinds) > 1 or not (common := kinds.pop()):
            return []
        if any(0 in self.graph.shape(name) for name in node.inputs):
            return []
        parts = {
            name: self._twin(name, common)
            for name in dict.fromkeys(node.inputs)
            if self.graph.quantization(name) != common
        }
        whole = replace(node, inputs=tuple(parts.get(name, name) for name in node.inputs))
        converts = [Node(CONVERT, (name,), (twin,)) for name, twin in parts.items()]
        return [*converts, *self._keeping(whole, common)]

    def _layer(self, node: Node, x: Quantization) -> Node | None:
        levels = self.graph.quantized.get(node.inputs[1])
        bias = self._constants.get(name) if (name := node.input(2)) else np.zeros(1, FLOAT)
        if levels is None or bias is None or node.attributes.get("transA"):
            return None
        weights, scales = levels.values, levels.scale
        if node.op != "Conv" and not node.attributes.get("transB"):
            weights, scales = weights.T, scales.T
        if weights.ndim not in ((3, 4) if node.op == "Conv" else (2,)) or not weights.size:
            return None
        scaled_by_output = scales.size == scales.shape[0]
        biased_by_output = bias.shape[-1:] in ((), (bias.size,)) and bias.size in (1, len(weights))
        depthwise = node.attributes.get("group", 1) == len(weights) > 1
        fills_a_word = x != HALVES or weights.shape[1] > 1 or depthwise
        if not (scaled_by_output and biased_by_output and fills_a_word and _fits(weights, x)):
            return None
        alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
        narrow = weights if x == HALVES else weights.astype(np.int8)
        operands = (
            narrow if np.array_equal(narrow, weights) else weights,
            *(
                np.broadcast_to(values.reshape(-1), len(weights)).astype(FLOAT)
                for values in (scales * (x.scale * alpha), bias * beta)
            ),
        )
        return replace(
            node,
            op="QConv" if node.op == "Conv" else "QGemm",
            inputs=(node.inputs[0], *(self._constant(node.output, each) for each in operands)),
            attributes=node.attributes if node.op == "Conv" else {},
        )

    def _twin(self, name: str, quantization: Quantization) -> str:
        twin = self.graph.unused_name(name)
        self._types[twin] = TensorType(quantization.dtype, self.graph.shape(name), quantization)
        return twin

    def _constant(self, stem: str, value: Tensor) -> str:
        name = self.graph.unused_name(stem)
        self._constants[name], self._types[name] = value, TensorType(value.dtype, value.shape)
        return name


def _fits(weights: Tensor, x: Quantization) -> bool:
    """Whether the weights suit the input: both float16, or 8 bits with sums that fit in 32."""
    if x == HALVES or weights.dtype == HALF:
        return bool(x.dtype == weights.dtype)
    sizes = np.abs(weights.reshape(len(weights), -1))
    return bool(weights.dtype == np.int16 and 256 * sizes.sum(1, np.int64).max() < 2**31)
