"""Sequences of different lengths in one run, whatever the engine.

They travel as rows that are padded to the longest, beside the extra input LENGTHS. Each is answered
as if it had come alone, and every output is flat: the sequences' own outputs, end to end.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from duolane.backends.base import Runner
from duolane.models.errors import BadInput, WorkerFailed
from duolane.models.spec import VARIABLE, Shape, Tensor, Tensors

LENGTHS = "duolane/lengths"


@dataclass(frozen=True, slots=True)
class Packing:
    """Which of a model's tensors follow the length of a sequence."""

    inputs: tuple[str, ...]  # along their axis 1
    outputs: dict[str, Shape]  # for one sequence, with VARIABLE for its length
    mask: str | None = None  # an input whose zeros are proven to hide padding
    is_batchable: bool = False  # rows that are equally long may share a run
    attends: bool = False  # it has a softmax, so a token costs more in a longer sequence

    def lengths(self, inputs: Tensors) -> list[int]:
        """Rows that come without LENGTHS are as long as their tensors."""
        if LENGTHS in inputs:
            return list(inputs[LENGTHS].tolist())
        rows, length = inputs[self.inputs[0]].shape[:2]
        return [length] * rows

    def shape(self, output: str, length: int) -> Shape:
        return with_length(self.outputs[output], length)

    def take(self, inputs: Tensors, rows: Sequence[int], length: int) -> Tensors:
        """These rows, cut or padded with zeros to `length`."""
        taken = {name: tensor[rows] for name, tensor in inputs.items() if name != LENGTHS}
        return taken | {name: stack([taken[name][:, :length]], length) for name in self.inputs}

    def join(self, members: Sequence[Tensors]) -> Tensors:
        lengths = [length for member in members for length in self.lengths(member)]
        joined = {LENGTHS: np.array(lengths, np.int32)}
        for name in members[0].keys() - {LENGTHS}:
            parts = [member[name] for member in members]
            is_sequence = name in self.inputs
            joined[name] = stack(parts, max(lengths)) if is_sequence else np.concatenate(parts)
        return joined

    def split(self, outputs: Tensors, members: Sequence[Tensors]) -> list[Tensors]:
        """Each member's share. It stays flat if the member has LENGTHS, and is shaped otherwise."""
        answers: list[Tensors] = []
        starts = dict.fromkeys(outputs, 0)
        for member in members:
            lengths, answer = self.lengths(member), {}
            for name, flat in outputs.items():
                size = sum(prod(self.shape(name, length)) for length in lengths)
                answer[name] = flat[starts[name] : starts[name] + size]
                starts[name] += size
                if LENGTHS not in member:
                    answer[name] = answer[name].reshape(as_rows(self.outputs[name], lengths))
            answers.append(answer)
        return answers


class SequenceRunner(ABC):
    """A `Runner` that takes sequences of different lengths as they are."""

    @abstractmethod
    def run_sequences(self, inputs: Tensors, lengths: Sequence[int]) -> Tensors:
        """Flat outputs, for rows that hold sequences of these lengths."""


def with_length(template: Shape, length: int) -> Shape:
    return tuple(length if size == VARIABLE else size for size in template)


def as_rows(template: Shape, lengths: Sequence[int]) -> Shape:
    """The shape of an output for sequences that are equally long."""
    shape = with_length(template, lengths[0])
    return shape if len(lengths) == 1 else (len(lengths), *shape[1:])


def at_length(row: Tensors, names: Sequence[str], length: int) -> Tensors:
    """A sample whose sequences are cut or repeated to `length`."""
    return {
        name: x.take(np.arange(length), axis=1, mode="wrap") if name in names else x
        for name, x in row.items()
    }


def stack(parts: Sequence[Tensor], length: int) -> Tensor:
    """The rows of all parts, with zeros up to `length` along axis 1."""
    padded = np.zeros((sum(map(len, parts)), length, *parts[0].shape[2:]), parts[0].dtype)
    start = 0
    for part in parts:
        padded[start : start + len(part), : part.shape[1]] = part[:, :length]
        start += len(part)
    return padded


