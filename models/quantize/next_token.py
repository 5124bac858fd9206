"""How well a language model's variant predicts texts, beside its original."""

from collections.abc import Iterable
from math import exp
from pathlib import Path

import numpy as np

from duolane.models.errors import BadInput
from duolane.models.quantize.fidelity import FidelityTally
from duolane.models.quantize.report import Fidelity
from duolane.models.quantize.samples import NamedSample, naming
from duolane.models.spec import Tensor

BUILT_IN_TEXT = Path(__file__).with_name("built_in.txt")

# Each token's logits are a whole vocabulary, so these bound the time and the memory.
LONGEST_TEXT = 512
FEWEST_TOKENS, MOST_TOKENS = 64, 8192


def judged_texts(samples: Iterable[NamedSample], context: int) -> list[Tensor]:
    """The ids of the first texts. A text's first token is not predicted, and does not count."""
    texts, room = [], MOST_TOKENS
    for sample in samples:
        with naming(sample.name):
            ids = sample.as_text().inputs["input_ids"][0, : min(context, LONGEST_TEXT, room + 1)]
        if len(ids) > 1:
            texts.append(ids)
            room -= len(ids) - 1
        if not room:
            break
    if (count := MOST_TOKENS - room) < FEWEST_TOKENS:
        raise BadInput(
            f"The texts have {count} tokens to predict, and judging takes {FEWEST_TOKENS}. Send "
            "more, or none to use the built-in text."
        )
    return texts


class NextTokenTally:
    def __init__(self) -> None:
        self._fidelity = FidelityTally("logits")
        self._original_loss = self._loss = 0.0
        self.tokens = 0

    def add(self, following: Tensor, expected: Tensor, actual: Tensor) -> None:
        """The logits are [tokens, vocabulary], and `following` has the tokens that really came."""
        self._fidelity.add({"logits": expected}, {"logits": actual})
        self._original_loss += _loss(expected, following)
        self._loss += _loss(actual, following)
        self.tokens += len(following)

    def fidelity(self) -> Fidelity:
        found = self._fidelity.fidelity()
        found.original_perplexity = self._perplexity(self._original_loss)
        found.perplexity = self._perplexity(self._loss)
        return found

    def _perplexity(self, loss: float) -> float | None:
        """None if a NaN or an overflow leaves it without a value."""
        mean = loss / self.tokens
        return float(f"{exp(mean):.6g}") if mean < 700 else None


def _loss(logits: Tensor, following: Tensor) -> float:
    """The sum of the negative log-probabilities."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.log(np.exp(shifted).sum(axis=1, dtype=np.float64))
    return float((totals - shifted[np.arange(len(following)), following]).sum())
