"""Works out whether a model's plan for one size of picture can be the tile for larger ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import onnx

from duolane.backends.graph.importer import import_model
from duolane.backends.graph.ir import Graph, Node
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.graph.tiling.halos import Halos, find_halos
from duolane.backends.graph.tiling.sizes import PictureSizes, Side, Stretch
from duolane.backends.graph.tiling.tiler import spacing, tensors_of
from duolane.models.errors import UnsupportedModel
from duolane.models.onnx_file import declared_shape
from duolane.models.spec import VARIABLE, Shape, Shapes

_MOST_GROWTH_PIXELS = 1 << 15
_LEAST_USEFUL_SHARE = 0.5  # of a tile's area
# Inputs that only say how large the result is. They may change, since its shape is checked.
_SIZE_INPUTS = {("Resize", 3), ("Reshape", 1), ("Slice", 2)}


def picture_sizes(model: onnx.ModelProto, shapes: Shapes) -> PictureSizes | None:
    """The sizes that a plan for `shapes` serves exactly, or None if it serves no others."""
    tile = _imported(model, shapes)
    if not tile or not tile.inputs or any(_defeats_halos(node, tile) for node in tile.nodes):
        return None
    picture = max(tile.inputs, key=lambda name: prod(tile.shape(name)))
    shape = tile.shape(picture)
    if len(shape) != 4 or shape[0] != 1:
        return None
    # The channels may come first or last. A convolution rules their axis out.
    found = {axis: find_halos(tile, picture, axis) for axis in (1, 2, 3) if shape[axis] > 1}
    by_axis = {axis: h for axis, h in found.items() if _can_grow(model, tile, picture, h)}
    sides = tuple(_side(tile, halos, tensors_of(tile)) for halos in by_axis.values())
    useful = prod(max(0, side.step_units) * side.tensors[picture].per_unit for side in sides)
    if not sides or useful < _LEAST_USEFUL_SHARE * prod(shape[axis] for axis in by_axis):
        return None

    inputs, outputs = ({n: tile.shape(n) for n in names} for names in (tile.inputs, tile.outputs))
    sizes = PictureSizes(picture, inputs, outputs, sides)
    # Each side alone shows up an aspect ratio, and the largest size a limit such as a fixed crop.
    growths = [[int(other is side) for other in sides] for side in sides]
    growths.append([side.most_units for side in sides])
    if not all(_is_same_when_grown(model, tile, sizes, by_axis, growth) for growth in growths):
        return None
    # The intermediates were needed only for that comparison.
    ports = (*inputs, *outputs)
    return replace(sizes, sides=tuple(_side(tile, halos, ports) for halos in by_axis.values()))


def _imported(model: onnx.ModelProto, shapes: Shapes) -> Graph | None:
    """The graph, or None unless the shapes of all of its tensors are known."""
    try:
        graph = prune(import_model(model, shapes))
    except UnsupportedModel:
        return None
    names = (*graph.outputs, *graph.readers(), *(node.output for node in graph.nodes))
    return graph if all(name in graph.types for name in names) else None


def _defeats_halos(node: Node, graph: Graph) -> bool:
    """Whether this is a form of a local operator that still depends on where the tile lies."""
    if node.op == "Resize" and node.attributes.get("mode", "nearest") == "nearest":
        # 1/7 is not exact in float32, so the pixel that is picked varies along the picture.
        sizes = zip(graph.shape(node.inputs[0]), graph.shape(node.output), strict=True)
        return any(0 < out < size and (size // out).bit_count() > 1 for size, out in sizes)
    # Their further outputs are positions in the whole picture, and statistics of it.
    return node.op in ("MaxPool", "BatchNormalization") and any(node.outputs[1:])


def _can_grow(model: onnx.ModelProto, tile: Graph, picture: str, halos: Halos) -> bool:
    """Whether every output is local along an axis, and the model lets the inputs vary along it."""
    declared = {value.name: declared_shape(value) for value in model.graph.input}
    return all(map(halos.get, (picture, *tile.outputs))) and all(
        (declared[name] or ())[halo.axis : halo.axis + 1] == (VARIABLE,)
        for name in tile.inputs
        if (halo := halos[name])
    )


def _side(tile: Graph, halos: Halos, names: Sequence[str]) -> Side:
    unit, step = spacing(tile, halos)
    tensors = {
        name: Stretch(halo.axis, int(unit / halo.pitch), halo.before)
        for name in names
        if (halo := halos[name])
    }
    # Never too few for the trial shapes.
    return Side(tensors, step, most_units=max(_MOST_GROWTH_PIXELS // unit, step + 1))


def _is_same_when_grown(
    model: onnx.ModelProto,
    tile: Graph,
    sizes: PictureSizes,
    by_axis: Mapping[int, Halos],
    growth: Sequence[int],
) -> bool:
    """Importing folds all arithmetic on shapes, so what depends on the size shows as a change."""
    wanted = sizes.grown({name: tile.shape(name) for name in tensors_of(tile)}, growth)
    graph = _imported(model, wanted)
    return (
        graph is not None
        and {name: graph.shape(name) for name in tensors_of(graph)} == wanted
        and _operands(graph) == _operands(tile)
        and all(find_halos(graph, sizes.picture, axis) == by_axis[axis] for axis in by_axis)
    )


def _operands(graph: Graph) -> dict[str, tuple[Shape, bytes]]:
    names = {name for node in graph.nodes for name in node.captures}
    for node in graph.nodes:
        names.update(name for i, name in enumerate(node.inputs) if (node.op, i) not in _SIZE_INPUTS)
    return {name: (c.shape, c.tobytes()) for name, c in graph.constants.items() if name in names}
