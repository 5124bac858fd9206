"""Operators that are written in terms of simpler ones, and so need no kernel of their own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from duolane.backends.graph.composites import (
    arithmetic,
    attention,
    fused,
    integers,
    movement,
    normalization,
    pooling,
    quantization,
    resize,
)
from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.ir import Graph, Node

COMPOSITES: Mapping[str, Composite] = {
    **arithmetic.COMPOSITES,
    **attention.COMPOSITES,
    **fused.COMPOSITES,
    **integers.COMPOSITES,
    **movement.COMPOSITES,
    **normalization.COMPOSITES,
    **pooling.COMPOSITES,
    **quantization.COMPOSITES,
    **resize.COMPOSITES,
}


class Expander:
    def __init__(self, graph: Graph) -> None:
        self._types, self._constants = dict(graph.types), dict(graph.constants)
        self._needed = {*graph.readers(), *graph.outputs}
        # Gains the types and the constants that expansions bring.
        self.graph = replace(graph, types=self._types, constants=self._constants)

    def expand(self, node: Node) -> list[Node]:
        """The nodes that do the work of `node`. Raises Declined."""
        if node.op not in COMPOSITES:
            return [node]
        if not all(name in self._types for name in (*node.reads, node.output)):
            raise Declined("a shape is not known ahead of time")
        expansion = Expansion(node, self.graph, self._types, self._constants)
        results = COMPOSITES[node.op](node, expansion)
        results = (results,) if isinstance(results, str) else results
        computed = {name for name, result in zip(node.outputs, results, strict=False) if result}
        if self._needed.intersection(node.outputs) - computed:
            raise Declined("its optional outputs are not supported")
        return expansion.finish(results)


def expand_composites(graph: Graph) -> Graph:
    """Replace each composite node with simpler ones. A node that is declined stays as it is."""
    expander, nodes = Expander(graph), []
    for node in graph.nodes:
        pieces = [node]
        with suppress(Declined):
            pieces = expander.expand(node)
        nodes += pieces
    return replace(expander.graph, nodes=tuple(nodes))
