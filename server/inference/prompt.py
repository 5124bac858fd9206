"""What a caller asks of a model that generates text, and what a codec is told of the answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct


class Chat(Struct, frozen=True):
    messages: Sequence[Mapping[str, str]]  # each with `role` and `content`


class Prompt(Struct, frozen=True, kw_only=True):
    """None leaves a limit or a promise to the model's config, and a promise of 0 is none."""

    source: Chat | str | list[int]
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignores_end_tokens: bool = False
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    alternatives: int | None = None  # to give with each token's logprob, or None for no logprobs
    first_token_ms: float | None = None
    per_token_ms: float | None = None

    @property
    def size(self) -> int:
        """In characters or tokens."""
        if isinstance(self.source, Chat):
            return sum(len(message["content"]) for message in self.source.messages)
        return len(self.source)


class Lane(NamedTuple):
    mode: str
    backend: str
    precision: str


class Scored(Protocol):
    """A token of the answer. The last two are known only if the prompt asks for `alternatives`."""

    @property
    def id(self) -> int: ...
    @property
    def logprob(self) -> float: ...
    @property
    def alternatives(self) -> Sequence[tuple[int, float]]: ...
