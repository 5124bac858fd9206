"""What a library's files ask for, and how that combines with the user's own config."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from duolane.models.config import IMAGE_PRESETS
from duolane.models.errors import BadConfig

Document: TypeAlias = dict[str, Any]

SECTIONS = ("image", "text")
SCORING = ("softmax", "multi_label")
EMBEDDING = ("pooling", "output")


@dataclass(frozen=True, slots=True)
class Unfollowed:
    """A setting that changes results, and that no config can stand for."""

    what: str
    section: str  # the key of the config that it belongs to, such as `text`
    settled_by: tuple[str, ...]  # any of these keys, such as text.pooling

    def is_settled(self, given: Document) -> bool:
        """Setting its whole section to null settles it too."""
        keys = set(given)
        if isinstance(section := _section(given, self.section), dict):
            keys |= {f"{self.section}.{key}" for key in section}
        return not keys.isdisjoint(self.settled_by) or given.get(self.section, {}) is None

    def __str__(self) -> str:
        keys = " or ".join(self.settled_by)
        return f"{self.what:.300}" + (f" To go on anyway, set {keys} in a config." if keys else "")


@dataclass(slots=True)
class Settings:
    keys: Document = field(default_factory=dict)  # of Duolane's config
    unfollowed: list[Unfollowed] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.keys or self.unfollowed)

    @property
    def embeds(self) -> bool:
        return _embeds(self.keys)

    @property
    def sections(self) -> set[str]:
        """The keys of the config that it has something to say about."""
        sections = {*self.keys, *(each.section for each in self.unfollowed)}
        return sections if sections.isdisjoint(SCORING) else sections.union(SCORING)

    def cannot_follow(self, what: str, section: str, *settled_by: str) -> None:
        self.unfollowed.append(Unfollowed(what, section, settled_by))

    def under(self, given: Document) -> "Settings":
        """With the keys that the user has `given` in place of the library's."""
        left = [each for each in self.unfollowed if not each.is_settled(given)]
        return Settings(_merged(self.keys, given), left)

    def over(self, inherited: Document) -> "Settings":
        """Where the library says nothing, the newest version's config still holds."""
        return Settings(_merged(inherited, self.keys), self.unfollowed)

    def without(self, *sections: str) -> "Settings":
        return Settings(
            {key: value for key, value in self.keys.items() if key not in sections},
            [each for each in self.unfollowed if each.section not in sections],
        )

    def beside(self, has_tokenizer: bool, has_labels: bool) -> "Settings":
        """What is left once the upload's other files are known."""
        settings = self if has_tokenizer else self.without("text")
        return settings.without("labels") if has_labels else settings

    def within(self, given: Document) -> "Settings":
        """Only for the sections that are given. A model of Triton's gains no others."""
        return self.without("labels", "labels_output", *(set(SECTIONS) - given.keys()))

    def config(self) -> Document:
        """Raises BadConfig unless it gives what the library gives."""
        if self.unfollowed:
            raise BadConfig(
                "The results would differ from those of the model's library. "
                f"{' '.join(map(str, self.unfollowed))} An ONNX file that is sent without its "
                "folder is served with no such settings."
            )
        return self.keys


def _merged(lower: Document, upper: Document) -> Document:
    """`upper` wins key by key, also inside `image` and `text`."""
    lower = dict(lower)
    if not upper.keys().isdisjoint(SCORING):
        lower = {key: value for key, value in lower.items() if key not in SCORING}
    if _embeds(upper):
        lower.pop("labels", None)
    sections = {}
    for name in SECTIONS:
        below, above = lower.get(name), _section(upper, name)
        if isinstance(below, dict) and isinstance(above, dict):
            if not above.keys().isdisjoint(EMBEDDING):  # a pooling suits only its own output
                below = {key: value for key, value in below.items() if key not in EMBEDDING}
            sections[name] = below | above
    return lower | upper | sections


def _section(config: Document, name: str) -> Any:
    value = config.get(name)
    if name == "image" and isinstance(value, str) and value in IMAGE_PRESETS:
        return IMAGE_PRESETS[value].model_dump(mode="json", exclude_unset=True)
    return value


def _embeds(config: Document) -> bool:
    text = config.get("text")
    return isinstance(text, dict) and any(text.get(key) not in (None, "none") for key in EMBEDDING)
