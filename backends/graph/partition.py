"""Partitions a graph between a device and the host, with as few transfers as possible."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

from duolane.backends.graph.composites import Expander, expand_composites
from duolane.backends.graph.composites.expansion import Declined
from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.passes.simplify import prune
from duolane.models.errors import UnsupportedModel

PINNED = "pinned by host_nodes"
FEEDS_HOST = "a node on the host reads it"
TOO_LITTLE = "too little work to pay for a crossing to the device"

# A crossing's cost as arithmetic at 100 GFLOP/s: about 20 us, and copying at 5 GB/s.
_FLOPS_PER_CROSSING = 2_000_000
_FLOPS_PER_BYTE = 20
_FIRST_OPSET = 7  # before it, broadcasting had other rules

# Why the device cannot run a node, as "<operator>: <cause>", or None if it can.
Decline: TypeAlias = Callable[[Node, Graph], str | None]


@dataclass(frozen=True, slots=True)
class Part:
    on_device: bool
    graph: Graph  # its inputs are the model's, or outputs of earlier parts


@dataclass(frozen=True, slots=True)
class Partition:
    parts: tuple[Part, ...]  # in running order
    reasons: Mapping[int, str]  # why each node on the host is there, by its position in the model


def divide(graph: Graph, reasons: Mapping[int, str], pinned: Collection[int] = ()) -> Partition:
    """Partition a pruned graph. `reasons` says, by position, why nodes cannot run on the device.

    Raises UnsupportedModel if no convolution or matrix product is left for the device.
    """
    reasons = dict(reasons)
    reasons |= _because(PINNED, (node for node in graph.nodes if node.origins[0] in pinned))
    if not reasons:
        return Partition((Part(True, graph),), {})

    candidates = [part.graph for part in _parts(graph, reasons) if part.on_device]
    work = [_flops(candidate) for candidate in candidates]
    if not any(work):
        raise UnsupportedModel(
            "No convolution or matrix product in the model can run on the OpenCL device. "
            f"{'; '.join(summarize(reasons))}."
        )
    heaviest = candidates[work.index(max(work))]
    for candidate, flops in zip(candidates, work, strict=True):
        if candidate is not heaviest and flops < _crossing_flops(candidate):
            own = (node for node in candidate.nodes if not _follows(node, graph, reasons))
            reasons |= _because(TOO_LITTLE, own)
    parts = _parts(graph, reasons)
    on_host = (node for part in parts if not part.on_device for node in part.graph.nodes)
    reasons = _because(FEEDS_HOST, on_host) | reasons
    return Partition(parts, dict(sorted(reasons.items())))


def unsupported_nodes(graph: Graph, decline: Decline) -> dict[int, str]:
    """The reason for each node that the device cannot run, by the node's position in the model."""
    expander = Expander(graph)
    found = {node.origins[0]: _obstacle(node, expander, decline) for node in graph.nodes}
    return {position: reason for position, reason in found.items() if reason}


def summarize(reasons: Mapping[int, str]) -> tuple[str, ...]:
    """One line for each cause, as in "LSTM (2), NonZero: there is no kernel for it"."""
    causes: dict[str, list[str]] = {}
    for reason, count in Counter(reasons.values()).items():
        op, _, cause = reason.partition(": ")
        causes.setdefault(cause, []).append(f"{op} ({count})" if count > 1 else op)
    return tuple(f"{', '.join(ops)}: {cause}" for cause, ops in causes.items())


def _obstacle(node: Node, expander: Expander, decline: Decline) -> str | None:
    if expander.graph.opset < _FIRST_OPSET and "." not in node.op:
        return f"{node.op}: opsets before {_FIRST_OPSET} are not supported"
    try:
        pieces = expander.expand(node)
    except Declined as reason:
        return f"{node.op}: {reason}"
    for piece in pieces:
        if declined := decline(piece, expander.graph):
            return node.op + declined.removeprefix(piece.op)
    return None


