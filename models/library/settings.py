"""The config that a library's files imply, and how it is merged with the user's own."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from duolane.models.config import MERGED_SECTIONS, PRESETS
from duolane.models.errors import BadConfig

Document: TypeAlias = dict[str, Any]

SCORING = ("softmax", "multi_label")
EMBEDDING = ("pooling", "output")


@dataclass(frozen=True, slots=True)
class UnsupportedSetting:
    """A library's setting that changes results and has no equivalent in Duolane's config."""

    what: str
    section: str  # the key of the config that it belongs to, such as `text`
    overridden_by: tuple[str, ...]  # any of these keys, such as text.pooling

    def is_overridden(self, given: Document) -> bool:
        """Whether the user's config sets one of `overridden_by`, or the whole section to null."""
        keys = set(given)
        if isinstance(section := _section(given, self.section), dict):
            keys |= {f"{self.section}.{key}" for key in section}
        return not keys.isdisjoint(self.overridden_by) or given.get(self.section, {}) is None

    def __str__(self) -> str:
        keys = " or ".join(self.overridden_by)
        return f"{self.what:.300}" + (f" To go on anyway, set {keys} in a config." if keys else "")


@dataclass(slots=True)
class LibrarySettings:
    keys: Document = field(default_factory=dict)  # of Duolane's config
    unfollowed: list[UnsupportedSetting] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.keys or self.unfollowed)

    @property
    def embeds(self) -> bool:
        return _embeds(self.keys)

    @property
    def sections(self) -> set[str]:
        """The top-level config keys that these settings affect."""
        sections = {*self.keys, *(each.section for each in self.unfollowed)}
        return sections if sections.isdisjoint(SCORING) else sections.union(SCORING)

    def add_unsupported(self, what: str, section: str, *overridden_by: str) -> None:
        self.unfollowed.append(UnsupportedSetting(what, section, overridden_by))

    def with_overrides(self, given: Document) -> "LibrarySettings":
        """These settings, with the user's `given` keys taking priority."""
        left = [each for each in self.unfollowed if not each.is_overridden(given)]
        return LibrarySettings(_merged(self._beside(given), given), left)

    def with_defaults(self, inherited: Document) -> "LibrarySettings":
        """These settings, with the `inherited` config filling in what they leave out."""
        return LibrarySettings(_merged(inherited, self._beside(inherited)), self.unfollowed)

    def without(self, *sections: str) -> "LibrarySettings":
        return LibrarySettings(
            {key: value for key, value in self.keys.items() if key not in sections},
            [each for each in self.unfollowed if each.section not in sections],
        )

    def for_files(self, has_tokenizer: bool, has_labels: bool) -> "LibrarySettings":
        """Without what needs a tokenizer if there is none, and `labels` if a file gives them."""
        settings = self if has_tokenizer else self.without("text", "generate")
        return settings.without("labels") if has_labels else settings

    def only_sections(self, given: Document) -> "LibrarySettings":
        """Without labels, and with sections such as `image` only if `given` has them.

        This is for a model in Triton's layout, whose clients send and expect tensors. `generate`
        stays, since it changes no answer to those.
        """
        unasked = set(MERGED_SECTIONS) - given.keys() - {"generate"}
        return self.without("labels", "labels_output", *unasked)

    def config(self) -> Document:
        """The keys for Duolane's config. Raises BadConfig if an unsupported setting remains."""
        if self.unfollowed:
            raise BadConfig(
                "The results would differ from those of the model's library. "
                f"{' '.join(map(str, self.unfollowed))} An ONNX file that is sent without its "
                "folder is served with no such settings."
            )
        return self.keys

    def _beside(self, own: Document) -> Document:
        """The keys that suit the user's own. Those may put a decoder to another use than chat."""
        has_use = _embeds(own) or any(own.get(key) for key in ("labels", "outputs", "reshape"))
        return self.without("generate").keys if has_use and "generate" not in own else self.keys


def _merged(lower: Document, upper: Document) -> Document:
    """`upper` wins key by key, also inside sections such as `image`."""
    lower = dict(lower)
    if not upper.keys().isdisjoint(SCORING):
        lower = {key: value for key, value in lower.items() if key not in SCORING}
    if _embeds(upper):
        lower.pop("labels", None)
        lower.pop("detect", None)
    if upper.get("labels") or upper.get("detect") or ("image" in upper and not upper["image"]):
        lower.pop("image_embedding", None)
    if "image" in upper and not upper["image"]:
        lower.pop("detect", None)
    sections = {}
    for name in MERGED_SECTIONS:
        below, above = lower.get(name), _section(upper, name)
        if isinstance(below, dict) and isinstance(above, dict):
            if not above.keys().isdisjoint(EMBEDDING):  # a pooling suits only its own output
                below = {key: value for key, value in below.items() if key not in EMBEDDING}
            sections[name] = below | above
    return lower | upper | sections


def _section(config: Document, name: str) -> Any:
    value = config.get(name)
    if isinstance(value, str) and value in PRESETS.get(name, ()):
        return PRESETS[name][value].model_dump(mode="json", exclude_unset=True)
    return value


def _embeds(config: Document) -> bool:
    text = config.get("text")
    if config.get("image_embedding") is not None:
        return True
    return isinstance(text, dict) and any(text.get(key) not in (None, "none") for key in EMBEDDING)
