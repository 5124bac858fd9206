"""Cuts inputs into tiles, and puts the tiles' results together. Needs neither onnx nor a driver."""

from collections.abc import Callable, Collection, Sequence
from itertools import product

import numpy as np

from duolane.backends.base import Runner
from duolane.backends.graph.tiling.layout import TiledTensor, Tiling
from duolane.backends.graph.tiling.sizes import PictureSizes
from duolane.models.spec import Shape, Shapes, Tensor, Tensors


class AnySizeRunner:
    """Runs pictures of every accepted size on a runner for one size, which it then owns."""

    def __init__(self, tile: Runner, sizes: PictureSizes) -> None:
        self.tile = tile
        self.sizes = sizes

    def run(self, inputs: Tensors) -> Tensors:
        shapes = {name: array.shape for name, array in inputs.items()}
        if shapes == self.sizes.inputs:
            return self.tile.run(inputs)
        tiling = self.sizes.tiling(shapes)
        return run_tiles(self.tile.run, self.sizes.inputs, tiling, inputs, tiling.outputs)

    def close(self) -> None:
        self.tile.close()


def run_tiles(
    run: Callable[[Tensors], Tensors],
    shapes: Shapes,
    tiling: Tiling,
    inputs: Tensors,
    kept: Collection[str],
) -> dict[str, Tensor]:
    """Call `run` on each tile, with inputs of `shapes`, and stitch its results that are `kept`."""
    results: dict[str, Tensor] = {}
    for position in product(*map(range, tiling.counts)):
        tile = {
            name: np.asarray(_part(inputs[name], shape, tiling.tensors[name], position), order="C")
            for name, shape in shapes.items()
        }
        outputs = run(tile)
        for name in kept:
            if name not in results:
                results[name] = np.empty(tiling.tensors[name].shape, outputs[name].dtype)
            _keep(outputs[name], results[name], tiling.tensors[name], position)
    return results


def _keep(output: Tensor, result: Tensor, whole: TiledTensor, position: Sequence[int]) -> None:
    """Copy a tile's output in, without leading halos. Later tiles overwrite trailing ones."""
    valid = [slice(None)] * output.ndim
    for cut, number in zip(whole.cuts, position, strict=True):
        if cut and number:
            valid[cut.axis] = slice(cut.halo, None)
    _part(result, output.shape, whole, position)[tuple(valid)] = output[tuple(valid)]


def _part(tensor: Tensor, shape: Shape, whole: TiledTensor, position: Sequence[int]) -> Tensor:
    """A view of what the tile at `position` covers."""
    spans = [slice(None)] * len(shape)
    for cut, number in zip(whole.cuts, position, strict=True):
        if cut:
            spans[cut.axis] = slice(cut.starts[number], cut.starts[number] + shape[cut.axis])
    return tensor[tuple(spans)] if spans else tensor  # indexing a scalar would copy it
