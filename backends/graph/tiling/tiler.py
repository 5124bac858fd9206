"""Makes a graph fit a memory budget, by cutting its image into overlapping tiles if need be.

All tiles have one size, so one plan serves them: the last in a line is pushed back to end at the
image's edge. Nodes that need a whole tensor, as a classifier's head does, form the *rest*, which
runs once on what the tiles put together.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import lcm, prod
from typing import Generic, Protocol, TypeVar

import numpy as np

from duolane.backends.graph.ir import Graph
from duolane.backends.graph.passes.simplify import prune
from duolane.backends.graph.tiling.halos import Halo, Halos, find_halos
from duolane.backends.graph.tiling.layout import Cut, TiledTensor, Tiling
from duolane.models.errors import UnsupportedModel

_MAX_ELEMENTS = 2**31 - 1  # kernels index with int
_MAX_REWORK = 4  # along an axis, the tiles may add up to this many times the image


class CompiledGraph(Protocol):
    """What the tiler needs to know of a graph that some engine has compiled."""

    @property
    def arena_bytes(self) -> int:
        """The device memory for its inputs, outputs and intermediates."""

    @property
    def traceable(self) -> Iterable[str]:
        """The intermediates that can be read back, which must then be stitched as outputs are."""


Code = TypeVar("Code", bound=CompiledGraph)


@dataclass(frozen=True, slots=True)
class Fitted(Generic[Code]):
    graphs: tuple[Graph, ...]  # as they were handed to the compiler
    main: Code  # the whole graph, or one tile of it
    rest: Code | None = None
    tiling: Tiling | None = None  # None if the graph fits as it is


@dataclass(frozen=True, slots=True)
class _Division:
    """One way to cut one axis, in the image's pixels."""

    halos: Halos
    size: int  # of a tile
    starts: tuple[int, ...]


def fit(graph: Graph, budget_bytes: int, compile_: Callable[[Graph], Code]) -> Fitted[Code]:
    """Compile an imported graph within the budget. `compile_` must also optimise what it gets."""
    whole = _compiled(graph, compile_)
    if whole and whole.arena_bytes <= budget_bytes:
        return Fitted((graph,), whole)
    need = f"need {_mib(whole.arena_bytes)}" if whole else "have 2^31 elements or more"
    try:
        return _in_tiles(prune(graph), budget_bytes, compile_)
    except _CannotTile as reason:
        raise UnsupportedModel(
            f"The model's activations {need} on the OpenCL device, where the limit is "
            f"{_mib(budget_bytes)}, and it cannot run in tiles: {reason}."
        ) from None


class _CannotTile(Exception):
    pass


