"""Gives run-time rows to a graph that was imported for a whole batch, such as one of pictures.

The model's rows are known to be independent. So the graph stays as it is, and only learns which
tensors have a row for each of the batch's, so that their kernels can skip those not in use.
"""

from dataclasses import replace

import numpy as np

from duolane.backends.graph.ir import Graph, TensorType
from duolane.backends.graph.packing.layout import COUNTS, SEQUENCES, Form, PackedLayout
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Shape


def batch(whole: Graph, half: Graph, capacity: int) -> tuple[Graph, PackedLayout]:
    """The graphs are one model's after all passes, for `capacity` rows and for half as many."""
    if [(n.op, n.outputs) for n in whole.nodes] != [(n.op, n.outputs) for n in half.nodes]:
        raise UnsupportedModel("The model's nodes depend on the size of the batch.")
    made = (name for node in whole.nodes for name in node.outputs if name in whole.types)
    names = (*whole.inputs, *made)
    leading = [n for n in names if _leads(whole.shape(n), half.shape(n))]
    rows = [name for name in leading if whole.shape(name)[0] == capacity]
    if strays := {*whole.inputs, *whole.outputs} - {*rows}:
        raise UnsupportedModel(f"The tensor {min(strays)!r} does not have the batch's rows.")
    types = {**whole.types, COUNTS: TensorType(np.dtype(np.int32), (2,))}
    # A kernel tells rows by the first axis. If the batch ever leaves it, all rows are computed.
    if len(leading) == len(names):
        types |= {name: replace(types[name], rows=SEQUENCES) for name in rows}
    forms = {name: Form((1, *whole.shape(name)[1:]), None) for name in rows}
    graph = replace(whole, inputs=(*whole.inputs, COUNTS), types=types, usual_rows=(capacity,) * 2)
    return graph, PackedLayout(0, (capacity, capacity), forms)


def _leads(whole: Shape, half: Shape) -> bool:
    """Whether the batch is in the first axis alone."""
    return bool(whole and half) and whole == (2 * half[0], *half[1:])
