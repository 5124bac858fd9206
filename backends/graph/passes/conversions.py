"""Moves the scales of QuantizeLinear and DequantizeLinear nodes into the types of tensors.

Each becomes a Convert, between floats and a quantized tensor, and a Reinterpret, between that and
the model's plain integers. Between a Q and its DQ, the two Reinterprets cancel.
"""

from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import (
    BYTE,
    CONVERT,
    FLOAT,
    REINTERPRET,
    Graph,
    Node,
    Quantization,
    TensorType,
)
from duolane.backends.graph.passes.simplify import prune


def type_quantization(graph: Graph) -> Graph:
    types, readers = dict(graph.types), graph.readers()
    typed = replace(graph, types=types)
    twins: dict[tuple[str, Quantization], str] = {}  # of plain integer tensors
    nodes: list[Node] = []

    def declare(name: str, plain: str, quantization: Quantization) -> str:
        types[name] = TensorType(BYTE, graph.shape(plain), quantization)
        twins[plain, quantization] = name
        return name

    for node in graph.nodes:
        source, quantization = node.input(0) or "", _quantization(node, graph)
        if not quantization:
            nodes.append(node)
        elif node.op == "QuantizeLinear":
            plain = node.output
            alone = plain not in graph.outputs and all(
                reader.op == "DequantizeLinear" and _quantization(reader, graph) == quantization
                for reader in readers[plain]
            )
            twin = declare(plain if alone else typed.unused_name(plain), plain, quantization)
            nodes.append(Node(CONVERT, (source,), (twin,), origins=node.origins))
            if not alone:
                nodes.append(Node(REINTERPRET, (twin,), (plain,), origins=node.origins))
        else:
            if (source, quantization) not in twins:
                twin = declare(typed.unused_name(source), source, quantization)
                nodes.append(Node(REINTERPRET, (source,), (twin,), origins=node.origins))
            inputs = (twins[source, quantization],)
            nodes.append(Node(CONVERT, inputs, node.outputs, origins=node.origins))
    return prune(replace(typed, nodes=tuple(nodes)))


def _quantization(node: Node, graph: Graph) -> Quantization | None:
    """That of a Q or DQ node between float32 and 8 bits, with one constant, ordinary scale."""
    if node.op not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    if not all(name in graph.types for name in (*node.reads, node.output)):
        return None
    ends = (graph.types[node.inputs[0]], graph.types[node.output])
    real, plain = ends if node.op == "QuantizeLinear" else ends[::-1]
    scale = graph.scalar(node.inputs[1])
    zero = graph.scalar(name) if (name := node.input(2)) else 0
    if real.dtype != FLOAT or plain.dtype not in (np.int8, np.uint8) or 0 in real.shape:
        return None
    if scale is None or zero is None or not 1e-30 < scale < 1e30:
        return None
    return Quantization(scale, int(zero) + 128 * (plain.dtype == np.int8))
