"""What a generator runs: a step, which takes some sequences a few tokens further each.

A generator is a `Runner` whose inputs are a `Step` and whose outputs are `Picks`, each as a dict
of its fields. It keeps nothing between steps but its KV cache, in numbered blocks of
`BLOCK_TOKENS` positions. The scheduler says which blocks hold which sequence. Sequences may share
a full block, and no step writes to one that is shared.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from duolane.backends.base import Backend, Device
from duolane.models.errors import UnsupportedModel

BLOCK_TOKENS = 16
MOST_STEP_TOKENS = 512
MOST_SEQUENCES = 64  # in a step
MOST_CHUNK_TOKENS = MOST_STEP_TOKENS - MOST_SEQUENCES  # of a prompt, beside a token of each other

# Values of `Step.wanted`. From 0 up it is a token, its log-probability, and so many alternatives.
NOTHING = -2  # the sequence's prompt goes on in a later step
TOKEN = -1


class Step(NamedTuple):
    tokens: NDArray[np.int32]  # the new tokens of all sequences, one sequence after another
    # The rest have a row for each sequence.
    counts: NDArray[np.int32]  # how many of `tokens` are its own
    starts: NDArray[np.int32]  # the position of the first of them: all before it are cached
    blocks: NDArray[np.int32]  # its blocks in order, up to its last new token, then padding
    wanted: NDArray[np.int32]
    # The temperature (0 takes the likeliest token), top_p, and a random number from 0 up to 1.
    sampling: NDArray[np.float64]


class Picks(NamedTuple):
    """A row for each sequence: its next token, then the likeliest ones, best first.

    There are as many columns as the largest of `wanted` needs. What was not wanted is 0.
    """

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]  # of the model's own distribution, before any temperature


@dataclass(frozen=True, slots=True)
class GeneratorRequest:
    """What to build a generator from."""

    model: Path  # ONNX Runtime's generator opens it again at every load
    device: Device  # OpenCL's for our kernels, or ONNX Runtime's
    context: int  # the most positions in a sequence
    cache_tokens: int | None  # the cache's size, or None for as much as suits `most_cache_bytes`
    most_cache_bytes: int

    def blocks(self, token_bytes: int) -> int:
        """How many blocks the cache has, if a position takes `token_bytes` of it."""
        if self.cache_tokens is not None:
            return -(-self.cache_tokens // BLOCK_TOKENS)
        useful = MOST_SEQUENCES * -(-self.context // BLOCK_TOKENS)
        if not (fitting := self.most_cache_bytes // (token_bytes * BLOCK_TOKENS)):
            raise UnsupportedModel("Not one block of the model's KV cache fits in its memory.")
        return min(useful, fitting)


@dataclass(frozen=True, slots=True)
class GeneratorReport:
    vocabulary: int
    blocks: int
    cache_bytes: int  # of all blocks
    weight_bytes: int  # as the engine keeps them
    weight_type: str  # of its matrices: fp32, fp16, bf16 or int8


class GeneratorBackend(Backend, Protocol):
    """An engine's generators on one device. `load` takes a folder that `build` filled."""

    def build(self, request: GeneratorRequest, folder: Path) -> GeneratorReport:
        """Fill the empty `folder`, which may be renamed afterwards. Raises UnsupportedModel."""
