"""The files that Transformers, sentence-transformers and timm save with a model, as a config.

A folder, a zip and a hub's repository are all read here, so they give the same config.
"""

from duolane.models.errors import BadConfig
from duolane.models.library.classes import read_classes
from duolane.models.library.files import SETTINGS_FILES, ModelFiles, is_library_config
from duolane.models.library.images import read_image
from duolane.models.library.settings import Document, LibrarySettings
from duolane.models.library.text import read_text_settings
from duolane.models.signature import read_signature

__all__ = [
    "SETTINGS_FILES",
    "Document",
    "LibrarySettings",
    "ModelFiles",
    "is_library_config",
    "read_settings",
]

_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def read_settings(files: ModelFiles) -> LibrarySettings:
    settings = LibrarySettings()
    has_settings = any(name.rpartition("/")[2] in SETTINGS_FILES for name in files.names)
    if not has_settings or not (model := read_signature(files.fetch(files.model))):
        return settings
    try:
        read_image(files, model, settings)
        read_text_settings(files, model, settings)
        if not settings.embeds:
            read_classes(files, model, settings)
    except _MALFORMED as error:
        raise BadConfig(
            f"A setting is malformed in one of {files.opened!r:.300}: {error!r:.200}."
        ) from error
    return settings
