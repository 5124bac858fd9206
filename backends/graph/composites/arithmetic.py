"""Element-wise operators as binary ones: Sum, Max, Min, Mean and Clip. Also Dropout, CastLike."""

from functools import partial, reduce

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.ir import FLOAT, LARGEST, Node


def _pairwise(op: str, node: Node, expansion: Expansion) -> str:
    return reduce(partial(expansion.add, op), node.inputs)


def _mean(node: Node, expansion: Expansion) -> str:
    return expansion.add(
        "Div", _pairwise("Add", node, expansion), expansion.constant(len(node.inputs))
    )


def _clip(node: Node, expansion: Expansion) -> str:
    x = node.inputs[0]
    for op, name, position, widest in (("Max", "min", 1, -LARGEST), ("Min", "max", 2, LARGEST)):
        if name in node.attributes:
            x = expansion.add(op, x, expansion.constant(node.attributes[name]))
        elif bound := node.input(position):
            x = expansion.add(op, x, bound, shape=expansion.shape(x))
        elif expansion.types[x].dtype == FLOAT:  # a bound that is left out still stops an infinity
            x = expansion.add(op, x, expansion.constant(widest))
    return x


def _dropout(node: Node, expansion: Expansion) -> str:
    if any(expansion.argument("training_mode", 2)):
        raise Declined("training mode is not supported")
    return node.inputs[0]


def _cast_like(node: Node, expansion: Expansion) -> str:
    return expansion.add("Cast", node.inputs[0])


COMPOSITES: dict[str, Composite] = {
    "Sum": partial(_pairwise, "Add"),
    "Max": partial(_pairwise, "Max"),
    "Min": partial(_pairwise, "Min"),
    "Mean": _mean,
    "Clip": _clip,
    "Dropout": _dropout,
    "CastLike": _cast_like,
}
