"""From a cross-encoder's output to an order of documents. It serves beside the model's task."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput
from duolane.models.processing.tasks.base import Task, sigmoid
from duolane.models.processing.tasks.classes import Classifier, labelled_output
from duolane.models.spec import ModelSpec, Tensors


class Ranker:
    def __init__(self, output: str, is_probability: bool) -> None:
        self._output = output
        self._is_probability = is_probability

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec, task: Task | None) -> Self | None:
        """None unless the model gives one score for each input."""
        if isinstance(task, Classifier):
            output, has_one_score = labelled_output(config, spec), len(config.labels or ()) == 1
        else:
            output = spec.outputs[0]
            is_scalar = bool(output.shape) and set((output.shape or ())[1:]) <= {1}
            has_one_score = not task and is_scalar and output.dtype.kind == "f"
        return cls(output.name, output.name in spec.probability_outputs) if has_one_score else None

    def rank(self, outputs: Sequence[Tensors]) -> list[tuple[int, float]]:
        """Each pair's index and its relevance from 0 to 1, best first."""
        if any(each[self._output].size != 1 for each in outputs):
            raise BadInput(f"The model's output {self._output!r} is not one score for a pair.")
        values = np.array([each[self._output].item() for each in outputs], np.float64)
        if np.isnan(values).any():
            raise BadInput(f"The model's score for document {np.isnan(values).argmax()} is NaN.")
        # Ranked first, since large logits all round to a relevance of 1.
        order = np.argsort(-values, kind="stable")
        scores = values if self._is_probability else sigmoid(values)
        return list(zip(order.tolist(), scores[order].tolist(), strict=True))
