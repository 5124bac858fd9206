"""Joining requests into a batch, and giving each its own rows back."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import numpy as np
from msgspec import Struct

from duolane.backends.base import Runner
from duolane.models.errors import TooLarge, WorkerFailed
from duolane.models.spec import Tensor, Tensors

_NBYTES = attrgetter("nbytes")


class Padding(Struct, frozen=True):
    """How sequences of different lengths share a batch. Axis 1 of `inputs` is the sequence."""

    mask: str
    inputs: tuple[str, ...]
    output_axes: dict[str, tuple[int, ...]]  # those that follow the sequence's length

    def length(self, inputs: Tensors) -> int:
        return int(inputs[self.mask].shape[1])

    def is_safe_for(self, inputs: Tensors) -> bool:
        """Whether padding is safe. A row with an all-zero mask would attend to the padding."""
        mask = inputs[self.mask]
        return (
            all(inputs[name].shape[:2] == mask.shape for name in self.inputs)
            and bool(mask.any(axis=1).all())
            and bool((mask == mask.astype(bool)).all())
        )


class Batching(Struct, frozen=True):
    """Whether the model was shown, at load, to be safe to batch."""

    enabled: bool
    reason: str
    padding: Padding | None = None


def count_rows(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def size_of(tensors: Tensors) -> int:
    return sum(map(_NBYTES, tensors.values()))


def check_output_size(size_bytes: int, most_bytes: int) -> None:
    """A `most_bytes` of 0 means no limit."""
    if most_bytes and size_bytes > most_bytes:
        raise TooLarge(
            f"The model's outputs take {size_bytes / 2**20:.1f} MiB, and the limit is "
            f"{most_bytes >> 20} MiB (--max-output-mib)."
        )


def merge(members: Sequence[Tensors], padding: Padding | None = None) -> Tensors:
    if len(members) == 1:
        return members[0]
    merged = {}
    for name in members[0]:
        parts = [member[name] for member in members]
        merged[name] = _pad(parts) if padding and name in padding.inputs else np.concatenate(parts)
    return merged


def _pad(parts: Sequence[Tensor]) -> Tensor:
    rows, length = sum(map(len, parts)), max(part.shape[1] for part in parts)
    padded = np.zeros((rows, length, *parts[0].shape[2:]), parts[0].dtype)
    start = 0
    for part in parts:
        padded[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return padded


def split(
    outputs: Tensors, members: Sequence[Tensors], padding: Padding | None = None
) -> list[Tensors]:
    """The reverse of `merge`. Raises WorkerFailed if an output lacks a row for each input row."""
    if len(members) == 1:
        return [outputs]
    first = next(iter(members[0]))
    counts = [len(member[first]) for member in members]
    check_rows(outputs, sum(counts))
    if not padding and max(counts) == min(counts) == 1:
        rows_of = [tensor[:, np.newaxis] for tensor in outputs.values()]
        return list(map(dict, map(partial(zip, outputs), zip(*rows_of, strict=True))))
    answers: list[Tensors] = []
    start = 0
    for member, rows in zip(members, counts, strict=True):
        answer = {name: tensor[start : start + rows] for name, tensor in outputs.items()}
        if padding:
            kept = slice(padding.length(member))
            for name, axes in padding.output_axes.items():
                cut = [kept if axis in axes else slice(None) for axis in range(answer[name].ndim)]
                answer[name] = answer[name][tuple(cut)]
        answers.append(answer)
        start += rows
    return answers


def run_in_sizes(runner: Runner, inputs: Tensors, sizes: Sequence[int]) -> Tensors:
    """Run any number of rows, in runs of the given ascending `sizes`.

    With no sizes, the inputs are not rows and run as they are. One size is a limit. Several are
    the only ones that are warm, so a run is filled up to the next with copies of its last row.
    """
    if not sizes:
        return runner.run(inputs)
    total, largest = count_rows(inputs), sizes[-1]
    if total in sizes or (len(sizes) == 1 and total < largest):
        return runner.run(inputs)
    parts = []
    for start in range(0, total, largest):
        rows = min(largest, total - start)
        size = rows if len(sizes) == 1 else sizes[bisect_left(sizes, rows)]
        picked = np.minimum(np.arange(start, start + size), total - 1)
        outputs = runner.run({name: tensor[picked] for name, tensor in inputs.items()})
        check_rows(outputs, size)
        parts.append({name: tensor[:rows] for name, tensor in outputs.items()})
    return join_pieces(parts)


def join_pieces(pieces: Sequence[Tensors]) -> Tensors:
    for name in pieces[0]:
        if len({piece[name].shape[1:] for piece in pieces}) > 1:
            raise WorkerFailed(
                f"Output {name!r} has another shape for some rows than for others. "
                'Upload the model with the config {"batching": false}.'
            )
    return merge(pieces)


def check_rows(outputs: Tensors, rows: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise WorkerFailed(
                f"Output {name!r} has shape {list(tensor.shape)} for {rows} rows. "
                'Upload the model with the config {"batching": false}.'
            )
