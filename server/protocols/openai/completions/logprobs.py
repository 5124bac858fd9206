"""Log-probabilities in the form of each route. A token's are encoded when it comes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from msgspec import Raw, Struct

from duolane.server.inference.prompt import Scored
from duolane.server.protocols.encoding import to_json_text
from duolane.server.protocols.openai.completions import answers

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Entry(Struct, frozen=True, gc=False):
    start: int  # in the answer's characters
    end: int
    token: bytes
    logprob: float
    encoded: Raw


class Logprobs(ABC):
    """Keeps the tokens of one answer until their text is sent, or they would show a stop string."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._waiting: deque[Entry] = deque()
        self._characters = 0

    def add(self, token: Scored, characters: int) -> int:
        """Gives the size in bytes of what is kept for it."""
        own, logprob = self._token_bytes(token.id), max(token.logprob, LEAST_LOGPROB)
        others = [(self._token_bytes(id), max(p, LEAST_LOGPROB)) for id, p in token.alternatives]
        encoded = to_json_text(self._describe(own, logprob, others))
        start = self._characters
        self._characters += characters
        self._waiting.append(Entry(start, self._characters, own, logprob, Raw(encoded)))
        return len(encoded)

    def take(self, is_due: Callable[[Entry], bool]) -> Any:
        """The `logprobs` of a choice, for the oldest tokens, or None if none is due."""
        entries = []
        while self._waiting and is_due(self._waiting[0]):
            entries.append(self._waiting.popleft())
        return self.join(entries) if entries else None

    @abstractmethod
    def join(self, entries: list[Entry]) -> Struct: ...

    @abstractmethod
    def _describe(
        self, own: bytes, logprob: float, others: list[tuple[bytes, float]]
    ) -> object: ...


class OfChat(Logprobs):
    def join(self, entries: list[Entry]) -> answers.ChatLogprobs:
        return answers.ChatLogprobs(cast(Any, [entry.encoded for entry in entries]))

    def _describe(self, own: bytes, logprob: float, others: list[tuple[bytes, float]]) -> object:
        likeliest = [answers.Alternative(_shown(token), p, list(token)) for token, p in others]
        return answers.TokenLogprob(_shown(own), logprob, list(own), likeliest)


class OfCompletion(Logprobs):
    def join(self, entries: list[Entry]) -> answers.CompletionLogprobs:
        return answers.CompletionLogprobs(
            tokens=[_shown(entry.token) for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=cast(Any, [entry.encoded for entry in entries]),
            text_offset=[entry.start for entry in entries],
        )

    def _describe(self, own: bytes, logprob: float, others: list[tuple[bytes, float]]) -> object:
        likeliest: dict[str, float] = {}
        for token, p in (*others, (own, logprob)):
            likeliest.setdefault(_shown(token), p)
        return likeliest


def _shown(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
