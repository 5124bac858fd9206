"""Attention as two matrix products around a softmax.

The CPU's single kernel keeps a query's scores in private memory, of which a GPU has too little.
"""

from duolane.backends.graph.formulas import literal
from duolane.backends.graph.ir import Node
from duolane.backends.opencl.compiler.coding import Coding
from duolane.backends.opencl.compiler.epilogue import Epilogue
from duolane.backends.opencl.compiler.gpu.matmul import multiply
from duolane.backends.opencl.compiler.lowering import Lowering, Operator, floats_only
from duolane.backends.opencl.compiler.operators.walks import walk_elements, walk_lines


def _lower(node: Node, lowering: Lowering) -> None:
    q, k, v = (lowering.view(name) for name in node.inputs[:3])
    *batch, queries, _ = lowering.graph.shape(node.output)
    depth, keys = k.shape[-2:]
    scores, shares = (lowering.scratch((*batch, queries, keys)) for _ in range(2))
    scaling = Epilogue((f"v *= {literal(node.attributes['scale'])};",))
    multiply(lowering, q.broadcast((*batch, queries, depth)), k, scores, scaling)
    for mask in node.inputs[3:]:
        reads, scores = {"x": scores, "mask": lowering.view(mask)}, lowering.scratch(scores.shape)
        floats, statements = dict.fromkeys(("y", *reads), Coding()), ["v += mask_value;"]
        walk_elements("map.cl", lowering, reads, scores, statements=statements, codings=floats)
    walk_lines("softmax.cl", lowering, {"x": scores}, shares, [len(batch) + 1])
    if node.attributes["guarded"]:
        reads, shares = {"x": shares}, lowering.scratch(shares.shape)
        floats, statements = dict.fromkeys("xy", Coding()), ["v = v != v ? 0.0f : v;"]
        walk_elements("map.cl", lowering, reads, shares, statements=statements, codings=floats)
    multiply(lowering, shares, v, lowering.output(node.output), Epilogue())


OPERATORS = {"FusedAttention": Operator(_lower, floats_only)}
