"""Generates text on ONNX Runtime, with any decoder-only graph that takes and returns its KV cache.

Such a graph wants a sequence's whole past as one tensor for each layer. So the sequences of a step
run one after another, each with a past gathered from the blocks, which are in the host's memory.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from duolane.backends.base import Device, Loading
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import in_steps, open_session
from duolane.backends.sampling import pick
from duolane.backends.steps import BLOCK_TOKENS, NOTHING, GeneratorReport, GeneratorRequest, Step
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.spec import Tensor, Tensors

_SETTINGS = "generator.json"
_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
_OTHER_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(bool)": "bool",
}
_RUN_TOKENS = 128  # in one run. The graph returns logits for each, though only the last are wanted


class DecoderSession:
    """A decoder's graph, run on one sequence. A past is [2 * layers, heads, positions, width]."""

    def __init__(self, runner: SessionRunner, head_width: int | None = None) -> None:
        """`head_width` is for a graph that leaves it open in its inputs."""
        inputs = {value.name: value for value in runner.session.get_inputs()}
        outputs = {value.name for value in runner.session.get_outputs()}
        self._caches = {n: f"present.{found[1]}" for n in inputs if (found := _PAST.fullmatch(n))}
        if not self._caches or "input_ids" not in inputs:
            raise UnsupportedModel(
                "To generate, a model needs the inputs input_ids and past_key_values.N.key and "
                ".value. Export it with its KV cache, as the task text-generation-with-past does."
            )
        if missing := sorted({"logits", *self._caches.values()} - outputs):
            raise UnsupportedModel(f"To generate, the model needs the output {missing[0]!r}.")
        for name, value in inputs.items():
            if name not in (*self._caches, *_OTHER_INPUTS) or value.type not in _TYPES:
                raise UnsupportedModel(f"A generator cannot supply the input {name!r:.100}.")
        self._types = {name: _TYPES[value.type] for name, value in inputs.items()}
        forms = {(self._types[name], *inputs[name].shape[1::2]) for name in self._caches}
        form: tuple[Any, ...] = forms.pop()
        dtype, *sizes = form
        if len(sizes) == 2 and not isinstance(sizes[1], int):
            sizes[1] = head_width
        if forms or len(form) != 3 or not all(isinstance(size, int) for size in sizes):
            raise UnsupportedModel(
                "To generate, every past must be [batch, heads, positions, width], with the same "
                "type and the same fixed heads and width."
            )
        self.no_past: Tensor = np.zeros((len(self._caches), sizes[0], 0, sizes[1]), dtype)
        self._runner = runner

    def extend(self, tokens: Tensor, past: Tensor) -> tuple[NDArray[np.float32], Tensor]:
        """The logits after each of `tokens`, and what they add to the past."""
        start, end = past.shape[2], past.shape[2] + len(tokens)
        others = {
            "input_ids": tokens[None],
            "attention_mask": np.ones((1, end)),
            "position_ids": np.arange(start, end)[None],
            "use_cache_branch": np.array([start > 0]),
        }
        inputs = {n: x.astype(self._types[n]) for n, x in others.items() if n in self._types}
        outputs = self._runner.run(inputs | dict(zip(self._caches, past[:, None], strict=True)))
        added = [outputs[name][0, :, start:] for name in self._caches.values()]
        if {x.shape for x in added} != {(past.shape[1], len(tokens), past.shape[3])}:
            raise BadInput("The model's presents are not its pasts with the new positions added.")
        logits = outputs["logits"]
        return logits.reshape(-1, logits.shape[-1]).astype(np.float32, copy=False), np.stack(added)

    def close(self) -> None:
        self._runner.close()


class SessionGenerator:
    def __init__(self, decoder: DecoderSession, blocks: int) -> None:
        self._decoder = decoder
        tensors, heads, _, width = decoder.no_past.shape
        # A position's lines lie together, so the system commits only the blocks that were used.
        self._lines = np.arange(tensors * heads).reshape(tensors, heads, 1)
        lines = blocks * BLOCK_TOKENS * self._lines.size
        self._cache = np.zeros((lines, width), decoder.no_past.dtype)

    def run(self, inputs: Tensors) -> Tensors:
        step = Step(**inputs)
        return pick(step, list(self.logits(step)))._asdict()

    def logits(self, step: Step) -> Iterator[NDArray[np.float32]]:
        """Run each sequence, and give the last logits of those that want a token."""
        pieces = np.split(step.tokens, np.cumsum(step.counts)[:-1])
        for tokens, start, blocks, wanted in zip(
            pieces, step.starts.tolist(), step.blocks, step.wanted, strict=True
        ):
            slots = (blocks[:, None].astype(np.int64) * BLOCK_TOKENS + range(BLOCK_TOKENS)).ravel()
            lines = slots[: start + len(tokens)] * self._lines.size + self._lines
            for done in range(0, len(tokens), _RUN_TOKENS):
                chunk, first = tokens[done : done + _RUN_TOKENS], start + done
                logits, added = self._decoder.extend(chunk, self._cache.take(lines[..., :first], 0))
                self._cache[lines[..., first : first + len(chunk)]] = added
            if wanted != NOTHING:
                yield logits[-1].copy()

    def close(self) -> None:
        self._decoder.close()
        del self._cache


@dataclass(frozen=True, slots=True)
class _Settings:
    model: str
    head_width: int
    blocks: int


class SessionGeneratorBackend:
    def __init__(self, device: Device, threads: int) -> None:
        self._device = device
        self._threads = threads

    def build(self, request: GeneratorRequest, folder: Path) -> GeneratorReport:
        # Imported here, so that a serving process never pays for onnx.
        from duolane.backends.graph.decoder.survey import survey_decoder

        survey = survey_decoder(request.model)
        decoder = DecoderSession(self._open(request.model), survey.head_width)
        try:
            logits, past = decoder.extend(np.zeros(2, np.int32), decoder.no_past)
            decoder.extend(np.zeros(2, np.int32), past)
        except BadInput as error:
            raise UnsupportedModel(f"The model cannot generate. {error}") from error
        token_bytes = past[:, :, 0].nbytes
        blocks = request.blocks(token_bytes)
        settings = _Settings(str(request.model.absolute()), past.shape[3], blocks)
        (folder / _SETTINGS).write_bytes(msgspec.json.encode(settings))
        cache_bytes = blocks * BLOCK_TOKENS * token_bytes
        return GeneratorReport(
            logits.shape[1], blocks, cache_bytes, survey.weight_bytes, survey.weight_type
        )

    def load(self, source: Path) -> Loading:
        try:
            settings = msgspec.json.decode((source / _SETTINGS).read_bytes(), type=_Settings)
        except (OSError, msgspec.DecodeError) as error:
            raise UnsupportedModel("The built generator is damaged.") from error
        runner = yield from in_steps(lambda: self._open(Path(settings.model)))
        return SessionGenerator(DecoderSession(runner, settings.head_width), settings.blocks)

    def _open(self, model: Path) -> SessionRunner:
        if self._device.kind != "gpu":
            return SessionRunner(open_session(model, self._threads))
        from duolane.backends.ort.cuda.context import Context

        return Context(self._device.index, self._threads).open(model, False, model.parent)
