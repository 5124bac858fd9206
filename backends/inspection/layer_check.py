"""Compares each layer of a built plan with ONNX Runtime.

Comparing only the outputs proves little: they may be empty or constant, and in an INT8 model one
different rounding grows until two correct results differ by a fifth. So ONNX Runtime computes each
layer from the plan's own inputs to that layer, and errors cannot accumulate or be masked.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from duolane.backends.graph.composites.integers import INTEGER_PRODUCTS
from duolane.backends.graph.contrib import MICROSOFT
from duolane.backends.graph.exporter import export_part
from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.partition import Partition
from duolane.backends.hybrid import TracingRunner
from duolane.backends.inspection import dynamic
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.processing.compare import ROUNDING, largest
from duolane.models.spec import Tensor, Tensors

_BYTES_AT_ONCE = 256 << 20  # of layers and their weights
_HEAVY = {"Attention", "Conv", "ConvTranspose", "Gemm", "MatMul", *INTEGER_PRODUCTS}
_HEAVY |= {MICROSOFT + op for op in ("Attention", "FusedGemm", "FusedMatMul", "MultiHeadAttention")}
# ONNX Runtime approximates these to a fixed number of decimals, however small their results are.
_APPROXIMATED, _DECIMALS = {"Sigmoid", "Tanh", "Erf", "Gelu", "Elu", "Selu", "Celu", "Mish"}, 1e-6
_APPROXIMATED |= {
    MICROSOFT + op for op in ("BiasGelu", "FastGelu", "FusedGemm", "Gelu", "QuickGelu")
}
_HIDDEN_TIES = 2  # in one row, of a product that quantizes its own input
_TIE = 1 / 16  # of a step: a value so close to a tie may be rounded either way
_RARELY_ROUNDED, _RARELY_TIPPED = 1e-3, 1e-5  # shares of a layer; see _problem


def check_layers(
    model: onnx.ModelProto,
    graph: Graph,
    divided: Partition,
    plan: TracingRunner,
    trials: Iterable[Tensors],
) -> None:
    """Raises UnsupportedModel unless every layer on the device agrees with ONNX Runtime.

    `trials` are sets of inputs, and must be iterable more than once. They are tried in order until
    every layer has given a result that is not constant.
    """
    parts = [part.graph for part in divided.parts if part.on_device]
    shown = {*plan.layers, *(name for part in parts for name in part.outputs)}
    made = (name for part in parts for node in part.nodes for name in node.outputs)
    layers = [name for name in made if name in shown and 0 not in graph.shape(name)]
    known = {*layers, *graph.inputs, *(name for part in parts for name in part.inputs)}
    producers = graph.producers()
    steps = {name: _nodes_behind(name, producers, known) for name in layers}
    for batch in _in_batches(steps, graph):
        with closing(_LayerBounds(model, graph, batch, known)) as reference:
            _check_batch(batch, reference, plan, trials)


def is_informative(tensor: Tensor) -> bool:
    """Whether the values vary enough that a wrong plan is unlikely to match them by chance."""
    if tensor.dtype.kind == "O":
        return len({*tensor.flat}) > (tensor.size > 1)
    values = tensor[np.isfinite(tensor)] if tensor.dtype.kind == "f" else tensor.reshape(-1)
    return bool(values.any() if tensor.size == 1 else (values != values[:1]).any())


class _LayerBounds:
    """Computes some layers on ONNX Runtime, each from given inputs and not from the others."""

    def __init__(
        self, model: onnx.ModelProto, graph: Graph, steps: dict[str, list[Node]], known: set[str]
    ) -> None:
        by_position = {node.origins[0]: node for nodes in steps.values() for node in nodes}
        nodes = tuple(node for _, node in sorted(by_position.items()))
        reads = dict.fromkeys(name for node in nodes for name in node.reads)
        quantizers = [node for node in nodes if node.op == dynamic.QUANTIZE]
        reads |= dict.fromkeys(name for node in quantizers for name in node.outputs[1:])
        constants = {name: graph.constants[name] for name in reads if name in graph.constants}
        self.inputs = tuple(name for name in reads if name in known)
        self.types = graph.types
        self._results = {name: f"{name}~expected" for name in steps}
        outputs = tuple(self._results.values())
        part = replace(graph, inputs=self.inputs, outputs=outputs, nodes=nodes, constants=constants)
        proto = export_part(part, model)
        dynamic.use_unsigned_weights(proto.graph)
        for node in proto.graph.node:
            node.output[:] = [f"{n}~expected" if n in known else n for n in node.output]
        self._nudges = _add_nudges(proto.graph, graph)
        for imported, node in zip(nodes, list(proto.graph.node), strict=False):
            if imported.op == dynamic.QUANTIZE:
                nudge = dynamic.nudge_rounding(proto.graph, node, imported.outputs)
                self._nudges[nudge] = np.asarray(_TIE, np.float32)
        self._constants = constants
        self._runner = SessionRunner(open_session(proto.SerializeToString(), 1, fuse=False))

    def bounds(self, tensors: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
        """The lowest and highest correct value of each element, as ties are rounded down or up."""
        given = {name: tensors[name] for name in self.inputs}
        bounds: dict[str, tuple[Tensor, Tensor]] = {}
        for signs in _directions(len(self._nudges)):
            nudges = zip(self._nudges.items(), signs, strict=True)
            run = self._runner.run(given | {n: np.asarray(x * sign) for (n, x), sign in nudges})
            for name, result in self._results.items():
                low = high = run[result]
                if name in bounds:
                    low, high = np.minimum(bounds[name][0], low), np.maximum(bounds[name][1], high)
                bounds[name] = low, high
        return bounds

    def hidden_ties(self, nodes: Iterable[Node], tensors: Tensors) -> float:
        """How far ties may move a layer whose product rounds its input where no one can see it."""
        distance = 0.0
        for node in nodes:
            if node.op == MICROSOFT + dynamic.PRODUCT and node.inputs[0] in tensors:
                x = tensors[node.inputs[0]]
                step = (float(x.max(initial=0)) - float(x.min(initial=0))) / 255
                weights, scales = (self._constants[name] for name in node.inputs[1:3])
                zeros = self._constants[name] if (name := node.input(3)) else 0
                distance += _HIDDEN_TIES * step * largest((weights.astype("f") - zeros) * scales)
        return distance if np.isfinite(distance) else 0

    def close(self) -> None:
        self._runner.close()


def _check_batch(
    steps: dict[str, list[Node]],
    reference: _LayerBounds,
    plan: TracingRunner,
    trials: Iterable[Tensors],
) -> None:
    operators = {name: dict.fromkeys(node.op for node in nodes) for name, nodes in steps.items()}
    unproved = dict.fromkeys(steps)
    for inputs in trials:
        traced = plan.trace(inputs, {*steps, *reference.inputs})
        tensors = {
            name: _as_type(x, reference.types[name].dtype)
            for name, x in {**inputs, **traced}.items()
            if name in steps or name in reference.inputs
        }
        try:
            bounds = reference.bounds(tensors)
        except BadInput as error:
            raise UnsupportedModel(
                f"The OpenCL plan's layers cannot be checked. {error}"
            ) from error
        for name, (low, high) in bounds.items():
            floor = _DECIMALS if _APPROXIMATED.intersection(operators[name]) else 0
            floor += reference.hidden_ties(steps[name], tensors)
            if problem := _problem(low, high, tensors[name], floor):
                raise UnsupportedModel(
                    "The OpenCL plan disagrees with ONNX Runtime: "
                    f"the layer {name!r} ({', '.join(operators[name])}) {problem}."
                )
            if name in unproved and is_informative(low):
                del unproved[name]
        if not unproved:
            return
    # A mask or a comparison may well be the same throughout. Weights must be seen at work.
    for name in unproved:
        if _HEAVY.intersection(operators[name]):
            raise UnsupportedModel(
                f"The OpenCL plan cannot be checked: on every input that was tried, {name!r} is "
                "all one value or not finite. Upload `samples` on which it varies."
            )


def _problem(low: Tensor, high: Tensor, got: Tensor, floor: float) -> str | None:
    """How `got` lies outside the bounds, or None if rounding explains it.

    A few elements may lie outside. Where a layer rounds twice, ties may fall in a combination that
    was not tried, and the last bit of a sum may flip a step function.
    """
    if got.shape != low.shape:
        return f"has the shape {list(got.shape)}, not {list(low.shape)}"
    is_float = got.dtype.kind == "f"
    rounding = ROUNDING[got.itemsize] * largest(high) + floor if is_float else 0
    suspects = (got != low) & (got != high)
    if is_float:
        with np.errstate(invalid="ignore", over="ignore"):
            suspects &= ~(np.abs(got - low) <= rounding) & ~(np.isnan(got) & np.isnan(low))
    least, most, values = (x[suspects].astype(float) for x in (low, high, got))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.maximum(least - values, values - most)
        gaps = gaps[~(gaps <= rounding)]
        if not gaps.size:
            return None
        widest = largest(np.subtract(high, low, dtype=np.float32))
    near = np.count_nonzero(gaps <= widest + rounding)
    if near <= 1 + _RARELY_ROUNDED * got.size and gaps.size - near <= _RARELY_TIPPED * got.size:
        return None
    return f"is off by up to {gaps.max():.3g} in {gaps.size} of its {got.size} values"


def _nodes_behind(layer: str, producers: Mapping[str, Node], known: Collection[str]) -> list[Node]:
    """The nodes that compute `layer` from the `known` tensors."""
    found: dict[int, Node] = {}
    pending = [layer]
    while pending:
        node = producers[pending.pop()]
        if node.origins[0] not in found:
            found[node.origins[0]] = node
            pending += (name for name in node.reads if name in producers and name not in known)
    return [node for _, node in sorted(found.items())]


def _in_batches(steps: dict[str, list[Node]], graph: Graph) -> Iterator[dict[str, list[Node]]]:
    batch, size_bytes = {}, 0
    for name, nodes in steps.items():
        batch[name] = nodes
        weights = (n for node in nodes for n in node.reads if n in graph.constants)
        for tensor in (graph.types[each] for each in (name, *weights)):
            size_bytes += prod(tensor.shape) * tensor.dtype.itemsize
        if size_bytes >= _BYTES_AT_ONCE:
            yield batch
            batch, size_bytes = {}, 0
    if batch:
        yield batch


def _add_nudges(proto: onnx.GraphProto, graph: Graph) -> dict[str, Tensor]:
    """Add an input that offsets what each QuantizeLinear rounds. Returns each offset's size."""
    nudges = {}
    for node in [node for node in proto.node if node.op_type == "QuantizeLinear"]:
        x, scale = node.input[:2]
        if scale in graph.constants and (dtype := graph.types[x].dtype).kind == "f":
            nudge, node.input[0] = f"{node.output[0]}~nudge", f"{node.output[0]}~nudged"
            nudges[nudge] = np.asarray(_TIE * np.abs(graph.constants[scale]).min(), dtype)
            element = helper.np_dtype_to_tensor_dtype(dtype)
            proto.input.append(helper.make_tensor_value_info(nudge, element, ()))
            proto.node.append(helper.make_node("Add", [x, nudge], [node.input[0]]))
    return nudges


def _directions(count: int) -> list[list[int]]:
    """The signs of the offsets, for each run."""
    if not count:
        return [[]]
    alternating = [(-1) ** i for i in range(count)]
    return [[0] * count, [1] * count, [-1] * count, alternating, [-sign for sign in alternating]]


def _as_type(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Convert a traced tensor to the model's type. Plans store int8 plus 128, and widen halves."""
    if tensor.dtype == np.uint8 and dtype == np.int8:
        return np.asarray(tensor ^ 128).view(np.int8)
    with np.errstate(over="ignore"):
        return tensor.astype(dtype, copy=False)
