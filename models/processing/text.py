"""From a text to a model's inputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from duolane.models.config import TextConfig
from duolane.models.errors import BadConfig, BadInput, BadModel
from duolane.models.json_text import decode_text
from duolane.models.processing.media import MOST_ITEMS, Prepared
from duolane.models.processing.synthetic import is_mask
from duolane.models.spec import VARIABLE, ModelSpec, Tensors, TensorSpec

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer, Encoding

DEFAULT_MAX_TOKENS = 512
LONGEST_TEXT = 1 << 22  # characters; tokenizing more only to cut it would hold a thread up


class Tokenizer:
    def __init__(self, file: Path) -> None:
        """The file is untrusted, so the builder must have loaded it before the server does."""
        try:
            import tokenizers  # the rest of the server runs without it
        except ImportError as error:
            raise BadModel("Text needs the tokenizers package: pip install tokenizers.") from error
        tokenizers.set_max_threads(1)  # requests run side by side; other cores are the models'
        self._truncation = tokenizers.Truncation
        try:
            try:  # unlike `from_str`, this leaves the GIL to the event loop
                described = tokenizers.Tokenizer.from_file(str(file))
            except ValueError:  # as for a byte order mark
                text = decode_text(file.read_bytes(), "The tokenizer", BadModel)
                described = tokenizers.Tokenizer.from_str(text)
            self.compiled: CompiledTokenizer = described.compile()
        except ValueError as error:
            raise BadModel(f"The tokenizer is not a valid tokenizer.json: {error}.") from error
        truncation = described.truncation
        self.max_tokens = truncation.max_length if truncation else None
        self.truncation_side = truncation.direction if truncation else "right"
        added = self.compiled.added_tokens
        self.special_ids = {id for id, token in added.items() if token.special}
        self.verbatim = [token.content for token in added.values() if not token.normalized]
        named = (self.compiled.token_to_id(token) for token in ("[PAD]", "<pad>"))
        self.pad_id = (
            described.padding.pad_id if described.padding else next(filter(None, named), 0)
        )

    def encode(self, text: str, most: int, side: Literal["left", "right"] = "right") -> "Encoding":
        try:
            truncation = self._truncation(most, direction=side)
            return self.compiled.encode(text, padding=None, truncation=truncation)
        except TypeError as error:
            raise BadInput(
                "The text has half of a surrogate pair, so it is not Unicode."
            ) from error
        except ValueError as error:
            raise BadInput(f"The tokenizer failed on the text: {error}.") from error


class TextReader:
    noun = "text"
    most_items = MOST_ITEMS

    def __init__(self, config: TextConfig, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        """Raises BadConfig if a tokenizer cannot make this model's inputs."""
        self._tokenizer = tokenizer
        self._config = config
        side = config.truncation_side
        self._side = tokenizer.truncation_side if side == "auto" else side
        self._inputs = [(tensor, _role(tensor)) for tensor in spec.inputs]
        if (ids := token_input(spec.inputs)) is None:
            found = {tensor.name: list(tensor.shape or ()) for tensor in spec.inputs}
            raise BadConfig(
                "Text needs a model that takes token ids of shape [batch, tokens], and besides "
                f"only a mask, token types or positions, but this has {found}."
            )
        self._length = length = ids.shape[1] if ids.shape else VARIABLE
        usual = tokenizer.max_tokens or DEFAULT_MAX_TOKENS if length == VARIABLE else length
        self.max_tokens = config.max_tokens or usual
        if length != VARIABLE and self.max_tokens > length:
            raise BadConfig(f"text.max_tokens is {self.max_tokens}, but the model takes {length}.")
        cased = (token for token in tokenizer.verbatim if token != token.lower())
        self._cased = _any_of(list(cased) if config.lowercase else [])
        self._prompt_tokens = self._count_prompt() if config.prompt else 0

    def blank(self) -> None:
        return None

    def read(self, item: str) -> Prepared:
        whole = self._config.prompt + item
        text = self._in_case(
            whole[:LONGEST_TEXT] if self._side == "right" else whole[-LONGEST_TEXT:]
        )
        # One token too many shows that there are more.
        encoding = self._tokenizer.encode(text, self.max_tokens + 1, self._side)
        truncated = len(encoding) > self.max_tokens or len(whole) > LONGEST_TEXT
        if truncated and not self._config.truncate:
            raise BadInput(
                f"The text is over {self.max_tokens} tokens (text.max_tokens), and the model's "
                "config turns truncation off. Send it in parts."
            )
        if truncated:
            encoding = self._tokenizer.encode(text, self.max_tokens, self._side)
        if len(encoding) <= (0 if self._config.pool_prompt else self._prompt_tokens):
            raise BadInput("The text is empty: it gives no tokens.")
        inputs = self.tensors(encoding.ids, encoding.type_ids)
        return Prepared(
            inputs, tokens=len(encoding), truncated=truncated, prompt_tokens=self._prompt_tokens
        )

    def tensors(self, ids: list[int], type_ids: list[int]) -> Tensors:
        count = len(ids)
        values = {"ids": ids, "mask": 1, "types": type_ids, "positions": range(count)}
        inputs = {}
        for tensor, role in self._inputs:
            padding = self._tokenizer.pad_id if role == "ids" else 0
            inputs[tensor.name] = np.full((1, max(count, self._length)), padding, tensor.dtype)
            inputs[tensor.name][0, :count] = values[role]
        return inputs

    def _in_case(self, text: str) -> str:
        """Lowercase, if configured, as tokenizers does: by letter, sparing tokens like [SEP]."""
        if not self._config.lowercase:
            return text
        parts = self._cased.split(text)
        sigma = "\N{GREEK CAPITAL LETTER SIGMA}"  # Python gives it another form at a word's end
        parts[::2] = [part.replace(sigma, sigma.lower()).lower() for part in parts[::2]]
        return "".join(parts)

    def _count_prompt(self) -> int:
        ids = self._tokenizer.encode(self._in_case(self._config.prompt), self.max_tokens).ids
        if len(ids) >= self.max_tokens:
            raise BadConfig(f"text.prompt leaves no room for a text in {self.max_tokens} tokens.")
        return len(ids) - bool(self._tokenizer.special_ids.intersection(ids[-1:]))


def token_input(inputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The input for token ids, or None unless a tokenizer can supply all of `inputs`."""
    ids = [tensor for tensor in inputs if _role(tensor) == "ids"]
    return ids[0] if len(ids) == 1 and all(map(_holds_tokens, inputs)) else None


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _role(tensor: TensorSpec) -> str:
    name = tensor.name.lower()
    if is_mask(name):
        return "mask"
    if "type" in name or "segment" in name:
        return "types"
    return "positions" if "position" in name else "ids"


def _holds_tokens(tensor: TensorSpec) -> bool:
    is_wide = tensor.datatype in ("INT32", "INT64", "UINT32", "UINT64")
    is_batch = tensor.shape is None or (len(tensor.shape) == 2 and tensor.shape[0] in (1, VARIABLE))
    return is_batch and (is_wide or (_role(tensor) != "ids" and tensor.datatype != "BYTES"))
