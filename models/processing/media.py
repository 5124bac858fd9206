"""Pictures and texts: what a caller may send in place of tensors."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from duolane.models.spec import Tensors

MOST_ITEMS = 1024

Size: TypeAlias = tuple[int, int]  # width and height, as Pillow has it
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
Result: TypeAlias = dict[str, Any]


class Images(Struct, frozen=True):
    items: Sequence[bytes | str]  # files, or their base64, bare or as a data URL


class Texts(Struct, frozen=True):
    items: Sequence[str]


Media: TypeAlias = Images | Texts


class PictureView(Struct, frozen=True):
    """The part of an upright picture that a model saw."""

    box: Box
    seen_at: Size


class Prepared(Struct, frozen=True):
    """One preprocessed picture or text: a batch of one, and what postprocessing needs."""

    inputs: Tensors
    view: PictureView | None = None
    tokens: int = 0  # without padding
    truncated: bool = False
    prompt_tokens: int = 0  # at the start, with the special tokens before them


class Reader(Protocol):
    """Preprocesses one picture or text. The decoding threads share it."""

    noun: str
    most_items: int

    def read(self, item: Any) -> Prepared: ...

    def blank(self) -> Tensors | None:
        """Dummy tensors of the shapes that an item will have, or None if those vary."""


class Options(Struct, frozen=True):
    """A request's postprocessing options. None leaves one to the model's config."""

    top_k: int | None = None
    threshold: float | None = None


class Presenter(Protocol):
    """Postprocesses outputs into classes, boxes or an embedding."""

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> Result:
        """`outputs` are those for `item` alone."""
