"""Keeps the sums of a MatMulInteger in floats, so that what follows can join its epilogue."""

from dataclasses import replace
from math import prod

import numpy as np

from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType


def skip_integer_sums(graph: Graph) -> Graph:
    """A Cast of the sums to int32 and back becomes an Identity."""
    types, constants = dict(graph.types), dict(graph.constants)
    graph = replace(graph, types=types, constants=constants)
    producers, sums = graph.producers(), set()
    nodes: list[Node] = []

    def by_column(scale: str, result: str) -> str:
        """An epilogue reads an operand with a value for each column, but not a single value."""
        if scale in constants or scale in sums or prod(graph.shape(scale)) != 1:
            return scale
        columns = graph.shape(result)[-1:]
        types[ones := graph.unused_name(result)] = TensorType(FLOAT, columns)
        constants[ones] = np.ones(columns, FLOAT)
        shape = np.broadcast_shapes(graph.shape(scale), columns)
        types[spread := graph.unused_name(result)] = TensorType(FLOAT, shape)
        nodes.append(Node("Mul", (scale, ones), (spread,)))
        return spread

    for node in graph.nodes:
        first = producers.get(node.inputs[0]) if node.op == "Cast" else None
        if first and first.attributes.get("whole") and types[node.output].dtype == FLOAT:
            node = Node("Identity", first.inputs, node.outputs, origins=node.origins)
            sums.add(node.output)
        elif node.op == "Mul" and sums.intersection(node.inputs) and node.output in types:
            node = replace(node, inputs=tuple(by_column(n, node.output) for n in node.inputs))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
