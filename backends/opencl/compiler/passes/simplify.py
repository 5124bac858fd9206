"""Removes what does nothing, and gives synonyms one spelling."""

from dataclasses import replace

from duolane.backends.opencl.compiler.graph import Graph, Node


def prune(graph: Graph) -> Graph:
    """Drop the nodes and constants that no output depends on."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if live.intersection(node.outputs):
            live.update(node.reads)
            kept.append(node)
    constants = {name: value for name, value in graph.constants.items() if name in live}
    return replace(graph, nodes=tuple(reversed(kept)), constants=constants)


def simplify(graph: Graph) -> Graph:
    used = {*graph.readers(), *graph.outputs}
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        if node.op == "Sum" and len(node.inputs) == 2:
            node = replace(node, op="Add")
        if node.op == "Dropout" and _is_off(node, graph) and used.isdisjoint(node.outputs[1:]):
            node = Node("Identity", node.inputs[:1], node.outputs[:1], origins=node.origins)
        if node.op == "Identity" and node.output not in graph.outputs:
            same[node.output] = node.inputs[0]
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _is_off(dropout: Node, graph: Graph) -> bool:
    training = dropout.input(2)
    return not training or (training in graph.constants and not graph.constants[training].any())
