"""A tokenizer.json, run by the tokenizers package.

Its release 1 is about 16 times as fast as those before it, but Transformers needs an earlier one,
so that is what a server beside `duolane[export]` has. The two differ in how they truncate. So they
are asked only for a text's own tokens, and the special ones are put around those here.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from duolane.models.errors import BadInput, BadModel
from duolane.models.json_text import decode_text

Side: TypeAlias = Literal["left", "right"]  # the end at which tokens are cut off

CHARACTERS_PER_TOKEN = 32  # far more than in any real text


class Template(Struct, frozen=True):
    """Special tokens with gaps for one text or two, as in `[CLS] A [SEP] B [SEP]`."""

    slots: Sequence[tuple[int | None, int]]  # a token's id, or None for a gap; and its type

    @property
    def special_tokens(self) -> int:
        return sum(id is not None for id, _ in self.slots)

    @property
    def leading_tokens(self) -> int:
        return [id for id, _ in self.slots].index(None)

    def fill(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """The ids and the token types."""
        ids: list[int] = []
        types: list[int] = []
        waiting = iter(texts)
        for id, kind in self.slots:
            tokens = next(waiting) if id is None else (id,)
            ids += tokens
            types += [kind] * len(tokens)
        return ids, types


class Tokenizer:
    def __init__(self, file: Path) -> None:
        """The file is untrusted, so the builder must have loaded it before the server does."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # other cores are the models'
        try:
            import tokenizers  # the rest of the server runs without it
        except ImportError as error:
            raise BadModel("Text needs the tokenizers package: pip install tokenizers.") from error
        kind = _Release1 if hasattr(tokenizers, "CompiledTokenizer") else _Release0
        try:
            try:  # unlike `from_str`, this leaves the GIL to the event loop
                described = tokenizers.Tokenizer.from_file(str(file))
            except Exception:  # as for a byte order mark
                text = decode_text(file.read_bytes(), "The tokenizer", BadModel)
                described = tokenizers.Tokenizer.from_str(text)
            self._release = release = kind(tokenizers, described)
        except BadModel:
            raise
        except Exception as error:  # release 0 raises no narrower one
            raise BadModel(f"The tokenizer is not a valid tokenizer.json: {error}.") from error
        self.max_tokens, self.truncation_side = release.truncation
        self._native = native = release.native
        self.vocabulary_size: int = native.get_vocab_size()
        self.added: dict[int, str] = {id: token.content for id, token in release.added.items()}
        self.special = frozenset(id for id, token in release.added.items() if token.special)
        self.verbatim = [token.content for token in release.added.values() if not token.normalized]
        named = (native.token_to_id(token) for token in ("[PAD]", "<pad>"))
        self.pad_id = next(filter(None, named), 0) if release.pad_id is None else release.pad_id
        self._probe = f"a {native.id_to_token(self.vocabulary_size - 1)}"  # which has some tokens

    def encode(self, text: str, most: int, side: Side = "right") -> list[int]:
        """At most so many ids, without special tokens."""
        try:
            return self._release.encode(text, most, side)
        except TypeError as error:
            raise BadInput(
                "The text has half of a surrogate pair, so it is not Unicode."
            ) from error
        except Exception as error:
            raise BadInput(f"The tokenizer failed on the text: {error}.") from error

    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens, and without ids that the vocabulary lacks."""
        known = [id for id in ids if 0 <= id < 1 << 32 and self._native.id_to_token(id) is not None]
        return str(self._native.decode(known, skip_special_tokens=False))

    def template(self, texts: Literal[1, 2]) -> Template:
        """Found by looking for a text's own tokens among those that it gets with special ones."""
        own = self.encode(self._probe, 1 << 16)
        whole = self._release.encode_whole(self._probe if texts == 1 else (self._probe,) * 2)
        ids, slots, place = whole.ids, list[tuple[int | None, int]](), 0
        gaps = 0
        while place < len(ids):
            is_gap = gaps < texts and bool(own) and ids[place : place + len(own)] == own
            slots.append((None if is_gap else ids[place], whole.type_ids[place]))
            place += len(own) if is_gap else 1
            gaps += is_gap
        if gaps < texts:
            raise BadInput("The tokenizer's post-processor leaves a text out.")
        return Template(slots)

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._native.id_to_token(id) or "" for id in ids]

    def highest_id(self) -> int:
        return int(max(self._native.get_vocab().values(), default=0))


class _Release1:
    def __init__(self, package: Any, described: Any) -> None:
        package.set_max_threads(1)
        self._truncation = package.Truncation
        self.native = described.compile()
        self.added: dict[int, Any] = dict(self.native.added_tokens)
        cut, padding = described.truncation, described.padding
        self.truncation: tuple[int | None, Side] = (
            (cut.max_length, cut.direction) if cut else (None, "right")
        )
        self.pad_id: int | None = padding.pad_id if padding else None

    def encode(self, text: str, most: int, side: Side) -> list[int]:
        cut = self._truncation(most, direction=side)
        encoding = self.native.encode(text, add_special_tokens=False, padding=None, truncation=cut)
        ids: list[int] = encoding.ids
        return ids

    def encode_whole(self, texts: str | tuple[str, ...]) -> Any:
        return self.native.encode(texts, padding=None, truncation=None)


class _Release0:
    def __init__(self, package: Any, described: Any) -> None:
        self.native = described
        self.added: dict[int, Any] = described.get_added_tokens_decoder()
        cut, padding = described.truncation, described.padding
        self.truncation: tuple[int | None, Side] = (
            (cut["max_length"], cut["direction"]) if cut else (None, "right")
        )
        self.pad_id: int | None = padding["pad_id"] if padding else None
        described.no_truncation()
        described.no_padding()

    def encode(self, text: str, most: int, side: Side) -> list[int]:
        # It takes seconds for megabytes, so it first gets only the end that is kept.
        reach = 2 * most * CHARACTERS_PER_TOKEN
        ids = self._all_ids(text[:reach] if side == "right" else text[-reach:])
        if len(text) > reach and len(ids) < 2 * most:
            ids = self._all_ids(text)
        return ids[:most] if side == "right" else ids[-most:]

    def encode_whole(self, texts: str | tuple[str, ...]) -> Any:
        return self.native.encode_batch([texts])[0]  # the fast form leaves out token types

    def _all_ids(self, text: str) -> list[int]:
        # Unlike `encode`, this leaves the GIL to the event loop.
        ids: list[int] = self.native.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids
