"""The compiler's intermediate representation: nodes in running order, over typed tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from duolane.models.spec import Shape, Tensor

FLOAT: np.dtype[Any] = np.dtype(np.float32)
HALF: np.dtype[Any] = np.dtype(np.float16)
BYTE: np.dtype[Any] = np.dtype(np.uint8)
LARGEST = float(np.finfo(FLOAT).max)

CONVERT = "Convert"  # the same real values, rounded to another type
REINTERPRET = "Reinterpret"  # the same integers, with or without a quantization


@dataclass(frozen=True, slots=True)
class Quantization:
    """A byte q stands for scale * (q - zero). A model's signed bytes are shifted by 128."""

    scale: float
    zero: int
    dtype: np.dtype[Any] = BYTE


HALVES = Quantization(1, 0, HALF)  # float16 is one more way to store real values in less room


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: np.dtype[Any]
    shape: Shape
    quantization: Quantization | None = None
    rows: int | None = None  # if a count that is known only at run time says how many are in use

    @property
    def is_real(self) -> bool:
        return self.dtype == FLOAT or self.quantization is not None


@dataclass(frozen=True, slots=True)
class Levels:
    """The integers that a constant was dequantized from: it equals values * scale."""

    values: Tensor  # less their zero point; int16 if they had 8 bits or fewer, or float16
    scale: Tensor  # of the same rank


@dataclass(frozen=True, slots=True)
class EpilogueStep:
    """One element-wise operation that is fused into a node, and applied to its result."""

    formula: str  # OpenCL C, in which {a} is that value and {b} the operand
    operand: str | None = None


@dataclass(frozen=True, slots=True)
class Node:
    op: str  # an ONNX operator, "domain.Name" outside the default domain, or one made by a pass
    inputs: tuple[str, ...]  # "" stands for an optional input that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    origins: tuple[int, ...] = ()  # the model's nodes that this one stands for, by position
    epilogue: tuple[EpilogueStep, ...] = ()  # applied to the result before it is stored
    captures: tuple[str, ...] = ()  # tensors that its subgraphs read from the graph around them

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def reads(self) -> tuple[str, ...]:
        operands = (step.operand for step in self.epilogue)
        return tuple(name for name in (*self.inputs, *operands, *self.captures) if name)

    def input(self, index: int) -> str | None:
        """The name of an optional input, or None if it is left out."""
        return (self.inputs[index] or None) if index < len(self.inputs) else None


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    types: Mapping[str, TensorType]  # lacks the tensors whose shape depends on the data
    constants: Mapping[str, Tensor]
    opset: int
    quantized: Mapping[str, Levels] = field(default_factory=dict)  # for some of the constants
    # For each kind of run-time rows, the count to choose kernels for.
    usual_rows: tuple[int, ...] = (1, 1)

    def shape(self, name: str) -> Shape:
        return self.types[name].shape

    def quantization(self, name: str) -> Quantization | None:
        return self.types[name].quantization if name in self.types else None

    def unused_name(self, stem: str) -> str:
        while stem in self.types:
            stem += "'"
        return stem

    def scalar(self, name: str) -> float | None:
        """The value of a constant that has one element."""
        value = self.constants.get(name)
        if value is None or value.size != 1 or value.dtype.kind not in "fiu":
            return None
        return float(value.item())

    def argument(self, node: Node, name: str, position: int) -> tuple[Any, ...]:
        """A list argument: an attribute in early opsets, and a constant input in later ones."""
        if source := node.input(position):
            return tuple(self.constants[source].reshape(-1).tolist())
        return tuple(node.attributes.get(name, ()))

    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def readers(self) -> Mapping[str, list[Node]]:
        """The nodes that read each tensor, once for each time that they do."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return readers

    def single_use(self) -> set[str]:
        """Tensors that are read exactly once, so that a fusion may do away with them."""
        once = {name for name, nodes in self.readers().items() if len(nodes) == 1}
        return once - set(self.outputs)


def softmax_axes(node: Node, graph: Graph) -> tuple[int, ...]:
    rank = len(graph.shape(node.inputs[0]))
    if graph.opset >= 13:
        return (node.attributes.get("axis", -1) % rank,)
    return tuple(range(rank))[node.attributes.get("axis", 1) :]


def reduced_axes(node: Node, graph: Graph) -> tuple[int, ...]:
    rank = len(graph.shape(node.inputs[0]))
    if node.op.startswith("Global"):
        return tuple(range(2, rank))
    axes = graph.argument(node, "axes", 1)
    if axes or node.attributes.get("noop_with_empty_axes"):
        return tuple(sorted({axis % rank for axis in axes}))
    return tuple(range(rank))
