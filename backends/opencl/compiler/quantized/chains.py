"""Arranges a layer's words so that no input at all can saturate or overflow a 16-bit sum.

x86 without VNNI multiplies bytes with pmaddubsw, which adds each pair of products in 16 bits and
saturates. A byte is at most 255, so such a sum is safe if the positive weights in it come to at
most 128, and the negative ones too. A word that breaks the rule is listed twice, with half its
weights each time. Words that keep it together form a *chain*, whose products are all added in 16
bits before they are widened, which is faster.
"""

from dataclasses import dataclass

import numpy as np

from duolane.backends.opencl.compiler.quantized.words import Words, packed
from duolane.models.spec import Tensor

_ROOM = (2**15 - 1) // 255
_ATTEMPTS = 6
_NEARBY = 24  # how far a word may move in its list to find a chain, so that loads stay together


@dataclass(frozen=True, slots=True)
class Panels:
    """The words of all panels in turn. Each panel has a stretch for each length of chain."""

    offsets: Tensor  # [word]
    weights: Tensor  # [word, column] each a word
    bounds: Tensor  # where each stretch starts, and the last ends


def arrange(
    words: Words, groups: int, width: int, lengths: tuple[int, ...], narrow: bool
) -> Panels:
    """Cut each group's outputs into panels of `width`. `lengths` descends, and ends with 1."""
    count, _, size = words.weights.shape
    weights: Tensor = words.weights.reshape(count, groups, -1, size)
    weights = np.pad(weights, ((0, 0), (0, 0), (0, -weights.shape[2] % width), (0, 0)))
    weights = weights.reshape(count, -1, width, size).swapaxes(0, 1).reshape(-1, width, size)
    panels = len(weights) // count
    origins, weights = halve(weights, narrow)
    panel, position = np.divmod(origins, count)

    # For each word: which of `lengths` its chain has, and that chain's first word.
    kind, leader = np.full(len(weights), len(lengths) - 1), np.arange(len(weights))
    free, loads = np.arange(len(weights)), _loads(weights) if len(lengths) > 1 else weights
    random = np.random.default_rng(0)
    for number, length in enumerate(lengths[:-1]):
        for attempt in range(_ATTEMPTS):
            # The words that are still free try their neighbours, after the first time shuffled.
            moved = np.arange(len(free)) + random.random(len(free)) * _NEARBY * bool(attempt)
            tried = _in_sets(free[np.lexsort((moved, panel[free]))], panel, length)
            chains = tried[loads[tried].sum(1, np.int16).max(1, initial=0) <= _ROOM]
            kind[chains], leader[chains] = number, chains[:, :1]
            free = free[kind[free] != number]

    stretch = panel * len(lengths) + kind
    order = np.lexsort((leader, stretch))
    bounds = np.searchsorted(stretch[order], np.arange(panels * len(lengths) + 1))
    offsets = words.offsets[position[order]]
    return Panels(
        offsets.astype(np.uint16 if offsets.max() < 2**16 else np.uint32),
        packed(weights[order]),
        bounds.astype(np.int32),
    )


def halve(weights: Tensor, narrow: bool) -> tuple[Tensor, Tensor]:
    """Split words [word, column, byte] until none can overflow. Also returns each one's source."""
    origins = np.arange(len(weights))
    while weights.dtype.kind == "i":
        flat = weights.reshape(len(weights), -1)
        unsafe = (flat.max(1) > 127) | (flat.min(1) < -128)
        if narrow:
            unsafe |= _loads(weights).max(1) > _ROOM
        if not unsafe.any():
            break
        firsts = np.flatnonzero(unsafe) + np.arange(unsafe.sum())
        origins, weights = (np.repeat(each, 1 + unsafe, axis=0) for each in (origins, weights))
        weights[firsts] >>= 1
        weights[firsts + 1] -= weights[firsts]
    return origins, weights


def _loads(weights: Tensor) -> Tensor:
    """For each word, how much room each 16-bit sum needs above zero, and how much below."""
    flat = weights.reshape(len(weights), -1).astype(np.int16)
    sides = np.concatenate((flat, -flat), axis=1).clip(0)
    loads: Tensor = sides[:, 0::2] + sides[:, 1::2]
    return loads


def _in_sets(words: Tensor, panel: Tensor, length: int) -> Tensor:
    """Neighbours in `words`, which is sorted by panel, `length` at a time within each panel."""
    own = panel[words]
    index = np.arange(len(words))
    first, end = np.searchsorted(own, own), np.searchsorted(own, own, "right")
    whole: Tensor = words[index - first < (end - first) // length * length]
    return whole.reshape(-1, length)
