"""Runs a plan with run-time sizes: packs sequences into its rows, as many at a time as fit."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from duolane.backends.graph.packing.layout import (
    COUNTS,
    FIRSTS,
    LASTS,
    OWNERS,
    POSITIONS,
    TOKENS,
    Form,
)
from duolane.backends.opencl.runtime.runner import PlanRunner
from duolane.backends.sequences import SequenceRunner, as_rows, with_length
from duolane.models.errors import BadInput
from duolane.models.spec import VARIABLE, Tensor, Tensors

_RunEach: TypeAlias = Callable[[Iterable[Tensors]], Iterable[Tensors]]


class PackedRunner(SequenceRunner):
    def __init__(self, runner: PlanRunner) -> None:
        assert runner.plan.packed
        self.plan, self._layout = runner.plan, runner.plan.packed
        self._runner = runner
        self._inputs = [port for port in self.plan.inputs if port.name in self._layout.forms]

    def run(self, inputs: Tensors) -> Tensors:
        return self._run_rows(self._runner.run_each, inputs)

    def run_sequences(self, inputs: Tensors, lengths: Sequence[int]) -> Tensors:
        return self._run_flat(self._runner.run_each, inputs, lengths)

    @property
    def layers(self) -> list[str]:
        return [name for name in self._runner.layers if name in self._layout.forms]

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        return self._run_rows(partial(map, partial(self._runner.trace, names=names)), inputs)

    def pack(self, inputs: Tensors, lengths: Sequence[int]) -> Tensors:
        """The plan's own inputs, for sequences that fit it together."""
        packed = bookkeeping(lengths)
        for port in self._inputs:
            tensor = inputs[port.name]
            rows = tensor[packed[OWNERS], packed[POSITIONS]] if port.rows == TOKENS else tensor
            packed[port.name] = rows.reshape(len(rows), *port.shape[1:])
        return packed

    def close(self) -> None:
        self._runner.close()

    def _run_rows(self, run: _RunEach, inputs: Tensors) -> Tensors:
        first = next((p for p in self._inputs if p.rows == TOKENS), self._inputs[0])
        rows, length, *_ = *np.shape(inputs.get(first.name, ())), 1, 1
        lengths = [length if first.rows == TOKENS else 1] * rows
        return {
            name: flat.reshape(as_rows(self._layout.forms[name].template, lengths))
            for name, flat in self._run_flat(run, inputs, lengths).items()
        }

    def _run_flat(self, run: _RunEach, inputs: Tensors, lengths: Sequence[int]) -> Tensors:
        self._check(inputs, lengths)
        parts: dict[str, list[Tensor]] = {}
        fills = [*self._fills(lengths)]
        pieces = (
            self.pack({port.name: inputs[port.name][rows] for port in self._inputs}, lengths[rows])
            for rows in fills
        )
        for rows, outputs in zip(fills, run(pieces), strict=True):
            for name, packed in outputs.items():
                flat = _flatten(packed, self._layout.forms[name], lengths[rows])
                parts.setdefault(name, []).append(flat)
        return {name: np.concatenate(p) if len(p) > 1 else p[0] for name, p in parts.items()}

    def _check(self, inputs: Tensors, lengths: Sequence[int]) -> None:
        longest = max(1, self._layout.longest)
        if not lengths or not 0 < min(lengths) <= max(lengths) <= longest:
            raise BadInput(f"This plan needs at least one row, of 1 to {longest} tokens.")
        for port in self._inputs:
            template, shape = (
                self._layout.forms[port.name].template,
                np.shape(inputs.get(port.name, ())),
            )
            width = max(*lengths, *shape[1:2])
            if shape != (len(lengths), *with_length(template, width)[1:]):
                raise BadInput(
                    f"This plan needs {port.name!r} as rows of the shape {template[1:]}."
                )

    def _fills(self, lengths: Sequence[int]) -> Iterator[slice]:
        most_tokens, most_sequences = self._layout.capacity
        start = tokens = 0
        for row, length in enumerate(lengths):
            if tokens + length > most_tokens or row - start == most_sequences:
                yield slice(start, row)
                start, tokens = row, 0
            tokens += length
        yield slice(start, len(lengths))


def bookkeeping(lengths: Sequence[int]) -> dict[str, Tensor]:
    """The inputs that say where sequences of these lengths lie."""
    counts = np.array(lengths, np.int32)
    ends = np.cumsum(counts, dtype=np.int32)
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return {
        COUNTS: np.array([ends[-1], len(counts)], np.int32),
        POSITIONS: np.arange(ends[-1], dtype=np.int32) - (ends - counts)[owners],
        OWNERS: owners,
        FIRSTS: ends - counts,
        LASTS: ends - 1,
    }


def _flatten(packed: Tensor, form: Form, lengths: Sequence[int]) -> Tensor:
    """Packed rows as each sequence's own tensor, end to end."""
    outer = form.template[: form.axis or 0]
    if form.template.count(VARIABLE) == (form.axis is not None) and {*outer} <= {1}:
        return packed.reshape(-1)
    if form.axis is None:
        own = list(packed)
    else:
        pieces = np.split(packed, np.cumsum(lengths)[:-1])
        own = [piece.swapaxes(0, form.axis + 1)[0] for piece in pieces]
    shapes = (with_length(form.template, length) for length in lengths)
    return np.concatenate(list(map(np.broadcast_to, own, shapes)), axis=None)
