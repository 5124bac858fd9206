"""What Transformers, sentence-transformers, timm and Ultralytics save with a model, as a config.

A folder, a zip and a hub's repository are all read here, so they give the same config.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from duolane.models.errors import BadConfig, TooLarge
from duolane.models.library.classes import read_classes
from duolane.models.library.detections import read_detections
from duolane.models.library.files import SETTINGS_FILES, ModelFiles, is_library_config
from duolane.models.library.generation import read_generation
from duolane.models.library.images import read_image, read_image_embedding
from duolane.models.library.settings import Document, LibrarySettings
from duolane.models.library.text import read_text_settings
from duolane.models.library.ultralytics import read_ultralytics
from duolane.models.signature import read_signature

__all__ = [
    "MALFORMED",
    "SETTINGS_FILES",
    "Document",
    "LibrarySettings",
    "ModelFiles",
    "is_library_config",
    "read_settings",
    "reading",
]

# What reading a JSON document of the wrong form raises.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


def read_settings(files: ModelFiles) -> LibrarySettings:
    settings = LibrarySettings()
    has_settings = any(name.rpartition("/")[2] in SETTINGS_FILES for name in files.names)
    try:
        model = read_signature(files.fetch(files.model))
    except TooLarge:
        if has_settings:
            raise
        return settings
    if not model:
        return settings
    with reading(files):
        read_ultralytics(model, settings)
        read_image(files, model, settings)
        read_text_settings(files, model, settings)
        read_generation(files, model, settings)
        read_detections(files, model, settings)
        if not (settings.embeds or "detect" in settings.keys):
            read_classes(files, model, settings)
        if "image" in settings.keys and "labels" not in settings.keys:
            read_image_embedding(files, model, settings)
    return settings


@contextmanager
def reading(files: ModelFiles) -> Iterator[None]:
    """Turns what a malformed setting raises into BadConfig."""
    try:
        yield
    except MALFORMED as error:
        read = files.opened or [files.model]
        raise BadConfig(
            f"A setting is malformed in one of {read!r:.300}: {error!r:.200}."
        ) from error
