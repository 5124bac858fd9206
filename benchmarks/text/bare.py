"""Embeddings from ONNX Runtime with no server: the right answers, and the speeds to beat."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from queue import SimpleQueue

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

from benchmarks.engine import open_peer
from benchmarks.reference import CORES, on_first_core, pinned_session
from benchmarks.workloads import text_files
from duolane.models.spec import Tensor, Tensors

Tokens = Sequence[int]
Way = Callable[[Sequence[str]], Tensor]

_ALONE = 0  # a budget of tokens that no two texts fit


class Bare:
    def __init__(self, model: str) -> None:
        files = text_files(model)
        self.file = files["model.onnx"]
        self._tokenizer = Tokenizer.from_file(str(files["tokenizer.json"])).compile()
        self._session = pinned_session(self.file, keep_spinning=True)
        self._inputs = [port.name for port in self._session.get_inputs()]

    def embed(self, texts: Sequence[str]) -> Tensor:
        """The right answers: each text alone, so that no padding has a part in them."""
        return self._on_all_cores(_ALONE, texts)

    def ways(self) -> dict[str, Way]:
        """What a careful user might try for many texts. Each also tokenizes and pools."""
        ways: dict[str, Way] = {
            "all cores, one text at a time": self.embed,
            "a session per core, one text at a time": partial(self._on_each_core, _ALONE),
            "a session per core, sorted batches of 256 tokens": partial(self._on_each_core, 256),
        }
        for budget in (256, 512, 1024):
            name = f"all cores, sorted batches of {budget} tokens"
            ways[name] = partial(self._on_all_cores, budget)
        return ways

    def inputs(self, text: str) -> Tensors:
        return self._padded([self._tokenize(text)])

    def times_ms(self, inputs: Sequence[Tensors]) -> list[float]:
        with on_first_core():
            return times_ms(partial(self._session.run, None), inputs)

    def _on_all_cores(self, budget: int, texts: Sequence[str]) -> Tensor:
        tokens = list(map(self._tokenize, texts))
        with on_first_core():
            return _in_order(self._run(self._session, tokens, _batches(tokens, budget)))

    def _on_each_core(self, budget: int, texts: Sequence[str]) -> Tensor:
        tokens = list(map(self._tokenize, texts))
        waiting: SimpleQueue[list[int] | None] = SimpleQueue()
        for batch in [*_batches(tokens, budget), *[None] * len(CORES)]:
            waiting.put(batch)

        def work(core: int, session: ort.InferenceSession) -> list[tuple[int, Tensor]]:
            os.sched_setaffinity(0, [core])
            return list(self._run(session, tokens, iter(waiting.get, None)))

        with ThreadPoolExecutor(len(CORES)) as threads:
            shares = threads.map(work, CORES, self._single_threaded)
            return _in_order(pair for share in shares for pair in share)

    @cached_property
    def _single_threaded(self) -> list[ort.InferenceSession]:
        return [open_peer(self.file, 1) for _ in CORES]

    def _run(
        self, session: ort.InferenceSession, tokens: Sequence[Tokens], batches: Iterable[list[int]]
    ) -> Iterator[tuple[int, Tensor]]:
        for batch in batches:
            outputs = session.run(None, self._padded([tokens[i] for i in batch]))[0]
            for i, output in zip(batch, outputs, strict=True):
                yield i, pooled(output[: len(tokens[i])])

    def _tokenize(self, text: str) -> Tokens:
        return self._tokenizer.encode(text, padding=None, truncation=None).ids

    def _padded(self, rows: Sequence[Tokens]) -> Tensors:
        shape = len(rows), max(map(len, rows))
        inputs = {name: np.zeros(shape, np.int64) for name in self._inputs}
        for i, row in enumerate(rows):
            inputs["input_ids"][i, : len(row)] = row
            inputs["attention_mask"][i, : len(row)] = 1
        return inputs


def pooled(token_vectors: Tensor) -> Tensor:
    mean = token_vectors.mean(axis=0)
    return mean / np.linalg.norm(mean)


def times_ms(run: Callable[[Tensors], object], inputs: Sequence[Tensors]) -> list[float]:
    times = []
    for each in inputs:
        start_s = time.perf_counter()
        run(each)
        times.append(1000 * (time.perf_counter() - start_s))
    return times


def _batches(tokens: Sequence[Tokens], budget: int) -> list[list[int]]:
    """The texts' numbers. The longest come first, so that parallel threads finish together."""
    batches: list[list[int]] = []
    for i in sorted(range(len(tokens)), key=lambda i: -len(tokens[i])):
        if batches and (len(batches[-1]) + 1) * len(tokens[batches[-1][0]]) <= budget:
            batches[-1].append(i)
        else:
            batches.append([i])
    return batches


def _in_order(numbered: Iterable[tuple[int, Tensor]]) -> Tensor:
    vectors = dict(numbered)
    return np.stack([vectors[i] for i in range(len(vectors))])
