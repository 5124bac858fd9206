"""From a text encoder's output to one vector."""

from collections.abc import Callable, Mapping

import numpy as np

from duolane.models.config import TextConfig, find_output
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Options, Prepared, Result
from duolane.models.spec import ModelSpec, Tensor, Tensors

# From the tokens' vectors, and their places in the text counted from 1.
_POOLINGS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda tokens, _: tokens.mean(axis=0),
    "max": lambda tokens, _: tokens.max(axis=0),
    "cls": lambda tokens, _: tokens[0],
    "last": lambda tokens, _: tokens[-1],
    "weighted_mean": lambda tokens, places: np.average(tokens, axis=0, weights=places),
    "mean_sqrt_len": lambda tokens, _: tokens.sum(axis=0) / len(tokens) ** 0.5,
}


class Embedder:
    def __init__(self, config: TextConfig, spec: ModelSpec) -> None:
        """Raises BadConfig if the output does not suit the pooling."""
        self._config = config
        self._output = output = find_output(spec, "text.output", config.output)
        if output.shape is not None:
            self._check_rank(len(output.shape))
        if not config.pool_prompt and config.prompt and config.pooling == "none":
            raise BadConfig("text.pool_prompt can leave the prompt out only with text.pooling.")

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> Result:
        output = outputs[self._output.name]
        self._check_rank(output.ndim)
        vector = output[0].astype(np.float32, copy=False)
        if pool := _POOLINGS.get(self._config.pooling):
            first = 0 if self._config.pool_prompt else item.prompt_tokens
            tokens = vector[first : item.tokens]
            vector = pool(tokens, np.arange(len(tokens), dtype=np.float32) + first + 1)
        if self._config.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return {"embedding": np.ascontiguousarray(vector[: self._config.dimensions])}

    def _check_rank(self, rank: int) -> None:
        pooling = self._config.pooling
        expected = ["batch", "width"] if pooling == "none" else ["batch", "tokens", "width"]
        if rank != len(expected):
            raise BadConfig(
                f"With text.pooling {pooling!r}, output {self._output.name!r} must be "
                f"[{', '.join(expected)}], but it has {rank} axes. Set text.pooling or text.output."
            )
