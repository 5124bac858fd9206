"""The names of the files in an upload. They are only ever compared, never opened."""

import re
import unicodedata


def normal_name(name: str) -> str | None:
    """The name with forward slashes and in NFC, or None if it leads outside its folder."""
    path = unicodedata.normalize("NFC", name).replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or ".." in parts or re.match(r"/|[A-Za-z]:/", path):
        return None
    return "/".join(parts)
