"""Measures a variant's error. Half of the samples calibrate it, and the others are held out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from duolane.backends.base import Runner
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadInput, BadModel, TooLarge
from duolane.models.onnx_file import describe_model
from duolane.models.processing.media import Options
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.processing.tensor_files import load_tensors, save_tensors
from duolane.models.quantize.fidelity import FidelityTally, by_row, holds_scores, top_classes
from duolane.models.quantize.report import FEWEST_SAMPLES, MOST_SAMPLES, Fidelity
from duolane.models.quantize.samples import HOW, NamedSample, naming
from duolane.models.spec import Tensors
from duolane.server.build.messages import Progress, Tell

Item = TypeVar("Item")

# A picture of a few bytes makes a whole tensor, so the limit on an upload does not bound this.
LARGEST_SCRATCH = 16 << 30


class Evaluator:
    """Keeps samples and reference outputs on disk, so that more samples take no more memory."""

    def __init__(
        self,
        given: Iterable[NamedSample],
        embedder: Embedder | None,
        scratch: Path,
        threads: int,
        on_progress: Tell,
    ) -> None:
        samples = list(islice(given, MOST_SAMPLES + 1))
        if not FEWEST_SAMPLES <= len(samples) <= MOST_SAMPLES:
            count = len(samples) if len(samples) < MOST_SAMPLES else f"over {MOST_SAMPLES}"
            raise BadInput(
                f"Quantizing takes {FEWEST_SAMPLES} to {MOST_SAMPLES} samples, "
                f"but {count or 'none'} came. {HOW}"
            )
        self._scratch, self._threads, self._on_progress = scratch, threads, on_progress
        self._embedder = embedder
        self._share = 0.0
        self._files = self._stored_bytes = 0
        self.samples = [
            self._stored(sample, _without_nan)
            for sample in self.with_progress(samples, "reading the samples", until=0.1)
        ]
        # In turns, since files sorted by name are often sorted by class.
        self.calibration, self.held_out = self.samples[::2], self.samples[1::2]
        self.scores: str | None = None
        self._expected: list[NamedSample] = []

    def with_progress(self, items: Sequence[Item], step: str, until: float) -> Iterator[Item]:
        """Yield the items, and report the job's progress as it rises to `until`."""
        start = self._share
        for done, item in enumerate(items):
            self._on_progress(Progress(step, round(start + (until - start) * done / len(items), 3)))
            yield item
        self._share = until

    def open(self, model: onnx.ModelProto) -> Runner:
        return SessionRunner(open_session(model.SerializeToString(), self._threads))

    def set_original(self, model: onnx.ModelProto, scores: str | None, until: float) -> None:
        """Record the original's outputs. `scores` names the one that may hold class scores."""
        runner = self.open(model)
        names = [output.name for output in describe_model(model).outputs if not output.structured]
        if not names:
            raise BadModel("No output of the model is a tensor, so no error could be measured.")

        def outputs(inputs: Tensors) -> Tensors:
            return {name: x for name, x in runner.run(inputs).items() if name in names}

        samples = self.with_progress(self.held_out, "running the original", until)
        self._expected = [self._stored(sample, outputs) for sample in samples]
        pairs = zip(self._expected, self.held_out, strict=True)
        if scores in names and all(holds_scores(y.read()[scores], x.read()) for y, x in pairs):
            self.scores = scores

    def count_top_classes(self) -> int:
        """How many different answers the original gives."""
        outputs = (each.read()[self.scores] for each in self._expected if self.scores)
        return len({answer for output in outputs for answer in top_classes(output).tolist()})

    def scores_add_up_to_one(self) -> bool:
        """Whether each row of scores sums to one, as after a Softmax but not after a Sigmoid."""
        outputs = (each.read()[self.scores] for each in self._expected if self.scores)
        return all(np.allclose(by_row(output).sum(axis=1), 1, atol=1e-3) for output in outputs)

    def measure(self, model: onnx.ModelProto, step: str, until: float) -> Fidelity:
        runner, tally = self.open(model), FidelityTally(self.scores)
        samples = self.with_progress(self.held_out, step, until)
        for sample, expected in zip(samples, self._expected, strict=True):
            with naming(sample.name):
                self._compare(tally, sample, expected.read(), runner.run(sample.read()))
        return tally.fidelity()

    def measure_on_first(self, count: int, run: Callable[[Tensors], Tensors]) -> Fidelity:
        tally = FidelityTally(self.scores)
        for sample, expected in zip(self.held_out[:count], self._expected, strict=False):
            self._compare(tally, sample, expected.read(), run(sample.read()))
        return tally.fidelity()

    def _compare(
        self, tally: FidelityTally, sample: NamedSample, expected: Tensors, actual: Tensors
    ) -> None:
        tally.add(expected, actual)
        if self._embedder:
            text = sample.as_text()
            want, got = (self._embedder.embed(text, each, Options()) for each in (expected, actual))
            tally.add_embeddings(want, got)

    def _stored(self, sample: NamedSample, make: Callable[[Tensors], Tensors]) -> NamedSample:
        self._files += 1
        file = self._scratch / f"{self._files}.npz"
        with naming(sample.name):
            save_tensors(file, make(sample.read()))
        self._stored_bytes += file.stat().st_size
        if self._stored_bytes > LARGEST_SCRATCH:
            raise TooLarge(
                f"The samples and their outputs are over {LARGEST_SCRATCH >> 30} GiB. Send fewer."
            )
        return NamedSample(sample.name, partial(load_tensors, file), sample.tokenize)


def _without_nan(inputs: Tensors) -> Tensors:
    for name, values in inputs.items():
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise BadInput(f"Input {name!r} has a NaN.")
    return inputs
