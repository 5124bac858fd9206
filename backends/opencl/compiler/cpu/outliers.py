"""Support for recomputing a Winograd patch that holds an outlier. See kernels/cpu/outliers.cl."""

import numpy as np

from duolane.backends.opencl.compiler.convolution import Convolution
from duolane.backends.opencl.compiler.cpu.tiling import Tile, pack
from duolane.backends.opencl.compiler.lowering import Lowering
from duolane.backends.opencl.compiler.view import View

_TILE = Tile(rows=4, vectors=2)

# A patch stands while its pixels' sizes add up to at most CONTRAST times the smallest.
CONSTANTS = {"CONTRAST": 80, "PLAIN_VECTORS": _TILE.vectors}


def would_show(layer: Convolution) -> bool:
    """Whether the kernel can detect an outlier anywhere in a patch, by a large result.

    With masked weights an outlier may meet only zeros, and still leave its rounding errors.
    """
    unused = (~layer.weights.any(axis=0)).sum(axis=(1, 2))
    return bool(((unused < 2) | (unused == layer.window.taps)).all())


def operands(layer: Convolution, lowering: Lowering) -> dict[str, View]:
    matrix = layer.weights.transpose(2, 3, 1, 0).reshape(1, -1, layer.outputs)
    return {
        "plain": lowering.constant(pack(matrix, _TILE, lowering.target)),
        "zeros": lowering.constant(np.zeros(layer.inputs, np.float32)),
    }
