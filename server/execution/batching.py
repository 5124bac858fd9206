"""Joining requests into a batch, and giving each its own rows back."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter

import numpy as np
from msgspec import Struct

from duolane.backends.base import Runner
from duolane.backends.sequences import Packing, SequenceRunner, run_sorted
from duolane.models.errors import TooLarge, WorkerFailed
from duolane.models.spec import Tensors

# A run's padding may cost about what one more run would. A GPU's runs cost more, beside its tokens.
SPARE_TOKENS = {"cpu": 12, "gpu": 512}
# A token costs twice as much in a sequence of this length, for it attends to all the others.
ATTENTION_SPAN = 2048

_NBYTES = attrgetter("nbytes")


class Batching(Struct, frozen=True):
    """Whether the model was shown, at load, to be safe to batch."""

    enabled: bool
    reason: str


def count_rows(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def repeated(inputs: Tensors, rows: int) -> Tensors:
    """A sample of one row, as so many rows."""
    if rows == 1:
        return inputs
    return {name: np.repeat(tensor, rows, axis=0) for name, tensor in inputs.items()}


def tokens_by_cost(
    lengths: Sequence[int], packing: Packing, padded_to: Sequence[int] = ()
) -> list[int]:
    """What sequences of these lengths count as, in tokens of a short one."""
    if padded_to:
        lengths = [padded_to[bisect_left(padded_to, length)] for length in lengths]
    return [length + packing.attends * length * length // ATTENTION_SPAN for length in lengths]


def size_of(tensors: Tensors) -> int:
    return sum(map(_NBYTES, tensors.values()))


def check_output_size(size_bytes: int, most_bytes: int) -> None:
    """A `most_bytes` of 0 means no limit."""
    if most_bytes and size_bytes > most_bytes:
        raise TooLarge(
            f"The model's outputs take {size_bytes / 2**20:.1f} MiB, and the limit is "
            f"{most_bytes >> 20} MiB (--max-output-mib)."
        )


def merge(members: Sequence[Tensors], packing: Packing | None = None) -> Tensors:
    if len(members) == 1:
        return members[0]
    if packing:
        return packing.join(members)
    return {name: np.concatenate([member[name] for member in members]) for name in members[0]}


def split(
    outputs: Tensors, members: Sequence[Tensors], packing: Packing | None = None
) -> list[Tensors]:
    """The reverse of `merge`. Raises WorkerFailed if an output lacks a row for each input row."""
    if packing:
        return packing.split(outputs, members)
    if len(members) == 1:
        return [outputs]
    first = next(iter(members[0]))
    counts = [len(member[first]) for member in members]
    check_rows(outputs, sum(counts))
    if max(counts) == min(counts) == 1:
        rows_of = [tensor[:, np.newaxis] for tensor in outputs.values()]
        return list(map(dict, map(partial(zip, outputs), zip(*rows_of, strict=True))))
    spans = pairwise(accumulate(counts, initial=0))
    return [{name: tensor[start:end] for name, tensor in outputs.items()} for start, end in spans]


def run_packed(
    runner: Runner, inputs: Tensors, sizes: Sequence[int], packing: Packing, device_kind: str
) -> Tensors:
    """Run sequences of any lengths. The outputs are flat: see backends/sequences.py."""
    if isinstance(runner, SequenceRunner):
        return runner.run_sequences(inputs, packing.lengths(inputs))
    run = partial(run_in_sizes, runner, sizes=sizes)
    return run_sorted(run, inputs, packing, SPARE_TOKENS.get(device_kind, 0))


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
