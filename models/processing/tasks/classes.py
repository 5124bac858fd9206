"""From a classifier's output to labels."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Annotated, Self, TypedDict

import numpy as np
from msgspec import Meta

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Options, Prepared
from duolane.models.processing.tasks.base import Index, Label, Result, Score, Task, sigmoid, softmax
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors, TensorSpec

DEFAULT_TOP_K = 5


class ScoredClass(TypedDict):
    """One class, and how well it fits."""

    label: Label
    index: Index
    score: Score


class ClassesResult(Result):
    """What a classifier makes of a picture, a text or a pair."""

    classes: Annotated[list[ScoredClass], Meta(description="The `top_k` best, best first.")]


class Classifier(Task):
    name = "classification"
    result_type = ClassesResult

    def __init__(self, labels: Sequence[str], config: ModelConfig, spec: ModelSpec) -> None:
        """Raises BadConfig if the labels do not match the model's output."""
        self._labels = labels
        self._output = output = labelled_output(config, spec)
        self._activation = activation_of(config, spec, len(labels))
        if output.datatype == "BYTES":
            raise BadConfig(f"`labels` needs scores, but output {output.name!r} is not numeric.")
        if output.shape and len(output.shape) > 1 and VARIABLE not in output.shape[1:]:
            self._check_count(prod(output.shape[1:]))

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec) -> Self | None:
        return cls(config.labels, config, spec) if config.labels else None

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> ClassesResult:
        self._check_count((output := outputs[self._output.name]).size)
        scores = output.astype(np.float64).ravel()
        # Ranked first, since large logits all round to a score of 1.
        best = np.argsort(-scores, kind="stable")[: options.top_k or DEFAULT_TOP_K]
        if self._activation:
            scores = self._activation(scores)
        return {
            "classes": [
                {"label": self._labels[index], "index": index, "score": float(scores[index])}
                for index in best.tolist()
                if options.threshold is None or scores[index] >= options.threshold
            ]
        }

    def _check_count(self, classes: int) -> None:
        if classes != len(self._labels):
            raise BadConfig(
                f"The config has {len(self._labels)} labels, but output {self._output.name!r} "
                f"has {classes} values for each input."
            )


def activation_of(
    config: ModelConfig, spec: ModelSpec, classes: int
) -> Callable[[Tensor], Tensor] | None:
    """What turns the labelled output into scores, along its last axis."""
    has_probabilities = labelled_output(config, spec).name in spec.probability_outputs
    if config.multi_label is True:
        if config.softmax is True:
            raise BadConfig("`softmax` and `multi_label` are both true. Choose one.")
        return None if has_probabilities else sigmoid
    if config.softmax is False or (has_probabilities and config.softmax == "auto"):
        return None
    if classes > 1:
        return softmax
    # The softmax of one value is always 1.
    return sigmoid if config.multi_label == "auto" and not has_probabilities else None


def labelled_output(config: ModelConfig, spec: ModelSpec) -> TensorSpec:
    for output in spec.outputs:
        if config.labels_output in (None, output.name):
            return output
    names = [output.name for output in spec.outputs]
    raise BadConfig(f"labels_output is {config.labels_output!r:.150}, but the outputs are {names}.")
