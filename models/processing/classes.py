"""From a classifier's output to labels."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig
from duolane.models.spec import VARIABLE, ModelSpec, Tensors


class Classifier:
    def __init__(self, labels: Sequence[str], config: ModelConfig, spec: ModelSpec) -> None:
        """Raises BadConfig if the labels do not match the model's first output."""
        self._labels = labels
        self._output = output = spec.outputs[0]
        self._softmax = not spec.ends_in_softmax if config.softmax == "auto" else config.softmax
        if output.datatype == "BYTES":
            raise BadConfig(f"`labels` needs scores, but output {output.name!r} is not numeric.")
        if output.shape and len(output.shape) > 1 and VARIABLE not in output.shape[1:]:
            self._check_count(prod(output.shape[1:]))

    def results(self, outputs: Tensors, inputs: int, top_k: int) -> list[dict[str, Any]]:
        scores = outputs[self._output.name].astype(np.float64).reshape(inputs, -1)
        self._check_count(scores.shape[1])
        if self._softmax:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return [
            {
                "classes": [
                    {"label": self._labels[index], "index": index, "score": float(row[index])}
                    for index in np.argsort(-row, kind="stable")[:top_k].tolist()
                ]
            }
            for row in scores
        ]

    def _check_count(self, classes: int) -> None:
        if classes != len(self._labels):
            raise BadConfig(
                f"The config has {len(self._labels)} labels, but output {self._output.name!r} "
                f"has {classes} values for each input."
            )
