"""The files that make one version, and which is which."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from duolane.models.config import ModelConfig, parse_config
from duolane.models.errors import BadConfig, BadInput, BadModel, TooLarge
from duolane.models.file_names import normal_name
from duolane.models.json_text import parse_json
from duolane.models.processing.labels import parse_labels
from duolane.models.store.staging import StagedFile

MODEL = "model.onnx"
TOKENIZER = "tokenizer.json"
CONFIGS = ("duolane.json", "config.json")
LABELS = ("labels.txt", "labels.json")

LARGEST_CONFIG = 16 << 20


@dataclass(frozen=True, slots=True)
class Bundle:
    model: StagedFile
    # External data and the tokenizer, by their names as seen from the model's folder.
    companions: Mapping[str, StagedFile] = field(default_factory=dict)
    config: ModelConfig | None = None  # None keeps the newest version's
    labels: tuple[str, ...] | None = None
    samples: StagedFile | None = None

    def config_after(self, inherited: ModelConfig) -> ModelConfig:
        """A file of labels replaces inherited ones, but not those of a config sent with it."""
        config = self.config or inherited
        if self.labels and not (self.config and self.config.labels):
            return config.model_copy(update={"labels": self.labels})
        return config


def gather(files: Mapping[str, StagedFile], model: str | None = None) -> Bundle:
    """Sort a folder's files, given by their paths in it. `model` names the ONNX file."""
    files = by_normal_name(files)
    model = model or choose_model(files)
    folder = PurePosixPath(model).parent

    def nearest(*names: str) -> str | None:
        # A hub's repository keeps the model in onnx/, and the rest above it.
        paths = (str(place / name) for place in (folder, *folder.parents) for name in names)
        return next((path for path in paths if path in files), None)

    config, labels, tokenizer = nearest(*CONFIGS), nearest(*LABELS), nearest(TOKENIZER)
    companions = {
        str(path.relative_to(folder)): file
        for name, file in files.items()
        if name not in (model, config, labels)
        and (path := PurePosixPath(name)).is_relative_to(folder)
        and path.suffix.lower() != ".onnx"
    }
    return Bundle(
        files[model],
        companions | ({TOKENIZER: files[tokenizer]} if tokenizer else {}),
        config=own_config(config, read_text(files[config], "config")) if config else None,
        labels=parse_labels(read_text(files[labels], "labels file")) if labels else None,
    )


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


def own_config(name: str, text: bytes) -> ModelConfig | None:
    """From a file that came with a model, unless that is another program's."""
    try:
        document = parse_json(text, "The config", BadConfig)
        if isinstance(document, dict) and document.keys() & {"model_type", "architectures"}:
            return None  # that of the Transformers library, which is also called config.json
        return parse_config(text)
    except BadConfig as error:
        raise BadConfig(f"In {name!r:.200}: {error}") from error
