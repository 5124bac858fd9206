"""The packed graph as it is built, and what is known about each of the model's tensors.

The model is imported at two lengths. An axis runs over tokens if it has those two sizes, and a
constant may depend on the length only if the shorter one is the start of the longer one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from duolane.backends.graph.ir import Graph, Node, TensorType
from duolane.backends.graph.packing.layout import (
    COUNTS,
    FIRSTS,
    LASTS,
    OWNERS,
    POSITIONS,
    SEQUENCES,
    TOKENS,
    Form,
)
from duolane.models.spec import VARIABLE, Shape, Tensor

_INDEX = np.dtype(np.int32)
_BOOKKEEPING = {POSITIONS: TOKENS, OWNERS: TOKENS, FIRSTS: SEQUENCES, LASTS: SEQUENCES}


class NotPackable(Exception):
    """The message says why."""


class Rewriter:
    def __init__(
        self, long: Graph, short: Graph, lengths: tuple[int, int], capacity: tuple[int, int]
    ) -> None:
        self.long, self.short, self.lengths = long, short, lengths
        self._capacity = capacity
        self._nodes: list[Node] = []
        self._constants: dict[str, Tensor] = {}
        self._types = {COUNTS: TensorType(_INDEX, (len(capacity),))}
        for name, rows in _BOOKKEEPING.items():
            self._types[name] = TensorType(_INDEX, (capacity[rows],), rows=rows)
        self._lifted: dict[tuple[str, int, int], str] = {}
        self.forms: dict[str, Form] = {}
        for name in long.inputs:
            self.declare(name, next(iter(self.token_axes(name)), None))

    def finish(self) -> Graph:
        if strays := set(self.long.outputs) - self.forms.keys():
            raise NotPackable(f"the output {min(strays)!r} is a constant")
        read = {name for node in self._nodes for name in node.reads}
        inputs = (*self.long.inputs, COUNTS, *(name for name in _BOOKKEEPING if name in read))
        nodes, outputs = tuple(self._nodes), self.long.outputs
        return Graph(inputs, outputs, nodes, self._types, self._constants, self.long.opset)

    def token_axes(self, name: str) -> tuple[int, ...]:
        if name not in self.long.types or name not in self.short.types:
            raise NotPackable("a shape is not known ahead of time")
        long, short = self.long.shape(name), self.short.shape(name)
        differing = {
            axis: pair
            for axis, pair in enumerate(zip(long, short, strict=False))
            if pair[0] != pair[1]
        }
        if len(long) != len(short) or {*differing.values()} - {self.lengths}:
            raise NotPackable("an axis depends on the length, but is not as long")
        return tuple(differing)

    def cell(self, name: str, size: int = 1) -> Shape:
        """The shape of one of the tensor's rows."""
        axes = self.token_axes(name)
        return tuple(size if axis in axes else n for axis, n in enumerate(self.long.shape(name)))

    def shape(self, packed: str) -> Shape:
        return self._types[packed].shape

    def is_constant(self, name: str) -> bool:
        return name in self.long.constants

    def value(self, name: str) -> Tensor:
        """A constant at the longest length, cut down to 1 along token axes where it is uniform."""
        value, short = self.long.constants[name], self.short.constants[name]
        start = value[tuple(map(slice, short.shape))]
        if not (np.array_equal(start, short) or start.tobytes() == short.tobytes()):
            raise NotPackable("a constant depends on the length")
        for axis in self.token_axes(name):
            first = value.take([0], axis)
            value = first if (value == first).all() else value
        return value

    def varying_axis(self, name: str, rank: int | None = None) -> int | None:
        """The axis along which the tensor varies from token to token, if it had `rank` axes."""
        if self.is_constant(name):
            axes = self.token_axes(name)
            axes = tuple(axis for axis in axes if self.value(name).shape[axis] > 1)
            if len(axes) > 1:
                raise NotPackable(
                    "a constant outside attention has a value for each pair of tokens"
                )
            axis = next(iter(axes), None)
        else:
            axis = self.forms[name].axis
        return axis if axis is None or rank is None else axis + rank - len(self.long.shape(name))

    def common_axis(self, names: Sequence[str], rank: int) -> int | None:
        axes = {self.varying_axis(name, rank) for name in names} - {None}
        if len(axes) > 1:
            raise NotPackable("it combines each token with each other one")
        return next(iter(axes), None)

    def operand(self, name: str, rank: int, axis: int | None) -> str:
        """As `rows`, but a constant that is the same for all tokens stays one, and broadcasts."""
        if self.is_constant(name) and self.varying_axis(name) is None:
            return self.constant(self.value(name))
        return self.rows(name, rank, axis)

    def rows(self, name: str, rank: int, axis: int | None) -> str:
        """The tensor with `rank` axes in a row, and a row for each token if there is an `axis`."""
        kind = _kind(axis)
        if (key := (name, rank, kind)) not in self._lifted:
            cell = self.cell(name)
            packed, varies = name, self.varying_axis(name)
            if self.is_constant(name) and varies is None:
                packed = self.add("Expand", [self.constant(self.value(name))], cell, kind)
            elif self.is_constant(name) and varies is not None:
                table = np.ascontiguousarray(self.value(name)[None].swapaxes(0, varies + 1))
                packed = self.add("Gather", [self.constant(table), POSITIONS], cell, TOKENS)
            elif varies is None and kind == TOKENS:
                packed = self.add("Gather", [name, OWNERS], cell, TOKENS)
            self._lifted[key] = self.reshape(packed, (1,) * (rank - len(cell)) + cell)
        return self._lifted[key]

    def own_rows(self, name: str) -> str:
        return self.rows(name, len(self.long.shape(name)), self.varying_axis(name))

    def constant(self, value: Tensor) -> str:
        name = f"duolane/{len(self._types)}"
        self._constants[name], self._types[name] = value, TensorType(value.dtype, value.shape)
        return name

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        cell: Shape,
        kind: int | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node whose result the model has no name for. It is typed as its first input."""
        name, first = f"duolane/{len(self._types)}", self._types[inputs[0]]
        kind = first.rows if kind is None else kind
        assert kind is not None
        self._types[name] = replace(first, shape=(self._capacity[kind], *cell), rows=kind)
        self._nodes.append(Node(op, tuple(inputs), (name,), attributes))
        return name

    def reshape(self, packed: str, cell: Shape) -> str:
        return packed if self.shape(packed)[1:] == cell else self.add("Reshape", [packed], cell)

    def declare(self, name: str, axis: int | None) -> None:
        kind = _kind(axis)
        self.forms[name] = Form(self.cell(name, VARIABLE), axis)
        shape = (self._capacity[kind], *self.cell(name))
        self._types[name] = replace(self.long.types[name], shape=shape, rows=kind)

    def emit(
        self,
        node: Node,
        inputs: Sequence[str],
        axis: int | None,
        op: str = "",
        /,
        **attributes: Any,
    ) -> None:
        """Add the node that gives the model's `node.outputs`, which vary along `axis`."""
        for name in filter(None, node.outputs):
            self.declare(name, axis)
        attributes = {**({} if op else node.attributes), **attributes}
        self._nodes.append(
            replace(node, op=op or node.op, inputs=tuple(inputs), attributes=attributes)
        )


def _kind(axis: int | None) -> int:
    return SEQUENCES if axis is None else TOKENS