def _in_tiles(graph: Graph, budget_bytes: int, compile_: Callable[[Graph], Code]) -> Fitted[Code]:
    image, by_axis = _image_axes(graph)
    front, back = _split(graph, by_axis.values())
    stitched = [name for name in front.outputs if name not in graph.outputs]
    rest = _compiled(back, compile_) if back.outputs else None
    rest_bytes = _bytes(graph, stitched) + (rest.arena_bytes if rest else 0)
    if back.outputs and (not rest or rest_bytes >= budget_bytes):
        first = f"the {back.nodes[0].op} that gives " if back.nodes else ""
        name = back.nodes[0].output if back.nodes else back.outputs[0]
        raise _CannotTile(f"{first}{name!r} takes the image whole, and that is too large")

    divisions = [_divisions(front, graph.shape(image)[axis], by_axis[axis]) for axis in by_axis]
    # With the least work first, which is with the largest and squarest tiles.
    grids = sorted(product(*divisions), key=lambda grid: prod(d.size * len(d.starts) for d in grid))
    while True:
        grid = grids[0]
        tile = _shrunk(front, grid)
        main = _compiled(tile, compile_)
        # A tile's inputs and outputs also pass through arrays on the host.
        staging_bytes = _bytes(tile, (*tile.inputs, *tile.outputs))
        tile_bytes = staging_bytes + (main.arena_bytes if main else 2 * budget_bytes)
        if main and tile_bytes + rest_bytes <= budget_bytes:
            break
        smallest = min(map(_area, grids))
        if _area(grid) == smallest:
            size = "x".join(str(division.size) for division in grid)
            raise _CannotTile(
                f"tiles of {size}, the smallest that its halos allow, "
                f"need {_mib(tile_bytes + rest_bytes)}"
            )
        likely = max(smallest, _area(grid) * (budget_bytes - rest_bytes) // tile_bytes)
        grids = [other for other in grids if _area(other) <= likely]

    traceable = (name for name in main.traceable if all(name in d.halos for d in grid))
    ports = (*front.inputs, *front.outputs, *traceable)
    tiling = Tiling(
        counts=tuple(len(division.starts) for division in grid),
        tensors={name: _tiled_tensor(graph, name, grid) for name in ports},
        outputs=graph.outputs,
        has_rest=rest is not None,
        other_bytes=staging_bytes + rest_bytes,
    )
    return Fitted((tile, back) if rest else (tile,), main, rest, tiling)


def _image_axes(graph: Graph) -> tuple[str, Mapping[int, Halos]]:
    """The largest input, and its axes along which a window slides, or else its longest."""
    image = max(graph.inputs, key=lambda name: prod(graph.shape(name)), default=None)
    if image is None or max(shape := graph.shape(image), default=0) < 2:
        raise _CannotTile("it has no image to cut")
    by_axis = {axis: find_halos(graph, image, axis) for axis, size in enumerate(shape) if size > 1}
    windows = [n.output for n in graph.nodes if n.op.startswith("Conv") or n.op.endswith("Pool")]
    axes = [axis for axis, halos in by_axis.items() if any(map(halos.get, windows))]
    return image, {axis: by_axis[axis] for axis in axes or [shape.index(max(shape))]}


def _split(graph: Graph, by_axis: Iterable[Halos]) -> tuple[Graph, Graph]:
    """The nodes that can run in tiles, and the rest."""
    local = set.intersection(*map(set, by_axis))
    front = tuple(node for node in graph.nodes if node.output in local)
    back = tuple(node for node in graph.nodes if node.output not in local)
    made = [name for node in front for name in node.outputs]
    late = tuple(name for name in graph.outputs if name not in made)
    early = {name for node in front for name in node.reads}
    later = {*late, *(name for node in back for name in node.reads)}
    handed_on = tuple(name for name in made if name in later or name in graph.outputs)
    front_inputs = tuple(name for name in graph.inputs if name in early)
    back_inputs = tuple(name for name in (*graph.inputs, *made) if name in later)
    return (
        replace(graph, inputs=front_inputs, nodes=front, outputs=handed_on),
        replace(graph, inputs=back_inputs, nodes=back, outputs=late),
    )


def spacing(graph: Graph, halos: Halos) -> tuple[int, int]:
    """The unit in which tiles move, in pixels, and how many units of this graph come out sound."""
    cut = {name: halo for name in tensors_of(graph) if (halo := halos[name])}
    # Tiles that start at a multiple of this start on an element of every tensor.
    unit = lcm(*(halo.pitch.numerator for halo in cut.values()))
    valid = min(
        ((graph.shape(name)[h.axis] - h.before - h.after) * h.pitch for name, h in cut.items()),
        default=0,
    )
    return unit, int(valid // unit)


def _divisions(front: Graph, size: int, halos: Halos) -> Iterator[_Division]:
    unit, units = spacing(front, halos)
    yield _Division(halos, size, (0,))
    # Tiles are shorter than the image by `last`, and advance by no more than is sound in them.
    for step in sorted({-(-units // count) for count in range(2, units + 1)}, reverse=True):
        last = (units - step) * unit
        division = _Division(halos, size - last, (*range(0, last, step * unit), last))
        if division.size * len(division.starts) <= _MAX_REWORK * size:
            yield division


def _shrunk(front: Graph, grid: Sequence[_Division]) -> Graph:
    types = dict(front.types)
    for name, division in product(tensors_of(front), grid):
        if halo := division.halos[name]:
            shape = list(types[name].shape)
            shape[halo.axis] -= int(division.starts[-1] / halo.pitch)
            types[name] = replace(types[name], shape=tuple(shape))
    return _with_own_sizes(replace(front, types=types))


def _with_own_sizes(tile: Graph) -> Graph:
    """Rewrite each Resize that lists its result's sizes, to list those of the tile."""
    types, constants, nodes = dict(tile.types), dict(tile.constants), []
    for node in tile.nodes:
        if node.op == "Resize" and (listed := node.input(3)):
            shape, name = tile.shape(node.output), f"{node.output}~sizes"
            axes = node.attributes.get("axes", range(len(shape)))
            types[name], constants[name] = types[listed], np.array([shape[axis] for axis in axes])
            node = replace(node, inputs=(*node.inputs[:3], name))
        nodes.append(node)
    return replace(tile, types=types, constants=constants, nodes=tuple(nodes))


def _tiled_tensor(graph: Graph, name: str, grid: Sequence[_Division]) -> TiledTensor:
    def cut(halo: Halo, starts: Sequence[int]) -> Cut:
        return Cut(halo.axis, tuple(int(start / halo.pitch) for start in starts), halo.before)

    cuts = (cut(halo, d.starts) if (halo := d.halos[name]) else None for d in grid)
    return TiledTensor(graph.shape(name), tuple(cuts))


def _compiled(graph: Graph, compile_: Callable[[Graph], Code]) -> Code | None:
    """The compiled graph, or None if one of its tensors is too large to index."""
    sizes = (prod(graph.shape(name)) for name in tensors_of(graph))
    return compile_(graph) if max(sizes, default=0) <= _MAX_ELEMENTS else None


def tensors_of(graph: Graph) -> list[str]:
    made = (name for node in graph.nodes for name in node.outputs)
    return [name for name in (*graph.inputs, *made) if name in graph.types]


def _area(grid: Sequence[_Division]) -> int:
    return prod(division.size for division in grid)


def _bytes(graph: Graph, names: Iterable[str]) -> int:
    return sum(prod(graph.shape(name)) * graph.types[name].dtype.itemsize for name in names)


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.{1 if size_bytes >> 20 else 3}f} MiB"
