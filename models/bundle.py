"""An upload's files, sorted by role: the model, its config, its labels and its companions."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from duolane.models.config import ModelConfig, parse_config
from duolane.models.errors import BadConfig, BadInput, BadModel, TooLarge
from duolane.models.file_names import normal_name
from duolane.models.json_text import decode_text, parse_json_file
from duolane.models.library import (
    Document,
    LibrarySettings,
    ModelFiles,
    is_library_config,
    read_settings,
)
from duolane.models.processing.labels import Labels, parse_labels
from duolane.models.registry.store.staging import StagedFile

MODEL = "model.onnx"
TOKENIZER = "tokenizer.json"
CONFIGS = ("duolane.json", "config.json")
LABELS = ("labels.txt", "labels.json")

LARGEST_CONFIG = 16 << 20

_HEAD_BYTES = 4096
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*{")  # in UTF-16 too


@dataclass(frozen=True, slots=True)
class Bundle:
    model: StagedFile | None  # None for a pipeline
    # External data and the tokenizer, by their names as seen from the model's folder.
    companions: Mapping[str, StagedFile] = field(default_factory=dict)
    config: ModelConfig | None = None  # None keeps the newest version's
    labels: Labels | None = None
    samples: StagedFile | None = None
    library: LibrarySettings = field(default_factory=LibrarySettings)

    def with_config(self, text: bytes) -> "Bundle":
        """Add the user's config, which overrides the library's settings.

        They are overridden here, because a parsed config no longer shows which keys were null.
        """
        config, keys = parse_config(text), parse_json_file(text, "The config", BadConfig)
        overruling = {key: keys[key] for key in keys.keys() & self.library.sections}
        return replace(self, config=config, library=self.library.with_overrides(overruling))

    def config_after(self, inherited: ModelConfig) -> ModelConfig:
        """The new version's config, given that of the version before it.

        A config in the upload wins, then the upload's other files. `inherited` fills in the rest
        only if no config was sent.
        """
        found = self.library.for_files(TOKENIZER in self.companions, bool(self.labels))
        given = self.config.model_dump(mode="json", exclude_unset=True) if self.config else None
        if self.labels and not (self.config and self.config.labels):
            found = found.with_overrides({"labels": list(self.labels), **self.labels.scoring})
            if given:
                given.pop("labels", None)
        if not found:
            return self.config or inherited
        found = (
            found.with_defaults(inherited.as_json())
            if given is None
            else found.with_overrides(given)
        )
        return parse_config(json.dumps(found.config()).encode())


def gather(files: Mapping[str, StagedFile], model: str | None = None) -> Bundle:
    """Sort a folder's files, keyed by their paths in it. `model` names the ONNX file."""
    staged = by_normal_name(files)
    model = model or choose_model(staged)
    folder = PurePosixPath(model).parent
    found = ModelFiles(staged, lambda name: staged[name].path, model)
    config, keys = own_config(found)
    labels, tokenizer = found.nearest(*LABELS), found.nearest(TOKENIZER)
    companions = {
        str(path.relative_to(folder)): file
        for name, file in staged.items()
        if name not in (model, config, labels, found.nearest(*CONFIGS))
        and (path := PurePosixPath(name)).is_relative_to(folder)
        and path.suffix.lower() != ".onnx"
    }
    library = read_settings(found)
    if folder.name.isdecimal():
        library = library.only_sections(keys)
    bundle = Bundle(
        staged[model],
        companions | ({TOKENIZER: staged[tokenizer]} if tokenizer else {}),
        labels=parse_labels(read_text(staged[labels], "labels file")) if labels else None,
        library=library,
    )
    return bundle.with_config(json.dumps(keys).encode()) if config else bundle


def pipeline_bundle(file: StagedFile) -> Bundle | None:
    """None unless the file is a JSON config with a `pipeline`. It is not parsed otherwise."""
    with file.path.open("rb") as start:
        if file.size > LARGEST_CONFIG or not _JSON_OBJECT.match(start.read(_HEAD_BYTES)):
            return None
    text = file.path.read_bytes()
    if '"pipeline"' not in decode_text(text, "The config", BadConfig):
        return None
    config = parse_config(text)
    return Bundle(None, config=config) if config.pipeline else None


def choose_model(names: Collection[str]) -> str:
    """The only ONNX file or, among several, the only model.onnx."""
    models = sorted(name for name in names if name.lower().endswith(".onnx"))
    if not models:
        raise BadModel(f"There is no .onnx file among {sorted(names)!r:.300}.")
    usual = [name for name in models if PurePosixPath(name).name == MODEL]
    if len(usual or models) > 1:
        raise BadModel(f"There are several models, {models!r:.300}. Send one at a time.")
    return (usual or models)[0]


def by_normal_name(files: Mapping[str, StagedFile]) -> dict[str, StagedFile]:
    renamed: dict[str, StagedFile] = {}
    for name, file in files.items():
        if renamed.setdefault(check_file_name(name), file) is not file:
            raise BadInput(f"The file {name!r:.200} is there twice, under two spellings.")
    return renamed


def check_file_name(name: str) -> str:
    if (normal := normal_name(name)) is None:
        raise BadInput(f"The file name {name!r:.200} leads outside the model's folder.")
    return normal


def read_text(file: StagedFile, what: str) -> bytes:
    if file.size > LARGEST_CONFIG:
        raise TooLarge(f"The {what} is over {LARGEST_CONFIG >> 20} MiB.")
    return file.path.read_bytes()


def own_config(files: ModelFiles) -> tuple[str | None, Document]:
    """The name and the keys of the nearest Duolane config. A library's config.json is skipped."""
    for name in files.nearby(*CONFIGS):
        text = files.read(name)
        try:
            if not is_library_config(keys := parse_json_file(text, "The config", BadConfig)):
                parse_config(text)
                return name, keys
        except BadConfig as error:
            raise BadConfig(f"In {name!r:.200}: {error}") from error
    return None, {}
