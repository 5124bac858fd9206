"""Dead-code elimination, and the removal of Identity nodes."""

from dataclasses import replace

from duolane.backends.graph.ir import Graph


def prune(graph: Graph) -> Graph:
    """Drop the nodes and constants that no output depends on."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if live.intersection(node.outputs):
            live.update(node.reads)
            kept.append(node)
    constants = {name: value for name, value in graph.constants.items() if name in live}
    return replace(graph, nodes=tuple(reversed(kept)), constants=constants)


def skip_identities(graph: Graph) -> Graph:
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        if node.op == "Identity" and node.output not in graph.outputs:
            same[node.output] = node.inputs[0]
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
