"""Element-wise operators with more than two inputs, or with nothing to do."""

from functools import partial, reduce

from duolane.backends.graph.composites.sketch import Composite, Declined, Sketch
from duolane.backends.graph.ir import FLOAT, LARGEST, Node


def _pairwise(op: str, node: Node, sketch: Sketch) -> str:
    return reduce(partial(sketch.add, op), node.inputs)


def _mean(node: Node, sketch: Sketch) -> str:
    return sketch.add("Div", _pairwise("Add", node, sketch), sketch.constant(len(node.inputs)))


def _clip(node: Node, sketch: Sketch) -> str:
    x = node.inputs[0]
    for op, name, position, widest in (("Max", "min", 1, -LARGEST), ("Min", "max", 2, LARGEST)):
        if name in node.attributes:
            x = sketch.add(op, x, sketch.constant(node.attributes[name]))
        elif bound := node.input(position):
            x = sketch.add(op, x, bound, shape=sketch.shape(x))
        elif sketch.types[x].dtype == FLOAT:  # a bound that is left out still stops an infinity
            x = sketch.add(op, x, sketch.constant(widest))
    return x


def _dropout(node: Node, sketch: Sketch) -> str:
    if any(sketch.argument("training_mode", 2)):
        raise Declined("training mode is not supported")
    return node.inputs[0]


def _cast_like(node: Node, sketch: Sketch) -> str:
    return sketch.add("Cast", node.inputs[0])


COMPOSITES: dict[str, Composite] = {
    "Sum": partial(_pairwise, "Add"),
    "Max": partial(_pairwise, "Max"),
    "Min": partial(_pairwise, "Min"),
    "Mean": _mean,
    "Clip": _clip,
    "Dropout": _dropout,
    "CastLike": _cast_like,
}
