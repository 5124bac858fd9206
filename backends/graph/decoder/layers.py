"""A decoder as plain data: its layers and their weights, whatever graph they came from.

Heads lie side by side in the columns of `query`, `key` and `value`, and in the rows of `output`.
The MLP's inner values do so in the columns of `gate` and `up`, and in the rows of `down`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from duolane.models.spec import Tensor

Activation: TypeAlias = Literal["silu", "gelu", "tanh_gelu", "relu"]


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    values: Tensor  # [inputs, outputs]: floats of any size, or int8
    scales: Tensor | None = None  # of int8 values: a row for each `group` of inputs
    group: int = 0
    bias: Tensor | None = None

    @property
    def inputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def outputs(self) -> int:
        return int(self.values.shape[1])

    def columns(self, start: int, stop: int) -> Self:
        scales, bias = (x if x is None else x[..., start:stop] for x in (self.scales, self.bias))
        return type(self)(self.values[:, start:stop], scales, self.group, bias)

    def has_weights_of(self, other: Self) -> bool:
        pairs = ((self.values, other.values), (self.scales, other.scales))
        return all(a is b or np.array_equal(a, b) for a, b in pairs)  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_centred: bool  # a layer norm takes off the mean, and an RMS norm does not


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    """Causal, over all earlier positions. Neighbouring query heads share a head of keys."""

    norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    scale: float


@dataclass(frozen=True, slots=True, eq=False)
class Mlp:
    """down(activation(gate) * up), or without a gate down(activation(up))."""

    norm: Norm
    gate: Matrix | None
    up: Matrix
    down: Matrix
    activation: Activation


@dataclass(frozen=True, slots=True)
class Shard:
    """What makes a decoder one rank's part. The stream is the sum of all ranks' streams."""

    rank: int  # only the first adds to the stream that a layer was given
    words: range  # those that its embedding and its head have


@dataclass(frozen=True, slots=True, eq=False)
class Decoder:
    """Each layer adds its attention to the stream, and then its MLP."""

    embedding: Matrix  # [width, vocabulary]. If it is tied, it is `head` itself
    positions: Tensor | None  # [context, width], added to the embedding
    # [context, 2, head_width / 2]: the cosines and sines that turn a head's first half with its
    # second, in queries and keys.
    rotary: Tensor | None
    layers: tuple[tuple[Attention, Mlp], ...]
    norm: Norm
    head: Matrix
    head_width: int
    has_half_cache: bool  # the graph keeps its keys and values in FP16
    shard: Shard | None = None

    @property
    def heads(self) -> int:
        return self.layers[0][0].query.outputs // self.head_width

    @property
    def kv_heads(self) -> int:
        return self.layers[0][0].key.outputs // self.head_width

    def matrices(self) -> Iterator[Matrix]:
        for attention, mlp in self.layers:
            yield from (attention.query, attention.key, attention.value, attention.output)
            yield from filter(None, (mlp.gate, mlp.up, mlp.down))
        yield from dict.fromkeys((self.head, self.embedding))
