"""Builds the subgraph that replaces one composite node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType
from duolane.models.spec import Shape, Tensor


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
        self, op: str, *inputs: str, shape: Sequence[int] | None = None, **attributes: Any
    ) -> str:
        """Add a node. Its result has the first input's type, and by default the broadcast shape."""
        if shape is None:
            shape = np.broadcast_shapes(*map(self.shape, inputs))
        output = self._declare(TensorType(self.types[inputs[0]].dtype, tuple(shape)))
        self.nodes.append(Node(op, inputs, (output,), attributes))
        return output

    def cast(self, name: str, dtype: np.dtype[Any]) -> str:
        output = self._declare(TensorType(dtype, self.shape(name)))
        self.nodes.append(Node("Cast", (name,), (output,)))
        return output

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

    def take(self, name: str, axis: int, indices: Tensor) -> str:
        shape = self.resized(name, axis, len(indices))
        return self.add("Gather", name, self.constant(indices, np.int32), shape=shape, axis=axis)

    def argument(self, name: str, position: int) -> tuple[Any, ...]:
        source = self.node.input(position)
        if source and source not in self.constants:
            raise Declined("its arguments are not known ahead of time")
        return self.graph.argument(self.node, name, position)

    def finish(self, results: Sequence[str]) -> list[Node]:
        """The nodes, with `results` under the names of the composite's outputs."""
        own = {node.output for node in self.nodes}
        results = [name if name in own else self.add("Identity", name) for name in results]
        names = {old: new for old, new in zip(results, self.node.outputs, strict=False) if new}
        for old, new in names.items():
            self.types.setdefault(new, self.types[old])
        return [
            replace(
                node,
                inputs=tuple(names.get(name, name) for name in node.inputs),
                outputs=(names.get(node.output, node.output),),
                origins=self.node.origins if node.output == results[0] else (),
            )
            for node in self.nodes
        ]

    def _declare(self, tensor: TensorType) -> str:
        name = self.graph.unused_name(f"{self.node.output}~{len(self.nodes)}")
        self.types[name] = tensor
        return name


# Adds the nodes that replace one, and returns the names of its results. Raises Declined.
Composite: TypeAlias = Callable[[Node, Expansion], str | tuple[str, ...]]
