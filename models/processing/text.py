"""From a text, a pair of texts or token ids to a model's inputs."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duolane.models.config import TextConfig
from duolane.models.errors import BadConfig, BadInput
from duolane.models.processing.media import MOST_ITEMS, NO_OPTIONS, Options, Prepared, Span
from duolane.models.processing.offsets import BYTE_LEVEL_SPACE, find_spans
from duolane.models.processing.synthetic import empty_past, is_mask, is_past
from duolane.models.processing.tokenizer import Template, Tokenizer
from duolane.models.spec import VARIABLE, ModelSpec, Tensors, TensorSpec

DEFAULT_MAX_TOKENS = 512
LONGEST_TEXT = 1 << 22  # characters; tokenizing more only to cut it would hold a thread up
SPANNED_PER_TOKEN = 32  # characters of a text that are read, if its tokens must be placed in it

# Which of a pair's texts is longer decides which keeps an odd token. They are counted this many
# times the limit far.
_PAIR_REACH = 16


class TextReader:
    noun = "text"
    most_items = MOST_ITEMS

    def __init__(
        self, config: TextConfig, spec: ModelSpec, tokenizer: Tokenizer, has_spans: bool = False
    ) -> None:
        """Raises BadConfig if a tokenizer cannot make this model's inputs."""
        self._tokenizer = tokenizer
        self._config = config
        self._has_spans = has_spans
        side = "right" if has_spans else config.truncation_side  # they are found from the start
        self._side = tokenizer.truncation_side if side == "auto" else side
        self._inputs = [(tensor, _role(tensor)) for tensor in spec.inputs]
        self._length = length = declared_length(config, spec)
        usual = tokenizer.max_tokens or DEFAULT_MAX_TOKENS if length == VARIABLE else length
        self.max_tokens = config.max_tokens or usual
        self._longest = SPANNED_PER_TOKEN * self.max_tokens if has_spans else LONGEST_TEXT
        try:
            self._template = tokenizer.template(1)
        except BadInput as error:
            raise BadConfig(str(error)) from error
        self._room = self.max_tokens - self._template.special_tokens
        cased = (token for token in tokenizer.verbatim if token != token.lower())
        self._cased = _any_of(list(cased) if config.lowercase else [])
        self._is_byte_level = BYTE_LEVEL_SPACE in "".join(tokenizer.tokens(self._encode("a a", 9)))
        prompts = (config.prompt, *config.prompts.values())
        self._prompt_tokens = {prompt: self._count_prompt(prompt) for prompt in prompts}

    def blank(self) -> None:
        return None

    def read(self, item: str, options: Options = NO_OPTIONS) -> Prepared:
        prompt = self._prompt(options)
        whole, prompt_tokens = prompt + item, self._prompt_tokens[prompt]
        own = self._encode(whole, self._room + 1)  # one token too many shows that there are more
        truncated = self._is_truncated(len(own) > self._room, whole)
        own = self._cut(own, self._room)
        ids, types = self._template.fill(own)
        if len(ids) <= (0 if self._config.pool_prompt else prompt_tokens):
            raise BadInput("The text is empty: it gives no tokens.")
        spans = self._spans(whole, own, len(prompt)) if self._has_spans else ()
        text = item if self._has_spans else ""
        inputs = self.tensors(ids, types)
        return Prepared(inputs, None, len(ids), truncated, prompt_tokens, text, spans)

    def read_pair(
        self, item: tuple[str, str], options: Options, firsts: dict[str, list[int]]
    ) -> Prepared:
        """A pair that is too long loses tokens from its longer text first, as in Transformers.

        `firsts` keeps the tokens of the last first text, since a rerank repeats its query.
        """
        template = self._pair_template
        room = self.max_tokens - template.special_tokens
        if room < 2:
            raise BadInput(f"A pair does not fit in {self.max_tokens} tokens (text.max_tokens).")
        if item[0] not in firsts:
            firsts.clear()
            firsts[item[0]] = self._encode(self._prompt(options) + item[0], _PAIR_REACH * room)
        first, second = firsts[item[0]], self._encode(item[1], _PAIR_REACH * room)
        count = len(first) + len(second)
        second = self._cut(second, options.max_second_tokens or len(second))
        self._is_truncated(len(first) + len(second) > room, *item)
        kept_first, kept_second = _share_out(len(first), len(second), room)
        ids, types = template.fill(self._cut(first, kept_first), self._cut(second, kept_second))
        if not ids:
            raise BadInput("The pair is empty: it gives no tokens.")
        truncated = kept_first + kept_second < count or max(map(len, item)) > self._longest
        return Prepared(self.tensors(ids, types), tokens=len(ids), truncated=truncated)

    def read_ids(self, item: Sequence[int], options: Options = NO_OPTIONS) -> Prepared:
        """The ids go to the model as they are: nothing is added, and nothing cut."""
        size = self._tokenizer.vocabulary_size
        if not 0 < len(item) <= self.max_tokens:
            raise BadInput(f"It has {len(item)} ids, and the model takes 1 to {self.max_tokens}.")
        if (stray := next((id for id in item if not 0 <= id < size), None)) is not None:
            raise BadInput(
                f"The id {stray!r:.40} is not among the {size} of this model's tokenizer. If a "
                "client made the ids with another, have it send the text."
            )
        if options.prompt_name is not None:
            raise BadInput("Token ids get no prompt. Leave prompt_name out, or send the text.")
        return Prepared(self.tensors(item, [0] * len(item)), tokens=len(item))

    def tensors(self, ids: Sequence[int], type_ids: Sequence[int]) -> Tensors:
        count = len(ids)
        values = {"ids": ids, "mask": 1, "types": type_ids, "positions": range(count)}
        inputs = {}
        for tensor, role in self._inputs:
            if role == "past":
                inputs[tensor.name] = np.zeros(empty_past(tensor), tensor.dtype)
                continue
            padding = self._tokenizer.pad_id if role == "ids" else 0
            inputs[tensor.name] = np.full((1, max(count, self._length)), padding, tensor.dtype)
            inputs[tensor.name][0, :count] = values[role]
        return inputs

    @cached_property
    def _pair_template(self) -> Template:
        return self._tokenizer.template(2)

    def _prompt(self, options: Options) -> str:
        if options.prompt_name is None:
            return self._config.prompt
        if (prompt := self._config.prompts.get(options.prompt_name)) is None:
            raise BadInput(
                f"The model has no prompt named {options.prompt_name!r:.40}. Its text.prompts are "
                f"{list(self._config.prompts)!r:.300}."
            )
        return prompt

    def _encode(self, text: str, most: int) -> list[int]:
        text = text[: self._longest] if self._side == "right" else text[-self._longest :]
        return self._tokenizer.encode(self._in_case(text), max(most, 1), self._side)

    def _cut(self, ids: list[int], most: int) -> list[int]:
        return ids[:most] if self._side == "right" else ids[max(0, len(ids) - most) :]

    def _is_truncated(self, has_too_many: bool, *texts: str) -> bool:
        """Raises BadInput if it is, and the config forbids that."""
        truncated = has_too_many or max(map(len, texts)) > self._longest
        if truncated and not self._config.truncate:
            raise BadInput(
                f"The text is over {self.max_tokens} tokens (text.max_tokens), and the model's "
                "config turns truncation off. Send it in parts."
            )
        return truncated

    def _spans(self, whole: str, ids: Sequence[int], start: int) -> list[Span | None]:
        """Each token's place in the text that begins at `start`, after the prompt."""
        spans = find_spans(whole[: self._longest], self._tokenizer.tokens(ids), self._is_byte_level)
        placed: list[Span | None] = [None] * self._template.leading_tokens
        for first, end in spans:
            is_prompt = 0 < end <= start
            placed.append(None if is_prompt else (max(first - start, 0), max(end - start, 0)))
        return placed

    def _in_case(self, text: str) -> str:
        """Lowercase, if configured, as tokenizers does: by letter, sparing tokens like [SEP]."""
        if not self._config.lowercase:
            return text
        parts = self._cased.split(text)
        sigma = "\N{GREEK CAPITAL LETTER SIGMA}"  # Python gives it another form at a word's end
        parts[::2] = [part.replace(sigma, sigma.lower()).lower() for part in parts[::2]]
        return "".join(parts)

    def _count_prompt(self, prompt: str) -> int:
        if not prompt:
            return 0
        if (count := len(self._encode(prompt, self._room))) >= self._room:
            raise BadConfig(f"A prompt leaves no room for a text in {self.max_tokens} tokens.")
        return self._template.leading_tokens + count


