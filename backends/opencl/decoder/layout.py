"""How a decoder's weights and KV cache lie in the device's memory.

A matrix is cut into *panels* of columns, each contiguous, so that a product reads it as one stream.
A panel has two *sides*, each as wide as a CPU's vector. Rows come in *groups*, padded with zeros.

    fp32, fp16   [k][side][lane]
    bf16         [k][lane][side], so that a shift and a mask give the two sides as floats
    int8         for each group: [k / 2][side][lane][k % 2], then its scales as bf16 [lane][side]

The cache is [block][layer][head of keys], and then keys [d][position] and values [position][d].
Blocks are outermost, so the system commits memory only for those that have been used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from duolane.backends.graph.decoder.layers import Attention, Decoder, Matrix, Mlp, Norm
from duolane.backends.opencl.plan import Target
from duolane.backends.steps import BLOCK_TOKENS
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensor

GROUP = 64
_GPU_SIDE = 32  # a warp
_WIDEST_HEAD, _MOST_SHARING = 512, 8192  # values of queries, which attention keeps on its stack
_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1}


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@dataclass(frozen=True, slots=True)
class Panels:
    data: Tensor  # [panels, bytes]
    bias: Tensor | None
    depth: int


@dataclass(frozen=True, slots=True)
class Layout:
    side: int
    weight_type: str
    has_half_cache: bool
    true_head_width: int
    kv_heads: int
    layers: int

    @classmethod
    def of(cls, decoder: Decoder, target: Target) -> Self:
        side = target.lanes if target.family == "cpu" else target.group_of(_GPU_SIDE)
        width = round_up(decoder.head_width, 2 * side)
        if width > _WIDEST_HEAD or decoder.heads // decoder.kv_heads * width > _MOST_SHARING:
            raise UnsupportedModel(
                "The decoder's heads are too wide, or too many share their keys."
            )
        kind = _weight_type(list(decoder.matrices()))
        # Beside the rounding of 8-bit weights, that of a 16-bit cache is lost.
        is_half = decoder.has_half_cache or kind == "int8"
        return cls(side, kind, is_half, decoder.head_width, decoder.kv_heads, len(decoder.layers))

    @property
    def head_width(self) -> int:
        return round_up(self.true_head_width, 2 * self.side)

    @property
    def group_bytes(self) -> int:
        scales = 2 * (self.weight_type == "int8")
        return 2 * self.side * (GROUP * _BYTES[self.weight_type] + scales)

    @property
    def cache_type(self) -> np.dtype[np.floating]:
        return np.dtype(np.float16 if self.has_half_cache else np.float32)

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.layers, self.kv_heads * 2 * BLOCK_TOKENS * self.head_width

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_width * self.cache_type.itemsize

    def plain(self, matrix: Matrix) -> Panels:
        return self._pack([matrix], _numbered(matrix.outputs, GROUP))

    def gated(self, mlp: Mlp) -> Panels:
        """The gate on the left of each panel, and what it gates on the right."""
        assert mlp.gate
        gate = _numbered(mlp.up.outputs, GROUP)
        up = np.where(gate < 0, -1, gate + mlp.up.outputs)
        return self._pack([mlp.gate, mlp.up], self._paired(gate, up))

    def heads(self, attention: Attention) -> Panels:
        """All heads of queries, of keys and of values. The first two have their halves paired."""
        size, parts = self.true_head_width, [attention.query, attention.key, attention.value]
        half = _numbered(size // 2, self.side)
        turned = self._paired(half, np.where(half < 0, -1, half + size // 2))
        orders = [turned] * ((attention.query.outputs + attention.key.outputs) // size)
        orders += [_numbered(size, self.head_width)] * self.kv_heads
        columns = [np.where(order < 0, -1, order + i * size) for i, order in enumerate(orders)]
        return self._pack(parts, np.concatenate(columns))

    def rotary(self, waves: Tensor) -> Tensor:
        """For each position, cosines and sines in the order of a head's columns."""
        padded = _padded(waves, (len(waves), 2, self.head_width // 2))
        return np.ascontiguousarray(padded.reshape(len(waves), 2, -1, self.side).swapaxes(1, 2))

    def _paired(self, left: Tensor, right: Tensor) -> Tensor:
        return np.stack([left.reshape(-1, self.side), right.reshape(-1, self.side)], 1).ravel()

    def _pack(self, parts: Sequence[Matrix], columns: Tensor) -> Panels:
        """`columns` picks from those of all `parts` together. -1 is a column of zeros."""

        def picked(arrays: list[Tensor], rows: int) -> Tensor:
            """As [panel, side, lane, row]."""
            lines = np.concatenate([array.T for array in arrays])
            lines = _padded(lines, (len(lines) + 1, rows))[columns]
            return lines.reshape(-1, 2, self.side, rows)

        depth, bias = round_up(parts[0].inputs, GROUP), None
        if any(part.bias is not None for part in parts):
            biases = [np.zeros(p.outputs, np.float32) if p.bias is None else p.bias for p in parts]
            bias = picked([each[None] for each in biases], 1).ravel()
        values = picked([_stored(part.values, self.weight_type) for part in parts], depth)
        panels, groups = len(values), depth // GROUP
        if self.weight_type == "int8":
            stored = [_stored(part.scales, "bf16") for part in parts if part.scales is not None]
            scales = picked(stored, groups).transpose(0, 3, 2, 1)
            values = values.reshape(panels, 2, self.side, -1, 2).transpose(0, 3, 1, 2, 4)
            data = np.concatenate([_bytes(x, panels, groups) for x in (values, scales)], axis=2)
        else:
            data = values.transpose((0, 3, 2, 1) if self.weight_type == "bf16" else (0, 3, 1, 2))
        return Panels(_bytes(data, panels), bias, depth)


def norm_table(norm: Norm) -> Tensor:
    """The weights and the biases, each padded to whole groups, and then epsilon."""
    rows = np.stack([norm.weight, 0 * norm.weight if norm.bias is None else norm.bias])
    return np.append(padded_rows(rows), np.float32(norm.epsilon))


def padded_rows(rows: Tensor) -> Tensor:
    return _padded(rows, (len(rows), round_up(rows.shape[1], GROUP)))


def _weight_type(matrices: Sequence[Matrix]) -> str:
    """The smallest type that holds every matrix exactly."""
    if any(matrix.scales is not None for matrix in matrices):
        if all(m.scales is not None and m.group == GROUP and _is_bf16(m.scales) for m in matrices):
            return "int8"
        raise UnsupportedModel("The decoder is not quantized as `duolane quantize` does it.")
    if all(_is_bf16(matrix.values) for matrix in matrices):
        return "bf16"
    with np.errstate(over="ignore"):
        fits = all(np.array_equal(m.values.astype(np.float16), m.values) for m in matrices)
    return "fp16" if fits else "fp32"


def _is_bf16(values: Tensor) -> bool:
    if values.dtype.name == "bfloat16":
        return True
    return not values.astype(np.float32, copy=False).view(np.uint32).astype(np.uint16).any()


def _stored(values: Tensor, kind: str) -> Tensor:
    if kind != "bf16":
        return values.astype({"fp32": "float32", "fp16": "float16"}.get(kind, kind), copy=False)
    if values.dtype.name == "bfloat16":
        return values.view(np.uint16)
    return (values.astype(np.float32, copy=False).view(np.uint32) >> 16).astype(np.uint16)


def _numbered(count: int, multiple: int) -> Tensor:
    return np.pad(np.arange(count), (0, -count % multiple), constant_values=-1)


def _padded(array: Tensor, shape: tuple[int, ...]) -> Tensor:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def _bytes(array: Tensor, *leading: int) -> Tensor:
    return np.ascontiguousarray(array).reshape(*leading, -1).view(np.uint8)
