"""The text side of a model that generates: prompts to token ids, and ids back to text."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import BadConfig, BadInput
from duolane.models.processing.chat_template import SIMPLE_CHAT, Messages, render
from duolane.models.processing.control_tokens import ControlTokens, unused_mark
from duolane.models.processing.text import LONGEST_TEXT
from duolane.models.processing.text_stream import TextStream, TokenBytes
from duolane.models.processing.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer

_TEMPLATE_ROOM = 1 << 16  # characters that a template may add, so that the tokens get counted
_UNMERGED = "\U0010fffd"  # a character that no vocabulary joins with another


class Language:
    def __init__(self, config: GenerateConfig, tokenizer: Tokenizer) -> None:
        self.config = config
        self._tokenizer = tokenizer
        self._longest = min(CHARACTERS_PER_TOKEN * config.context, LONGEST_TEXT)
        try:
            self._around_text = tokenizer.template(1)
            self._bytes = TokenBytes(tokenizer)
            self._unmerged = self._encode(_UNMERGED)
        except BadInput as error:
            raise BadConfig(str(error)) from error

    def warm(self) -> None:
        """Do what would slow the first chat, such as compiling the template. It blocks."""
        with suppress(BadInput):  # of which a request will be told
            self.chat_prompt(SIMPLE_CHAT)

    def chat_prompt(self, messages: Messages) -> list[int]:
        """The ids that ask for the assistant's next message. It blocks."""
        if self.config.chat_template is None:
            raise BadInput(
                "This model has no chat template, so it takes only plain completions. Use "
                "/v1/completions, or set `generate.chat_template` in its config."
            )
        if not 0 < len(messages) < self.config.context:
            raise BadInput(
                f"The chat has {len(messages)} messages. It needs one at least, and the model's "
                f"context is {self.config.context} tokens."
            )
        written = "".join(text for message in messages for text in message.values())
        self._check_length(written)
        mark = unused_mark(written + self.config.chat_template)
        longest = 2 * self._longest + _TEMPLATE_ROOM  # with the marks
        prompt = render(self.config, self._controls.marked(messages, mark), longest)
        pieces = self._controls.pieces(prompt, mark)
        if len(pieces) > self.config.context:
            raise self._too_long(f"at least {len(pieces)} tokens")
        ids = self._encode(pieces[0])
        for piece in pieces[1:]:
            ids += self._encode_continuation(piece)
        self._check_controls(ids, pieces)
        return _not_empty(ids)

    def text_prompt(self, text: str) -> list[int]:
        """The ids of a plain prompt, which may spell special tokens. It blocks."""
        self._check_length(text)
        ids, _ = self._around_text.fill(self._encode(text))
        return _not_empty(ids)

    def answer_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """The most tokens that the answer may have."""
        context = self.config.context
        if (room := context - prompt_tokens) < 1:
            raise self._too_long(f"{prompt_tokens} tokens")
        if max_tokens is None:
            return min(self.config.max_tokens, room)
        if max_tokens > room:
            raise BadInput(
                f"The prompt has {prompt_tokens} tokens and max_tokens is {max_tokens}, but the "
                f"model's context is {context} tokens for both. Ask for {room} at most."
            )
        return max_tokens

    def token_bytes(self, id: int) -> bytes:
        """A special token gives its spelling, and an id that the tokenizer lacks gives nothing."""
        return self._bytes.within_text(id)

    def text_stream(self, prompt: Sequence[int], stop: Sequence[str]) -> TextStream:
        return TextStream(self._bytes, prompt, stop)

    @cached_property
    def _controls(self) -> ControlTokens:
        """Some tokenizers do not call their chat's own tokens special."""
        named, ends = set(self.config.template_tokens.values()), self.config.end_tokens
        added, special = self._tokenizer.added.items(), self._tokenizer.special
        return ControlTokens(
            {id: word for id, word in added if id in special or id in ends or word in named}
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, 4 * len(text) + _TEMPLATE_ROOM)

    def _encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        ids, lead = self._encode(_UNMERGED + text), len(self._unmerged)
        return ids[lead:] if ids[:lead] == self._unmerged else self._encode(text)

    def _check_controls(self, ids: Sequence[int], pieces: Sequence[str]) -> None:
        """A tokenizer that normalizes text may find a control token under another spelling."""
        controls = self._controls.ids.difference(self._unmerged)  # which may be the unknown token
        spelled = sum(1 for piece in pieces for _ in self._controls.spelled_in(piece))
        if sum(id in controls for id in ids) > spelled:
            raise BadInput("A message has text that the tokenizer reads as a special token.")

    def _check_length(self, text: str) -> None:
        if len(text) > self._longest:
            raise self._too_long(f"{len(text)} characters")

    def _too_long(self, size: str) -> BadInput:
        return BadInput(
            f"The prompt has {size}, but the model's context is {self.config.context} tokens, "
            "with the answer. Shorten it."
        )


def _not_empty(ids: list[int]) -> list[int]:
    if not ids:
        raise BadInput("The prompt is empty: it gives no tokens.")
    return ids
