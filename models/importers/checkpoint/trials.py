"""The inputs that an export is traced on and compared on, the same on every run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from duolane.models.spec import Tensors

IDS, MASK, TYPES, PIXELS = "input_ids", "attention_mask", "token_type_ids", "pixel_values"

_LONGEST = 512  # tokens, past which a trial takes long and shows nothing new
_SIDE = 512  # of a picture, if nothing says how large the model's are


@dataclass(frozen=True, slots=True)
class Trials:
    # The first is traced. None of its variable axes is 1, which would be taken for a constant.
    inputs: list[Tensors]
    axes: dict[int, str]  # the variable ones, with their names


def text_trials(
    vocabulary: int,
    special: Collection[int],
    frame: Sequence[int],
    pad_id: int,
    types: int,
    limit: int | None,
) -> Trials:
    """`frame` is the tokens of an empty text. `types` is 0 if the model takes no token types."""
    random = np.random.default_rng(0)
    ordinary = np.setdiff1d(np.arange(vocabulary), [*special, pad_id])
    longest = min(limit or _LONGEST, _LONGEST)

    def batch(*lengths: int) -> Tensors:
        ends = np.clip(lengths, len(frame), longest)[:, None]
        places = np.arange(ends.max())
        ids = random.choice(ordinary, (len(ends), len(places)))
        if frame:  # some heads look for these
            ids[:, 0] = frame[0]
            ids[places == ends - 1] = frame[-1]
        mask = places < ends
        inputs = {IDS: np.where(mask, ids, pad_id), MASK: mask}
        if types:
            inputs[TYPES] = mask * (places >= ends // 2) * (types - 1)
        return {name: x.astype(np.int64) for name, x in inputs.items()}

    batches = [batch(11, 7), batch(1), batch(5), batch(70, 3, 33), batch(longest)]
    return Trials(batches, {0: "batch", 1: "tokens"})


def picture_trials(channels: int, size: Sequence[int] | None, side: int = _SIDE) -> Trials:
    """Of one `size`, or else of several shapes whose shorter side is about `side`."""
    random = np.random.default_rng(0)
    if size:
        shapes, axes = [(rows, *size) for rows in (2, 1, 3)], {0: "batch"}
    else:
        half = side // 2
        shapes = [(2, half + 3, half + 70), (1, side, side * 4 // 3), (1, half + 41, half)]
        axes = {0: "batch", 2: "height", 3: "width"}
    pixels = (random.standard_normal((n, channels, h, w), np.float32) for n, h, w in shapes)
    return Trials([{PIXELS: each} for each in pixels], axes)


def without_padding(outputs: Tensors, inputs: Tensors) -> Tensors:
    """Nothing reads a padding token's outputs."""
    if MASK not in inputs:
        return outputs
    return {name: x[inputs[MASK] == 1] if x.ndim == 3 else x for name, x in outputs.items()}