def run_sorted(
    run: Callable[[Tensors], Tensors], inputs: Tensors, packing: Packing, spare_tokens: int
) -> Tensors:
    """For an engine that takes only rectangles: sort by length, and cut where padding would grow.

    `spare_tokens` is the padding that a run may have: about what one more run would cost.
    """
    lengths = packing.lengths(inputs)
    answers: dict[int, Tensors] = {}
    for rows in _similar(inputs, lengths, packing, spare_tokens):
        width = lengths[rows[-1]]
        outputs = run(packing.take(inputs, rows, width))
        answers |= zip(rows, _cut(outputs, [lengths[i] for i in rows], width, packing), strict=True)
    return _flatten([answers[row] for row in range(len(lengths))])


def _similar(
    inputs: Tensors, lengths: Sequence[int], packing: Packing, spare_tokens: int
) -> Iterator[list[int]]:
    """Groups of rows, each with its longest last."""
    may_pad = _may_pad(inputs, packing)
    rows: list[int] = []
    tokens = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        padding = len(rows) * lengths[row] - tokens
        if rows and (
            not packing.is_batchable or padding > (spare_tokens if may_pad[rows].all() else 0)
        ):
            yield rows
            rows, tokens = [], 0
        rows.append(row)
        tokens += lengths[row]
    yield rows


def _may_pad(inputs: Tensors, packing: Packing) -> Tensor:
    """For each row, whether its mask is like those of the proof: zeros and ones, not all zero."""
    if not packing.mask:
        return np.zeros(len(inputs[packing.inputs[0]]), bool)
    mask = inputs[packing.mask]
    return np.asarray(mask.any(axis=1) & (mask == mask.astype(bool)).all(axis=1))


def _cut(outputs: Tensors, lengths: Sequence[int], width: int, packing: Packing) -> list[Tensors]:
    """Each row's own outputs, from a run of rows that were padded to `width`."""
    answers: list[dict[str, Tensor]] = [{} for _ in lengths]
    for name, template in packing.outputs.items():
        if outputs[name].shape != as_rows(template, [width] * len(lengths)):
            raise WorkerFailed(
                f"Output {name!r} has shape {list(outputs[name].shape)} for {len(lengths)} rows "
                f'of {width} tokens. Upload the model with the config {{"batching": false}}.'
            )
        rows = outputs[name].reshape(len(lengths), *packing.shape(name, width))
        for row, (answer, length) in enumerate(zip(answers, lengths, strict=True)):
            answer[name] = rows[row, ...][tuple(map(slice, packing.shape(name, length)))]
    return [*answers]


def _flatten(answers: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([a[name] for a in answers], axis=None) for name in answers[0]}


class PaddedRunner(SequenceRunner):
    """Runs each sequence on the shortest of several fixed plans that holds it."""

    def __init__(self, runners: Mapping[int, Runner], packing: Packing) -> None:
        self._runners = runners  # by their length
        self._widths = sorted(runners)
        self._packing = packing

    def run(self, inputs: Tensors) -> Tensors:
        flat = self.run_sequences(inputs, self._packing.lengths(inputs))
        return self._packing.split(flat, [inputs])[0]

    def run_sequences(self, inputs: Tensors, lengths: Sequence[int]) -> Tensors:
        if max(lengths) > self._widths[-1] or not can_pad(inputs, self._packing):
            raise BadInput(
                f"This plan takes up to {self._widths[-1]} tokens, with a mask of zeros and ones."
            )
        answers = []
        for row, length in enumerate(lengths):
            width = self._widths[bisect_left(self._widths, length)]
            outputs = self._runners[width].run(self._packing.take(inputs, [row], width))
            answers += _cut(outputs, [length], width, self._packing)
        return _flatten(answers)

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


def can_pad(inputs: Tensors, packing: Packing) -> bool:
    return bool(_may_pad(inputs, packing).all())
