"""Lowers a graph to the overlay's integer layers, after running the common passes on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, isnan, prod

import numpy as np

from duolane.backends.graph.composites.expansion import Declined
from duolane.backends.graph.ir import CONVERT, REINTERPRET, Graph, Node, Quantization
from duolane.backends.graph.passes import COMMON_PASSES, optimize
from duolane.backends.graph.window import Axis, window_of
from duolane.backends.overlay.compiler.scales import clamp_of, fixed_point, terms_of
from duolane.backends.overlay.compiler.tasks import bundle_size
from duolane.backends.overlay.compiler.weights import folded_biases
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Clamp, Reduction, Sweep, pieces
from duolane.backends.overlay.layers import (
    ConcatLayer,
    ConvLayer,
    Layer,
    LayerList,
    MapShape,
    PoolLayer,
    SumLayer,
)
from duolane.backends.overlay.program import Edge

NO_UNIT = "the overlay has no unit for it"
IN_FLOAT = "it is not quantized"
FLOAT_RESULT = "its result is not quantized"

_LIMITS = ("Relu", "Max", "Min", "Identity", CONVERT)
_LONGEST_STEP = 4096  # keeps the address generators within 32 bits
_LARGEST_MEAN = 1 << 16  # beyond it, dividing the multiplier leaves too few bits


@dataclass(frozen=True, slots=True)
class Lowered:
    """The result of lowering. The network is complete only if `declined` is empty."""

    network: LayerList
    images: int
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    declined: tuple[tuple[Node, str], ...]


@dataclass(frozen=True, slots=True)
class _Result:
    """Where a node's value is rounded to bytes, after any ReLU or Clip."""

    name: str
    quantization: Quantization
    clamp: Clamp


def lower(part: Graph, design: Design) -> Lowered:
    return _NetworkBuilder(part, design).run()


