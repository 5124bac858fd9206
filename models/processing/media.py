"""Pictures and texts: what a caller may send in place of tensors."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from duolane.models.spec import Tensors

MOST_ITEMS = 1024

Size: TypeAlias = tuple[int, int]  # width and height, as Pillow has it
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
Span: TypeAlias = tuple[int, int]  # of characters: the first, and the one after the last


class Images(Struct, frozen=True):
    items: Sequence[bytes | str]  # files, or their base64, bare or as a data URL


class Texts(Struct, frozen=True):
    items: Sequence[str]


class Pairs(Struct, frozen=True):
    items: Sequence[tuple[str, str]]


class TokenIds(Struct, frozen=True):
    items: Sequence[Sequence[int]]  # texts that the caller has tokenized


Media: TypeAlias = Images | Texts | Pairs | TokenIds


def size_of(media: Media) -> int:
    """In bytes, characters or tokens, which preprocessing takes time in proportion to."""
    if isinstance(media, Pairs):
        return sum(len(first) + len(second) for first, second in media.items)
    return sum(map(len, media.items))


class PictureView(Struct, frozen=True):
    """Where a model's input lies in the upright picture. A letterbox reaches beyond the picture."""

    box: Box
    seen_at: Size
    original: Size


class Prepared(Struct, frozen=True):
    """One preprocessed picture or text: a batch of one, and what postprocessing needs."""

    inputs: Tensors
    view: PictureView | None = None
    tokens: int = 0  # without padding
    truncated: bool = False
    prompt_tokens: int = 0  # at the start, with the special tokens before them
    text: str = ""  # as sent
    # Of each token in `text`, if the task needs them. Special tokens and a prompt's have none.
    spans: Sequence[Span | None] = ()


class Options(Struct, frozen=True):
    """A request's options for reading and presenting. None leaves one to the model's config."""

    top_k: int | None = None
    threshold: float | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    max_second_tokens: int | None = None  # of a pair's second text


NO_OPTIONS = Options()


class Reader(Protocol):
    """Preprocesses one picture or text. The decoding threads share it."""

    noun: str
    most_items: int

    def read(self, item: Any, options: Options = NO_OPTIONS) -> Prepared: ...

    def blank(self) -> Tensors | None:
        """Dummy tensors of the shapes that an item will have, or None if those vary."""
