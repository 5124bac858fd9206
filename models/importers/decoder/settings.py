"""Reading a decoder's config.json. What would change the results and is not built is refused."""

from collections.abc import Collection
from typing import Annotated, TypeVar

import msgspec

from duolane.models.errors import BadConfig, BadModel
from duolane.models.library import Document
from duolane.models.processing.synthetic import HOW_TO_EXPORT

Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

_Settings = TypeVar("_Settings")


def read(document: Document, kind: type[_Settings]) -> _Settings:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadConfig(f"A setting in config.json is malformed: {error}.") from error


def require(key: str, value: object, implemented: Collection[object]) -> None:
    if value not in list(implemented):
        raise BadModel(
            f"`{key}` in config.json is {value!r:.80}, which Duolane does not implement. "
            f"{HOW_TO_EXPORT}"
        )
