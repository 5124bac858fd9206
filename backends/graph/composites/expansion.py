"""Builds the subgraph that replaces one composite node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from duolane.backends.graph.ir import FLOAT, Graph, Node, Quantization, TensorType
from duolane.models.spec import Shape, Tensor

_PRODUCTS = ("Gemm", "MatMul", "QGemm")


class Declined(Exception):
    """The device cannot run this use of the operator. The message says why."""


@dataclass(frozen=True, slots=True)
class Expansion:
    """The nodes that will replace `node`, as they are added."""

    node: Node
    graph: Graph
    types: dict[str, TensorType]  # the graph's own, as are the constants
    constants: dict[str, Tensor]
    nodes: list[Node] = field(default_factory=list)

    def add(
        self,
        op: str,
        *inputs: str,
        shape: Sequence[int] | None = None,
        dtype: np.dtype[Any] | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node. By default its result has the first input's type and the broadcast shape."""
        if shape is None:
            try:
                shape = np.broadcast_shapes(*map(self.shape, inputs))
            except ValueError as error:
                raise Declined("its shapes do not match") from error
        dtype = self.types[inputs[0]].dtype if dtype is None else dtype
        output = self._declare(TensorType(dtype, tuple(shape)))
        self.nodes.append(Node(op, inputs, (output,), attributes))
        return output

    def cast(self, name: str, dtype: np.dtype[Any]) -> str:
        return self.retype("Cast", name, dtype)

    def retype(
        self, op: str, name: str, dtype: np.dtype[Any], quantization: Quantization | None = None
    ) -> str:
        output = self._declare(TensorType(dtype, self.shape(name), quantization))
        self.nodes.append(Node(op, (name,), (output,)))
        return output

    def plus(self, name: str, optional: str | None) -> str:
        return self.add("Add", name, optional) if optional else name

    def compare(self, op: str, left: str, right: str) -> str:
        return self.add(op, left, right, dtype=np.dtype(np.bool_))

    def where(self, condition: str, chosen: str, other: str) -> str:
        return self.add("Where", condition, chosen, other, dtype=self.types[chosen].dtype)

    def constant(self, value: ArrayLike, dtype: DTypeLike = FLOAT) -> str:
        array = np.asarray(value, dtype)
        name = self._declare(TensorType(array.dtype, array.shape))
        self.constants[name] = array
        return name

    def shape(self, name: str) -> Shape:
        return self.types[name].shape

    def resized(self, name: str, axis: int, size: int) -> Shape:
        """The tensor's shape with one size changed."""
        shape = self.shape(name)
        return (*shape[:axis], size, *shape[axis + 1 :])

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", name, shape=shape)

    def transpose(self, name: str, order: tuple[int, ...]) -> str:
        """A constant stays one, so that a product can still pack it. So it does in `part`."""
        if order == tuple(sorted(order)):
            return name
        if (value := self.constants.get(name)) is not None:
            return self.constant(value.transpose(order), value.dtype)
        shape = [self.shape(name)[axis] for axis in order]
        return self.add("Transpose", name, shape=shape, perm=order)

    def part(self, name: str, axis: int, start: int, stop: int) -> str:
        if stop > self.shape(name)[axis]:
            raise Declined("its shapes do not match")
        # Even a whole constant is copied, so that the graph has one form at every length.
        if (value := self.constants.get(name)) is not None:
            return self.constant(value.take(range(start, stop), axis), value.dtype)
        if stop - start == self.shape(name)[axis]:
            return name
        shape = self.resized(name, axis, stop - start)
        return self.add("Slice", name, shape=shape, starts=(start,), ends=(stop,), axes=(axis,))

    def take(self, name: str, axis: int, indices: Tensor) -> str:
        shape = self.resized(name, axis, len(indices))
        return self.add("Gather", name, self.constant(indices, np.int32), shape=shape, axis=axis)

    def known(self, name: str) -> Tensor:
        if name not in self.constants:
            raise Declined("its arguments are not known ahead of time")
        return self.constants[name]

    def argument(self, name: str, position: int) -> tuple[Any, ...]:
        source = self.node.input(position)
        if source and source not in self.constants:
            raise Declined("its arguments are not known ahead of time")
        return self.graph.argument(self.node, name, position)

    def finish(self, results: Sequence[str]) -> list[Node]:
        """The nodes, with `results` under the names of the composite's outputs."""
        own = {"", *(node.output for node in self.nodes)}
        results = [name if name in own else self.add("Identity", name) for name in results]
        pairs = zip(results, self.node.outputs, strict=False)
        names = {old: new for old, new in pairs if old and new}
        # Reports give a node the time of the pieces that name it, so the costly ones must.
        named = {results[0], *(node.output for node in self.nodes if node.op in _PRODUCTS)}
        for old, new in names.items():
            self.types.setdefault(new, self.types[old])
        return [
            replace(
                node,
                inputs=tuple(names.get(name, name) for name in node.inputs),
                outputs=(names.get(node.output, node.output),),
                origins=self.node.origins if node.output in named else (),
            )
            for node in self.nodes
        ]

    def _declare(self, tensor: TensorType) -> str:
        name = self.graph.unused_name(f"{self.node.output}~{len(self.nodes)}")
        self.types[name] = tensor
        return name


# Adds the nodes that replace one, and returns the names of its results, with "" for one that it
# cannot compute. Raises Declined.
Composite: TypeAlias = Callable[[Node, Expansion], str | tuple[str, ...]]
