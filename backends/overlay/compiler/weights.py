"""A convolution's weights, in the order in which an array loads them.

For each block of output channels there are HEADER_ROWS rows, and then a row for each of the
array's rows in each pass. A row has a byte for each column.
"""

import numpy as np

from duolane.backends.overlay.design import Array
from duolane.backends.overlay.isa import pieces
from duolane.backends.overlay.layers import ConvLayer
from duolane.models.spec import Tensor


def folded_biases(layer: ConvLayer) -> Tensor:
    """The biases with the input's zero point folded in, since the array multiplies raw bytes."""
    biases: Tensor = layer.biases - layer.zero * layer.weights.sum((1, 2, 3), dtype=np.int64)
    return biases


def pack(layer: ConvLayer, array: Array, run: int) -> bytes:
    """The packed weights. `run` is the bytes of one tap: a pixel, or a thin window's whole line."""
    outputs = len(layer.weights)
    blocks = pieces(outputs, array.columns)
    idle_columns = (0, blocks * array.columns - outputs)

    taps = layer.weights.transpose(2, 3, 1, 0).reshape(-1, run, outputs)
    cells = np.pad(taps, ((0, 0), (0, -run % array.rows), idle_columns))
    cells = cells.reshape(-1, array.rows, blocks, array.columns).transpose(2, 0, 1, 3)
    # A word reaches cell (r, c) r + c cycles late, when the array has gone on by as many slots.
    slot, row, column = np.ogrid[: cells.shape[1], : array.rows, : array.columns]
    order = np.ravel_multi_index((slot - row - column, row, column), cells.shape[1:], mode="wrap")
    rotated = cells.reshape(blocks, -1).take(order.ravel(), axis=1)

    planes = [
        np.pad(values, idle_columns, mode="edge").astype(kind).view(np.int8)
        for values, kind in (
            (folded_biases(layer), ">i4"),
            (layer.multipliers, ">i4"),
            (layer.shifts, "i1"),
        )
    ]
    header = [plane.reshape(blocks, array.columns, -1).transpose(0, 2, 1) for plane in planes]
    return np.concatenate([*header, rotated.reshape(blocks, -1, array.columns)], axis=1).tobytes()
