"""Padding, tiling and pixel shuffles, as views, look-ups and Concat."""

from itertools import chain

import numpy as np

from duolane.backends.graph.composites.expansion import Composite, Declined, Expansion
from duolane.backends.graph.ir import Node


def _pad(node: Node, expansion: Expansion) -> str:
    x, mode = node.inputs[0], node.attributes.get("mode", "constant")
    rank, pads = len(expansion.shape(x)), expansion.argument("pads", 1)
    axes = [axis % rank for axis in expansion.argument("axes", 3)] or range(rank)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Declined("its mode is not supported")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        # A negative pad crops.
        kept = np.arange(max(0, -before), expansion.shape(x)[axis] - max(0, -after))
        margins = (max(0, before), max(0, after))
        if not kept.size:
            raise Declined("a tensor is empty")
        if mode != "constant" and (before or after):
            x = expansion.take(x, axis, np.pad(kept, margins, mode))
            continue
        if min(before, after) < 0:
            x = expansion.take(x, axis, kept)
        if any(margins):
            x = _between_fillers(x, axis, margins, expansion)
    return x


def _between_fillers(x: str, axis: int, margins: tuple[int, int], expansion: Expansion) -> str:
    node, dtype = expansion.node, expansion.types[x].dtype
    value = node.input(2) or expansion.constant(node.attributes.get("value", 0), dtype)
    before, after = (
        expansion.add("Expand", value, shape=expansion.resized(x, axis, n)) for n in margins
    )
    shape = expansion.resized(x, axis, expansion.shape(x)[axis] + sum(margins))
    return expansion.add("Concat", before, x, after, shape=shape, axis=axis)


def _tile(node: Node, expansion: Expansion) -> str:
    sizes, repeats = expansion.shape(node.inputs[0]), expansion.argument("repeats", 1)
    spaced = expansion.reshape(node.inputs[0], [*chain.from_iterable((1, size) for size in sizes)])
    repeated = expansion.add("Expand", spaced, shape=[*chain(*zip(repeats, sizes, strict=True))])
    return expansion.reshape(repeated, expansion.shape(node.output))


def _depth_to_space(node: Node, expansion: Expansion) -> str:
    batch, channels, height, width = expansion.shape(node.inputs[0])
    block = node.attributes["blocksize"]
    depth = channels // block**2
    if node.attributes.get("mode") == "CRD":
        return _shuffle((batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), expansion)
    return _shuffle((batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), expansion)


def _space_to_depth(node: Node, expansion: Expansion) -> str:
    batch, channels, height, width = expansion.shape(node.inputs[0])
    block = node.attributes["blocksize"]
    order = (0, 1, 3, 5, 2, 4) if node.attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return _shuffle(
        (batch, channels, height // block, block, width // block, block), order, expansion
    )


def _shuffle(split: tuple[int, ...], order: tuple[int, ...], expansion: Expansion) -> str:
    x = expansion.reshape(expansion.node.inputs[0], split)
    x = expansion.add("Transpose", x, shape=[split[axis] for axis in order], perm=order)
    return expansion.reshape(x, expansion.shape(expansion.node.output))


COMPOSITES: dict[str, Composite] = {
    "Pad": _pad,
    "Tile": _tile,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
