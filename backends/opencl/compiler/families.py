"""The operators of each family of devices, and from them which nodes a device can run."""

from collections.abc import Collection, Mapping
from functools import partial

from duolane.backends.graph.ir import HALF, Graph, Node
from duolane.backends.graph.partition import Partition, divide, unsupported_nodes
from duolane.backends.graph.passes.halves import as_floats
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.opencl.compiler import cpu, gpu, operators, quantized
from duolane.backends.opencl.compiler.lowering import Operator
from duolane.backends.opencl.compiler.source import C_TYPES
from duolane.backends.opencl.plan import FP16, Target

NO_HALVES = f"float16 needs a device with {FP16}"

FAMILIES: Mapping[str, Mapping[str, Operator]] = {
    "cpu": {**operators.OPERATORS, **quantized.OPERATORS, **cpu.OPERATORS},
    "gpu": {**operators.OPERATORS, **quantized.OPERATORS, **gpu.OPERATORS},
}


def decline(node: Node, graph: Graph, target: Target) -> str | None:
    """Why the device cannot run `node`, or None if it can."""
    operator = FAMILIES[target.family].get(node.op)
    if operator is None:
        return f"{node.op}: there is no kernel for it"
    for name in (*node.reads, node.output):
        if name not in graph.types:
            return f"{node.op}: a shape is not known ahead of time"
        if graph.types[name].dtype == HALF and not target.takes_halves:
            return f"{node.op}: {NO_HALVES}"
        if graph.types[name].dtype not in C_TYPES:
            return f"{node.op}: {graph.types[name].dtype} is not supported"
    reason = operator.decline(node, graph)
    return f"{node.op}: {reason}" if reason else None


def obstacles(graph: Graph, target: Target) -> dict[int, str]:
    """The reason for each node of an imported graph that the target cannot run, by position."""
    typed = as_floats(graph) if target.takes_halves else graph
    return unsupported_nodes(typed, partial(decline, target=target))


def partition(graph: Graph, target: Target, pinned: Collection[int] = ()) -> Partition:
    """Divide an imported graph between the target and the host. Raises UnsupportedModel."""
    graph = prune(graph)
    return divide(graph, obstacles(graph, target), pinned)