def _because(reason: str, nodes: Iterable[Node]) -> dict[int, str]:
    return {node.origins[0]: f"{node.op}: {reason}" for node in nodes}


def _follows(node: Node, graph: Graph, on_host: Collection[int]) -> bool:
    """Whether the node is a DequantizeLinear that is copied into each part that reads it.

    The tensor that is transferred between parts is then still quantized, and so smaller.
    """
    free = node.origins[0] not in on_host and node.output not in graph.outputs
    return free and node.op == "DequantizeLinear" and {*node.reads[1:]} <= graph.constants.keys()


def _parts(graph: Graph, on_host: Collection[int]) -> tuple[Part, ...]:
    followers = {node.output: node for node in graph.nodes if _follows(node, graph, on_host)}
    stages = min((_stages(graph, on_host, followers, last) for last in (True, False)), key=len)
    # Outputs that no node computes are constants or the model's own inputs.
    computed = graph.producers()
    leftovers = [name for name in graph.outputs if name not in computed]
    parts: list[Part] = []
    needed = set(graph.outputs)
    for nodes in reversed(stages):
        outputs = [name for node in nodes for name in node.outputs if name in needed]
        if not parts:
            outputs += [name for name in leftovers if name in graph.constants]
        copies = {name: followers[name] for n in nodes for name in n.reads if name in followers}
        in_order = sorted((*nodes, *copies.values()), key=lambda node: node.origins[0])
        part = _subgraph(graph, in_order, outputs)
        parts.append(Part(nodes[0].origins[0] not in on_host, part))
        needed.update(part.inputs)
    return tuple(reversed(parts))


def _stages(
    graph: Graph, on_host: Collection[int], followers: Collection[str], host_last: bool
) -> list[list[Node]]:
    """Group the nodes into alternating device and host stages, each node as late as possible.

    Everything that depends on a tensor of unknown shape is on the host. It therefore lands in the
    host's last stage together with that tensor's producer, and such a tensor is never transferred.
    """
    earliest_reader: dict[str, int] = {}  # stages are counted from the end
    stages: dict[int, list[Node]] = {}
    for node in reversed(graph.nodes):
        stage = max(earliest_reader.get(name, 0) for name in node.outputs)
        if node.output not in followers:
            stage += (stage % 2 == 0) != ((node.origins[0] in on_host) == host_last)
            stages.setdefault(stage, []).append(node)
        for name in node.reads:
            earliest_reader[name] = max(stage, earliest_reader.get(name, 0))
    return [stages[stage][::-1] for stage in sorted(stages, reverse=True)]


def _subgraph(graph: Graph, nodes: Sequence[Node], outputs: Iterable[str]) -> Graph:
    own = {name for node in nodes for name in node.outputs}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    inputs = tuple(name for name in read if name not in own and name not in graph.constants)
    return prune(replace(graph, inputs=inputs, outputs=tuple(outputs), nodes=tuple(nodes)))


def _flops(graph: Graph) -> int:
    """The arithmetic in convolutions and matrix products. A device gains little on the rest."""
    total, graph = 0, expand_composites(graph)
    for node in graph.nodes:
        if node.op in ("Conv", "ConvTranspose"):
            pixels = graph.shape(node.output if node.op == "Conv" else node.inputs[0])
            total += 2 * prod(pixels) * prod(graph.shape(node.inputs[1])[1:])
        elif node.op in ("Gemm", "MatMul", "QGemm"):
            depth = graph.shape(node.inputs[0])[0 if node.attributes.get("transA") else -1]
            total += 2 * prod(graph.shape(node.output)) * depth
    return total


def _crossing_flops(graph: Graph) -> int:
    """The cost of moving a part's inputs and outputs, as an equivalent amount of arithmetic."""
    tensors = [graph.types[name] for name in (*graph.inputs, *graph.outputs)]
    size_bytes = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
    return _FLOPS_PER_CROSSING + _FLOPS_PER_BYTE * size_bytes
