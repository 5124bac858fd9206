"""Turns a float16 graph into a float32 one that keeps float16 around its heavy layers.

Those layers then multiply in float16, and the passes that serve bytes remove the Converts around
them. What lies inside a fusion stays float32, which only brings it closer to the exact result.
"""

from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import (
    CONVERT,
    FLOAT,
    HALF,
    HALVES,
    Graph,
    Levels,
    Node,
    TensorType,
)

_HEAVY = ("Conv", "Gemm", "MatMul")


def as_floats(graph: Graph) -> Graph:
    """The same nodes, with float32 for every float16."""
    halves = {name for name, tensor in graph.types.items() if tensor.dtype == HALF}
    weights = {name: graph.constants[name] for name in halves & graph.constants.keys()}
    levels = {name: Levels(x, np.ones((1,) * x.ndim, FLOAT)) for name, x in weights.items()}
    return replace(
        graph,
        types={**graph.types, **{name: TensorType(FLOAT, graph.shape(name)) for name in halves}},
        constants={**graph.constants, **{name: x.astype(FLOAT) for name, x in weights.items()}},
        quantized={**graph.quantized, **levels},
    )


def type_halves(graph: Graph) -> Graph:
    halves = {name for name, tensor in graph.types.items() if tensor.dtype == HALF}
    if not halves:
        return graph
    layers = [n for n in graph.nodes if n.op in _HEAVY and n.inputs[1] in graph.constants]
    ends = {
        *graph.inputs,
        *graph.outputs,
        *(name for n in layers for name in (n.inputs[0], n.output)),
    }
    wide = as_floats(graph)
    types, constants = dict(wide.types), dict(wide.constants)
    wide = replace(wide, types=types, constants=constants)
    nodes: list[Node] = []
    widened: dict[str, str] = {}

    def twin(name: str) -> str:
        types[new := wide.unused_name(name)] = TensorType(FLOAT, graph.shape(name))
        return new

    def keep(name: str) -> Node:
        types[name], widened[name] = TensorType(HALF, graph.shape(name), HALVES), twin(name)
        return Node(CONVERT, (name,), (widened[name],))

    given = (*graph.inputs, *(name for name in graph.outputs if name in constants))
    nodes += [keep(name) for name in given if name in halves]
    constants |= {name: graph.constants[name] for name in given if name in constants}
    for node in graph.nodes:
        results = {name: twin(name) for name in node.outputs if name in halves and name in ends}
        inputs = tuple(widened.get(name, name) for name in node.inputs)
        outputs = tuple(results.get(name, name) for name in node.outputs)
        same = node.op == "Cast" and wide.types.get(inputs[0]) == wide.types.get(outputs[0])
        nodes.append(
            replace(node, op="Identity" if same else node.op, inputs=inputs, outputs=outputs)
        )
        for name, result in results.items():
            nodes += [Node(CONVERT, (result,), (name,)), keep(name)]
    return replace(wide, nodes=tuple(nodes))
