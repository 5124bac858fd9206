"""Computes only the token that is kept.

A classifier reads one token of its encoder's result. All that follows the last attention works on
each token alone, so the Gather can move up to there. That spares three quarters of the last layer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from duolane.backends.graph.formulas import has_formula
from duolane.backends.graph.ir import FLOAT, Graph, Node, TensorType
from duolane.models.spec import Shape


def gather_early(graph: Graph) -> Graph:
    producers, readers = graph.producers(), graph.readers()
    for kept in [node.output for node in graph.nodes if _takes_one(node, graph)]:
        gather = producers[kept]
        rank = len(graph.shape(gather.inputs[0]))
        axis = gather.attributes.get("axis", 0) % rank - rank  # from the end, as operands broadcast
        narrowed = _needed_only_by(gather, axis, graph, producers, readers)
        if any(node.op == "MatMul" for node in narrowed.values()):
            graph = _move_up(gather, axis, narrowed, graph)
            producers, readers = graph.producers(), graph.readers()
    return graph


def _takes_one(node: Node, graph: Graph) -> bool:
    is_typed = node.op == "Gather" and node.output in graph.types
    return is_typed and graph.scalar(node.inputs[1]) is not None


def _move_up(gather: Node, axis: int, narrowed: Collection[str], graph: Graph) -> Graph:
    whole, index = gather.inputs
    types, constants, nodes = dict(graph.types), dict(graph.constants), []
    graph = replace(graph, types=types, constants=constants)
    indices = graph.unused_name(f"{gather.output}~index")
    constants[indices] = constants[index].reshape(1)
    types[indices] = replace(types[index], shape=(1,))
    names: dict[str, str] = {}

    def one_token_of(name: str) -> str:
        """Under a new name, since the check at load compares tensors by the model's names."""
        if name not in names:
            shape, names[name] = list(graph.shape(name)), graph.unused_name(f"{name}~token")
            shape[axis] = 1
            types[names[name]] = TensorType(FLOAT, tuple(shape))
            if name not in narrowed:
                along = {"axis": axis + len(shape)}
                nodes.append(Node("Gather", (name, indices), (names[name],), along))
        return names[name]

    for node in graph.nodes:
        if node is gather:
            node = Node("Reshape", (names[whole],), node.outputs, origins=node.origins)
        elif node.output in narrowed:
            inputs = [one_token_of(x) if x in _along(node, axis, graph) else x for x in node.inputs]
            node = replace(node, inputs=tuple(inputs), outputs=(one_token_of(node.output),))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _needed_only_by(
    gather: Node,
    axis: int,
    graph: Graph,
    producers: Mapping[str, Node],
    readers: Mapping[str, Sequence[Node]],
) -> dict[str, Node]:
    """By their results, the nodes that work on each token alone, and that nothing else reads."""
    found: dict[str, Node] = {}
    pending = [gather.inputs[0]]
    while pending:
        name = pending.pop()
        if name in found or name in graph.outputs or name not in producers:
            continue
        is_private = all(user is gather or user.output in found for user in readers[name])
        if is_private and _is_by_token(node := producers[name], axis, graph):
            found[name] = node
            pending += _along(node, axis, graph)
    return found


def _is_by_token(node: Node, axis: int, graph: Graph) -> bool:
    tensors = [graph.types.get(name) for name in (*node.reads, node.output)]
    if not all(tensor and tensor.dtype == FLOAT for tensor in tensors):
        return False
    shape, varying = graph.shape(node.output), _along(node, axis, graph)
    if not _has_tokens(shape, axis) or any(name in graph.constants for name in varying):
        return False
    if node.op == "MatMul":
        weights = graph.constants.get(node.inputs[1])
        return axis < -1 and weights is not None and weights.ndim == 2
    if node.op == "Normalize":
        return axis + len(shape) not in {each % len(shape) for each in node.attributes["axes"]}
    return has_formula(node, graph)


def _along(node: Node, axis: int, graph: Graph) -> list[str]:
    """The operands that have a value for each token."""
    operands = node.inputs[:1] if node.op == "MatMul" else node.reads
    return [name for name in operands if _has_tokens(graph.shape(name), axis)]


def _has_tokens(shape: Shape, axis: int) -> bool:
    return len(shape) >= -axis and shape[axis] > 1
