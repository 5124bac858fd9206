"""Pattern matching: finds a subgraph by walking back from its last node, and replaces it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.passes.simplify import prune


@dataclass(frozen=True, slots=True)
class Matcher:
    """One attempt at a match. It records the nodes that it has visited."""

    graph: Graph
    producers: Mapping[str, Node]
    matched: list[Node] = field(default_factory=list)

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that computes `name`, if it is one of `ops`."""
        node = self.producers.get(name)
        if node is None or node.op not in ops:
            return None
        self.matched.append(node)
        return node

    def with_scalar(self, node: Node) -> tuple[str, float] | None:
        """The tensor and the constant of a binary node, if its constant has one element."""
        for tensor, constant in operand_orders(node):
            value = self.graph.scalar(constant)
            if value is not None and self.graph.shape(tensor) == self.graph.shape(node.output):
                return tensor, value
        return None


def operand_orders(node: Node) -> list[tuple[str, ...]]:
    return [node.inputs, node.inputs[::-1]] if node.op in ("Add", "Mul") else [node.inputs]


def replace_matches(graph: Graph, match: Callable[[Node, Matcher], Node | None]) -> Graph:
    """Replace each node for which `match` returns one, and drop the nodes that become unused."""
    producers, nodes = graph.producers(), []
    for node in graph.nodes:
        matcher = Matcher(graph, producers, [node])
        typed = all(name in graph.types for name in (*node.reads, node.output))
        if typed and (fused := match(node, matcher)):
            origins = sorted({origin for part in matcher.matched for origin in part.origins})
            node = replace(fused, origins=tuple(origins))
        nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))
