"""From an encoder's output for a text or a picture to one vector."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, cast

import numpy as np
from msgspec import Meta

from duolane.models.config import ImageEmbeddingConfig, ModelConfig, TextConfig, find_output
from duolane.models.errors import BadConfig, BadInput
from duolane.models.processing.media import Options, Prepared
from duolane.models.processing.tasks.base import Result, Task
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensor, Tensors

# From the tokens' vectors, and their places in the text counted from 1.
_POOLINGS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda tokens, _: tokens.mean(axis=0),
    "max": lambda tokens, _: tokens.max(axis=0),
    "cls": lambda tokens, _: tokens[0],
    "last": lambda tokens, _: tokens[-1],
    "weighted_mean": lambda tokens, places: np.average(tokens, axis=0, weights=places),
    "mean_sqrt_len": lambda tokens, _: tokens.sum(axis=0) / len(tokens) ** 0.5,
}


class EmbeddingResult(Result):
    """What an embedder makes of a text or a picture."""

    embedding: Annotated[list[float], Meta(description="Near to those of similar inputs.")]


class Embedder(Task):
    name = "embedding"
    result_type = EmbeddingResult

    def __init__(self, config: TextConfig | ImageEmbeddingConfig, spec: ModelSpec) -> None:
        """Raises BadConfig if the output does not suit the pooling."""
        self._config = config
        self._text = text = config if isinstance(config, TextConfig) else None
        self._section = "text" if text else "image_embedding"
        self._output = output = find_output(spec, f"{self._section}.output", config.output)
        self._width = VARIABLE if output.shape is None else self._width_of(output.shape)
        has_prompt = text and (text.prompt or text.prompts)
        if text and has_prompt and not text.pool_prompt and text.pooling == "none":
            raise BadConfig("text.pool_prompt can leave the prompt out only with text.pooling.")

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec) -> Self | None:
        section: TextConfig | ImageEmbeddingConfig | None = config.image_embedding
        if section and not config.image:
            raise BadConfig("`image_embedding` needs `image`, which says how pictures are read.")
        if config.text and config.text.embeds:
            section = config.text
        if section and config.labels:
            key = "text" if section is config.text else "image_embedding"
            raise BadConfig(f"`labels` asks for classes and `{key}` for an embedding. Choose one.")
        return cls(section, spec) if section else None

    @property
    def width(self) -> int:
        """Of its embeddings, unless a request asks for fewer `dimensions`."""
        return min(self._width, (self._text and self._text.dimensions) or self._width)

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> EmbeddingResult:
        # Left as an array, which is written as JSON many times faster than a list.
        return {"embedding": cast(Any, self.embed(item, outputs, options))}

    def embed(self, item: Prepared, outputs: Tensors, options: Options) -> Tensor:
        output, text = outputs[self._output.name], self._text
        self.check_dimensions(options.dimensions, self._width_of(output.shape))
        vector = output[0].astype(np.float32, copy=False)
        if pool := _POOLINGS.get(self._config.pooling):
            first = 0 if not text or text.pool_prompt else item.prompt_tokens
            tokens = vector[first : item.tokens] if text else vector
            vector = pool(tokens, np.arange(len(tokens), dtype=np.float32) + first + 1)
        # A request's `dimensions` come before normalizing, as at OpenAI. The config's come after,
        # as in sentence-transformers.
        vector = vector.ravel()[: options.dimensions]
        if self._config.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return np.ascontiguousarray(vector[: text.dimensions if text else None])

    def check_dimensions(self, asked: int | None, width: int | None = None) -> None:
        """Raises BadInput if more are asked for than the embedding is known to have."""
        limits = (width or self._width, self._text and self._text.dimensions)
        known = [limit for limit in limits if limit and limit != VARIABLE]
        if asked and known and asked > min(known):
            raise BadInput(
                f"`dimensions` is {asked}, but this model's embeddings have {min(known)}."
            )

    def _width_of(self, shape: Shape) -> int:
        section, pooling = self._section, self._config.pooling
        expected = ["batch", "width"] if pooling == "none" else ["batch", "tokens", "width"]
        if pooling == "none" and len(shape) == 4 and set(shape[2:]) <= {1, VARIABLE}:
            shape = shape[:2]  # as a CNN's global pooling leaves it
        if len(shape) != len(expected):
            raise BadConfig(
                f"With {section}.pooling {pooling!r}, output {self._output.name!r} must be "
                f"[{', '.join(expected)}], but it is {list(shape)}. Set {section}.pooling or "
                f"{section}.output."
            )
        return shape[-1]
