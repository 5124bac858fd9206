"""From a token classifier's output to entities, grouped as Transformers' `simple` strategy does."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Annotated, Self, TypedDict

import numpy as np
from msgspec import Meta

from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Options, Prepared
from duolane.models.processing.tasks.base import Result, Task
from duolane.models.processing.tasks.classes import activation_of, labelled_output
from duolane.models.processing.text import token_input
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensors

OUTSIDE = "O"
BEGIN, INSIDE = "B-", "I-"


class Entity(TypedDict):
    """Tokens in a row that have one label."""

    label: Annotated[str, Meta(description="Its kind, without `B-` or `I-`.")]
    score: Annotated[float, Meta(description="The mean of its tokens' scores.")]
    text: Annotated[str, Meta(description="Its part of the text as sent.")]
    start: Annotated[int, Meta(description="Its first character, counted in code points from 0.")]
    end: Annotated[int, Meta(description="The character after its last.")]


class EntitiesResult(Result):
    """What a token classifier finds in a text."""

    entities: Annotated[list[Entity], Meta(description="In the text's order.")]


class EntityFinder(Task):
    name = "entities"
    result_type = EntitiesResult
    needs_spans = True

    def __init__(self, labels: Sequence[str], config: ModelConfig, spec: ModelSpec) -> None:
        self._labels = labels
        self._output = labelled_output(config, spec)
        self._activation = activation_of(config, spec, len(labels))

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec) -> Self | None:
        if not (config.labels and (ids := token_input(spec.inputs))):
            return None
        shape = labelled_output(config, spec).shape or ()
        if len(shape) != 3 or shape[1] not in (VARIABLE, *(ids.shape or ())[1:]):
            return None
        is_one_row = VARIABLE not in shape[1:] and prod(shape[1:]) == len(config.labels)
        return None if is_one_row else cls(config.labels, config, spec)

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> EntitiesResult:
        self._check_shape((output := outputs[self._output.name]).shape)
        if output.shape[1] < item.tokens:
            raise BadConfig(f"Output {self._output.name!r} does not have a row for each token.")
        placed = [(token, span) for token, span in enumerate(item.spans) if span]
        logits = output[0, [token for token, _ in placed]].astype(np.float64)
        scores = (self._activation(logits) if self._activation else logits).max(axis=1).tolist()
        labels = [self._labels[index] for index in logits.argmax(axis=1).tolist()]
        starts = [i for i, label in enumerate(labels) if not i or _begins(label, labels[i - 1])]
        entities: list[Entity] = []
        for first, end in pairwise([*starts, len(labels)]):
            label, score = labels[first].split("-", 1)[-1], sum(scores[first:end]) / (end - first)
            spans = [span for _, span in placed[first:end] if span[0] < span[1]]
            is_wanted = options.threshold is None or score >= options.threshold
            if label != OUTSIDE and spans and is_wanted:
                start, stop = spans[0][0], spans[-1][1]
                text = item.text[start:stop]
                entities.append(
                    {"label": label, "score": score, "text": text, "start": start, "end": stop}
                )
        return {"entities": entities}

    def _check_shape(self, shape: Shape) -> None:
        if len(shape) != 3 or shape[2] not in (VARIABLE, len(self._labels)):
            raise BadConfig(
                f"The config has {len(self._labels)} labels for each token, but output "
                f"{self._output.name!r} is {list(shape)}."
            )


def _begins(label: str, previous: str) -> bool:
    return label.startswith(BEGIN) or _kind(label) != _kind(previous)


def _kind(label: str) -> str:
    return label[len(BEGIN) :] if label.startswith((BEGIN, INSIDE)) else label