class PairReader:
    """For one request."""

    noun = "pair"
    most_items = MOST_ITEMS

    def __init__(self, texts: TextReader) -> None:
        self._texts = texts
        self._firsts: dict[str, list[int]] = {}

    def read(self, item: tuple[str, str], options: Options = NO_OPTIONS) -> Prepared:
        return self._texts.read_pair(item, options, self._firsts)

    def blank(self) -> None:
        return None


class IdReader:
    noun = "token list"
    most_items = MOST_ITEMS

    def __init__(self, texts: TextReader) -> None:
        self._texts = texts

    def read(self, item: Sequence[int], options: Options = NO_OPTIONS) -> Prepared:
        return self._texts.read_ids(item, options)

    def blank(self) -> None:
        return None


def token_input(inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The input for token ids, or None unless a tokenizer can supply all of `inputs`."""
    ids = [tensor for tensor in inputs if _role(tensor) == "ids"]
    return ids[0] if len(ids) == 1 and all(map(_is_fillable, inputs)) else None


def declared_length(config: TextConfig, spec: ModelSpec) -> int:
    """The tokens in the model's input, or VARIABLE. Raises BadConfig if it takes no text."""
    if (ids := token_input(spec.inputs)) is None:
        found = {tensor.name: list(tensor.shape or ()) for tensor in spec.inputs}
        raise BadConfig(
            "Text needs a model that takes token ids of shape [batch, tokens], and besides only a "
            f"mask, token types, positions or past_key_values, but this has {found}."
        )
    length = ids.shape[1] if ids.shape else VARIABLE
    if length != VARIABLE and (config.max_tokens or 0) > length:
        raise BadConfig(f"text.max_tokens is {config.max_tokens}, but the model takes {length}.")
    return length


def _share_out(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps. The shorter gives way only down to half of the room."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _role(tensor: TensorSpec) -> str:
    name = tensor.name.lower()
    if is_past(tensor):
        return "past"
    if is_mask(name):
        return "mask"
    if "type" in name or "segment" in name:
        return "types"
    return "positions" if "position" in name else "ids"


def _is_fillable(tensor: TensorSpec) -> bool:
    is_wide = tensor.datatype in ("INT32", "INT64", "UINT32", "UINT64")
    is_batch = tensor.shape is None or (len(tensor.shape) == 2 and tensor.shape[0] in (1, VARIABLE))
    is_other = _role(tensor) != "ids" and tensor.datatype != "BYTES"
    return is_past(tensor) or (is_batch and (is_wide or is_other))
