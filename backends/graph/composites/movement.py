"""Padding, tiling and pixel shuffles, as views, look-ups and Concat."""

from itertools import chain

import numpy as np

from duolane.backends.graph.composites.sketch import Composite, Declined, Sketch
from duolane.backends.graph.ir import Node


def _pad(node: Node, sketch: Sketch) -> str:
    x, mode = node.inputs[0], node.attributes.get("mode", "constant")
    rank, pads = len(sketch.shape(x)), sketch.argument("pads", 1)
    axes = [axis % rank for axis in sketch.argument("axes", 3)] or range(rank)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Declined("its mode is not supported")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        # A negative pad crops.
        kept = np.arange(max(0, -before), sketch.shape(x)[axis] - max(0, -after))
        margins = (max(0, before), max(0, after))
        if not kept.size:
            raise Declined("a tensor is empty")
        if mode != "constant" and (before or after):
            x = sketch.take(x, axis, np.pad(kept, margins, mode))
            continue
        if min(before, after) < 0:
            x = sketch.take(x, axis, kept)
        if any(margins):
            x = _between_fillers(x, axis, margins, sketch)
    return x


def _between_fillers(x: str, axis: int, margins: tuple[int, int], sketch: Sketch) -> str:
    node, dtype = sketch.node, sketch.types[x].dtype
    value = node.input(2) or sketch.constant(node.attributes.get("value", 0), dtype)
    before, after = (sketch.add("Expand", value, shape=sketch.resized(x, axis, n)) for n in margins)
    shape = sketch.resized(x, axis, sketch.shape(x)[axis] + sum(margins))
    return sketch.add("Concat", before, x, after, shape=shape, axis=axis)


def _tile(node: Node, sketch: Sketch) -> str:
    sizes, repeats = sketch.shape(node.inputs[0]), sketch.argument("repeats", 1)
    spaced = sketch.reshape(node.inputs[0], [*chain.from_iterable((1, size) for size in sizes)])
    repeated = sketch.add("Expand", spaced, shape=[*chain(*zip(repeats, sizes, strict=True))])
    return sketch.reshape(repeated, sketch.shape(node.output))


def _depth_to_space(node: Node, sketch: Sketch) -> str:
    batch, channels, height, width = sketch.shape(node.inputs[0])
    block = node.attributes["blocksize"]
    depth = channels // block**2
    if node.attributes.get("mode") == "CRD":
        return _shuffle((batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), sketch)
    return _shuffle((batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), sketch)


def _space_to_depth(node: Node, sketch: Sketch) -> str:
    batch, channels, height, width = sketch.shape(node.inputs[0])
    block = node.attributes["blocksize"]
    order = (0, 1, 3, 5, 2, 4) if node.attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return _shuffle((batch, channels, height // block, block, width // block, block), order, sketch)


def _shuffle(split: tuple[int, ...], order: tuple[int, ...], sketch: Sketch) -> str:
    x = sketch.reshape(sketch.node.inputs[0], split)
    x = sketch.add("Transpose", x, shape=[split[axis] for axis in order], perm=order)
    return sketch.reshape(x, sketch.shape(sketch.node.output))


COMPOSITES: dict[str, Composite] = {
    "Pad": _pad,
    "Tile": _tile,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
