"""What a task is, and the activations that several share."""

from typing import Annotated, ClassVar, NotRequired, Protocol, Self, TypedDict

import numpy as np
from msgspec import Meta

from duolane.models.config import ModelConfig
from duolane.models.processing.media import Options, Prepared
from duolane.models.spec import ModelSpec, Tensor, Tensors

Label = Annotated[str, Meta(description="The class's name in the config's `labels`.")]
Index = Annotated[int, Meta(description="The class's number, from 0.")]
Score = Annotated[
    float, Meta(description="From 0 to 1, unless the config leaves logits as they are.")
]


class Result(TypedDict):
    """What every task's result may have."""

    truncated: NotRequired[Annotated[bool, Meta(description="The text was cut to the limit.")]]


class Task(Protocol):
    """Turns a model's outputs into what a person asked for, such as classes or boxes."""

    name: ClassVar[str]  # as a model's description gives it
    result_type: ClassVar[type[Result]]  # which the API's schema is made from
    needs_spans: ClassVar[bool] = False  # each token's place in its text

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec) -> Self | None:
        """None unless the config asks for this task. Raises BadConfig if the model cannot do it."""

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> Result:
        """`outputs` are those for `item` alone. Raises BadConfig if their shapes are wrong."""


def softmax(scores: Tensor) -> Tensor:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    shares: Tensor = powers / powers.sum(axis=-1, keepdims=True)
    return shares


def sigmoid(scores: Tensor) -> Tensor:
    shares: Tensor = np.exp(-np.logaddexp(0, -scores))  # which cannot overflow
    return shares
