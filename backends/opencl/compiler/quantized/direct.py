"""Any quantized layer on a CPU, as a tiled product of its windows' words by its weights."""

from dataclasses import dataclass, replace

from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.compiler.cpu.tiling import Tile, best_tiles, schedule, schedule_packed
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.quantized.chains import arrange
from duolane.backends.opencl.compiler.quantized.layer import QuantizedAlgorithm, QuantizedLayer
from duolane.backends.opencl.compiler.quantized.words import (
    corner_strides,
    padded_image,
    words_of,
)
from duolane.backends.opencl.dots import PORTABLE, dot_of
from duolane.backends.opencl.plan import Target

_MAX_ROWS = 7  # each row needs an address register, as does each word of a chain


def options(layer: QuantizedLayer, target: Target) -> list[QuantizedAlgorithm]:
    # Registers are kept back for a second word of weights, or for unpacking the bytes of one.
    narrow = dot_of(target).narrow and not layer.in_halves
    portable = target.dot in (None, PORTABLE)
    registers = target.registers * (3 if narrow or portable else 4) // 4
    tiles = best_tiles(layer.product, replace(target, registers=registers), _MAX_ROWS)
    return [QuantizedDirect(tile, (2, 1) if narrow else (1,)) for tile in tiles[:3]]


@dataclass(frozen=True, slots=True)
class QuantizedDirect:
    __qualname__ = "Direct"  # stored tuning results know it by its repr

    tile: Tile
    chains: tuple[int, ...]  # their lengths

    def lower(self, layer: QuantizedLayer, lowering: Lowering) -> None:
        target, image = lowering.target, padded_image(layer, lowering)
        dot, words = dot_of(target), words_of(layer, image)
        width = self.tile.vectors * target.lanes
        panels = arrange(
            words, layer.groups, width, self.chains, dot.narrow and not layer.in_halves
        )
        product = replace(layer.product, depth=len(words.offsets))
        reads = {
            "x": image,
            "w": lowering.constant(panels.weights),
            "offsets": lowering.constant(panels.offsets),
            "bounds": lowering.constant(panels.bounds),
        }
        if rows := layer.y.buffer.rows:
            grid, constants = schedule_packed(product, self.tile, target, rows)
            layer.launch(
                "quantized/packed.cl",
                lowering,
                {**reads, "counts": lowering.view(COUNTS)},
                grid,
                shift=dot.shift,
                chains=self.chains,
                heights=self.tile.heights,
                **constants,
                X_ROW=image.strides[3],
            )
            return
        (items, constants), window = schedule(product, self.tile, target), layer.window
        layer.launch(
            "quantized/direct.cl",
            lowering,
            reads,
            items,
            shift=dot.shift,
            chains=self.chains,
            pixels=(window.batch, window.y.out, window.x.out),
            strides=corner_strides(layer, image),
            **constants,
            CHANNELS=layer.inputs,
        )