class _NetworkBuilder:
    def __init__(self, part: Graph, design: Design) -> None:
        graph = optimize(part, COMMON_PASSES)
        self._graph, self._design = graph, design
        self._results = {node.origins[0]: node.output for node in part.nodes}
        self._labels: dict[str, str] = {}
        self._readers, self._single_use = graph.readers(), graph.single_use()
        self._layers: list[Layer] = []
        self._maps: dict[str, str] = {}  # for tensors that are another's bytes
        self._inputs: list[Edge] = []
        self._outputs: list[Edge] = []
        self._shapes: dict[str, MapShape] = {}
        self._absorbed: set[str] = set()
        self._images = 0

    def run(self) -> Lowered:
        declined = []
        for node in self._graph.nodes:
            try:
                if node.output not in self._absorbed and not self._cross(node):
                    self._layers.append(layer := self._layer(node))
                    origin = node.origins[0] if node.origins else -1
                    self._labels[layer.target] = self._results.get(origin, node.output)
            except Declined as reason:
                declined.append((node, str(reason)))
        inputs, outputs = tuple(self._inputs), tuple(self._outputs)
        ends = (tuple(dict.fromkeys(e.feature_map for e in edges)) for edges in (inputs, outputs))
        network = LayerList(next(ends), next(ends), tuple(self._layers), self._shapes, self._labels)
        return Lowered(network, self._images, inputs, outputs, tuple(declined))

    def _cross(self, node: Node) -> bool:
        """Whether the node only changes a type at the graph's edge, which the host does."""
        graph = self._graph
        if node.op not in (CONVERT, REINTERPRET):
            return False
        source, result = node.inputs[0], node.output
        if source in graph.inputs and (known := graph.quantization(result)):
            self._inputs.append(self._edge(source, self._map(result), known))
            self._labels[result] = source
        elif (known := graph.quantization(source)) and not graph.quantization(result):
            self._maps[result] = self._map(source)
            if result in graph.outputs:
                self._outputs.append(self._edge(result, self._computed(source, known), known))
        elif node.op == REINTERPRET and source in self._maps:
            self._maps[result] = self._maps[source]
        else:
            return False
        return True

    def _computed(self, name: str, known: Quantization) -> str:
        """The map of `name`, or a copy if it is an input, which no unit would upload."""
        source = self._map(name)
        if all(edge.feature_map != source for edge in self._inputs):
            return source
        copy = self._graph.unused_name(source)
        if copy not in self._shapes:
            self._shapes[copy] = self._shapes[source]
            self._layers.append(
                SumLayer((source,), copy, *terms_of([known], known), clamp_of(known))
            )
        return copy

    def _edge(self, tensor: str, feature_map: str, known: Quantization) -> Edge:
        kind = self._graph.types[tensor]
        return Edge(tensor, feature_map, kind.dtype.name, kind.shape, known.scale, known.zero)

    def _map(self, name: str) -> str:
        if name in self._maps:
            return self._maps[name]
        shape = self._graph.shape(name)
        if name in self._graph.constants or len(shape) not in (3, 4) or 0 in shape:
            raise Declined("the overlay works only on 1-D and 2-D feature maps")
        self._images = self._images or shape[0]
        if shape[0] != self._images:
            raise Declined("its batch differs from that of the other layers")
        self._shapes[name] = (prod(shape[2:-1]), shape[-1], shape[1])
        return name

    def _layer(self, node: Node) -> Layer:
        builders: Mapping[str, Callable[[Node], Layer]] = {
            "QConv": self._convolution,
            "Concat": self._concat,
            "Add": self._sum,
            **dict.fromkeys(_LIMITS, self._sum),
            **dict.fromkeys(("MaxPool", "AveragePool", "GlobalAveragePool"), self._pool),
        }
        if node.op not in builders or len(node.outputs) > 1:
            raise Declined(IN_FLOAT if node.op == "Conv" else NO_UNIT)
        return builders[node.op](node)

    def _source(self, name: str) -> tuple[str, Quantization]:
        if not (known := self._graph.quantization(name)):
            raise Declined(IN_FLOAT)
        return self._map(name), known

    def _result(self, node: Node) -> _Result:
        chain, low, high = [node], -inf, inf
        while not (known := self._graph.quantization(name := chain[-1].output)):
            if name not in self._single_use or self._readers[name][0].op not in _LIMITS:
                raise Declined(FLOAT_RESULT)
            chain.append(self._readers[name][0])
        for step in chain:
            least, most = self._limits(step)
            low, high = (min(max(limit, least), most) for limit in (low, high))
        self._absorbed.update(step.output for step in chain)
        return _Result(self._map(name), known, clamp_of(known, low, high))

    def _limits(self, node: Node) -> tuple[float, float]:
        if node.op not in ("Max", "Min"):
            return 0 if node.op == "Relu" else -inf, inf
        limit = self._graph.scalar(node.inputs[1])
        same_shape = self._graph.shape(node.inputs[0]) == self._graph.shape(node.output)
        if limit is None or isnan(limit) or not same_shape:
            raise Declined("the overlay clamps only to a constant")
        return (limit, inf) if node.op == "Max" else (-inf, limit)

    def _convolution(self, node: Node) -> ConvLayer:
        source, known = self._source(node.inputs[0])
        weights, scales, real_biases = (self._graph.constants[name] for name in node.inputs[1:])
        if weights.dtype != np.int8:
            raise Declined("its weights, less their zero point, do not fit signed bytes")
        window, result = window_of(node, self._graph, weights.shape[2:]), self._result(node)
        scales = scales.astype(np.float64)
        with np.errstate(all="ignore"):
            biases = np.rint(np.where(real_biases == 0, 0, real_biases / scales))
        if not (np.isfinite(scales).all() and (np.abs(biases) <= 1 << 31).all()):
            raise Declined("its biases do not fit 32 bits")
        multipliers, shifts = fixed_point(scales / result.quantization.scale)
        layer = ConvLayer(
            (source,),
            result.name,
            _sweep(window.y),
            _sweep(window.x),
            known.zero,
            weights.reshape(*weights.shape[:2], window.y.kernel, window.x.kernel),
            biases.astype(np.int64),
            multipliers,
            shifts,
            result.clamp,
        )
        if np.abs(folded_biases(layer)).max() >= 1 << 31:
            raise Declined("its biases do not fit 32 bits")
        if self._passes(layer, node.inputs[0]) > (most := self._design.main.depth):
            raise Declined(f"its window takes more than {most} passes through the array")
        return layer

    def _passes(self, layer: ConvLayer, tensor: str) -> int:
        """An upper bound on the passes through the array that one window takes."""
        array, inputs = self._design.main, layer.weights.shape[1]
        groups = self._shapes[layer.sources[0]][2] // inputs
        is_dense = tensor not in self._maps and all(
            reader.op not in ("Concat", REINTERPRET) for reader in self._readers[tensor]
        )
        if is_dense and groups == layer.x.dilation == 1:
            return layer.y.taps * pieces(layer.x.taps * inputs, array.rows)
        run = inputs * bundle_size(layer, groups, array)
        return layer.y.taps * layer.x.taps * pieces(run, array.rows)

    def _pool(self, node: Node) -> PoolLayer:
        source, known = self._source(node.inputs[0])
        kernel = node.attributes.get("kernel_shape") or self._graph.shape(node.inputs[0])[2:]
        window, reduction = window_of(node, self._graph, kernel), Reduction.MAX
        if node.op != "MaxPool":
            with_padding = node.attributes.get("count_include_pad")
            reduction = Reduction.MEAN if with_padding else Reduction.MEAN_INSIDE
            if window.taps > _LARGEST_MEAN:
                raise Declined(f"its window has over {_LARGEST_MEAN} pixels")
            if with_padding and any(
                a.reach > a.before + a.size + a.after for a in (window.y, window.x)
            ):
                raise Declined("count_include_pad is ambiguous for a window past the padding")
        result = self._result(node)
        (term,), shift = terms_of([known], result.quantization)
        y, x = _sweep(window.y), _sweep(window.x)
        return PoolLayer((source,), result.name, y, x, reduction, term, shift, result.clamp)

    def _sum(self, node: Node) -> SumLayer:
        names = node.inputs if node.op == "Add" else node.inputs[:1]
        sources, knowns = zip(*map(self._source, names), strict=True)
        if any(self._graph.shape(name) != self._graph.shape(node.output) for name in names):
            raise Declined("the overlay does not broadcast")
        result = self._result(node)
        return SumLayer(sources, result.name, *terms_of(knowns, result.quantization), result.clamp)

    def _concat(self, node: Node) -> ConcatLayer:
        sources = tuple(self._source(name)[0] for name in node.inputs)
        if node.attributes["axis"] % len(self._graph.shape(node.output)) != 1:
            raise Declined("the overlay joins only along the channels")
        return ConcatLayer(sources, self._map(node.output))


def _sweep(axis: Axis) -> Sweep:
    if max(axis.stride, axis.span, axis.before) > _LONGEST_STEP:
        raise Declined(f"its window, stride or padding is over {_LONGEST_STEP} pixels")
    return Sweep(axis.kernel, axis.stride, axis.dilation, axis.before)
