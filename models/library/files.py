"""Finds and reads the files that a library, such as Transformers, saved with a model."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from duolane.models.errors import BadConfig, TooLarge
from duolane.models.json_text import parse_json_file

LARGEST_FILE = 16 << 20

CONFIG = "config.json"
MODULES = "modules.json"
PROCESSOR = "processor_config.json"
PREPROCESSOR = "preprocessor_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION_CONFIG = "generation_config.json"
GENAI_CONFIG = "genai_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
CHAT_TEMPLATE_JSON = "chat_template.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
# The library's first releases named this file after the architecture.
ENCODER_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

SETTINGS_FILES = (
    CONFIG,
    MODULES,
    PROCESSOR,
    PREPROCESSOR,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    GENERATION_CONFIG,
    GENAI_CONFIG,
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_JSON,
    SENTENCE_CONFIG,
    *ENCODER_CONFIGS,
)
_LIBRARY_KEYS = {"model_type", "architectures", "id2label", "problem_type", "pretrained_cfg"}


def is_library_config(document: object) -> bool:
    """Whether a config.json is a library's. Duolane's own config may have that name too."""
    return isinstance(document, dict) and not _LIBRARY_KEYS.isdisjoint(document)


class ModelFiles:
    def __init__(self, names: Collection[str], fetch: Callable[[str], Path], model: str) -> None:
        """`names` and `model` are paths in one folder. `fetch` gives a name's local file."""
        self.names = names
        self.fetch = fetch
        self.model = model
        self.opened: list[str] = []
        # The files of the model that this one was converted from, which may have more settings.
        self.original: ModelFiles | None = None
        folder = PurePosixPath(model).parent
        # A hub's repository keeps the model in onnx/, and the rest above it.
        self._places = (folder, *folder.parents)

    def with_model(self, model: Path) -> "ModelFiles":
        """The same files, around a changed copy of the model."""
        files = ModelFiles(
            self.names, lambda name: model if name == self.model else self.fetch(name), self.model
        )
        files.original = self.original
        return files

    def nearby(self, *names: str) -> list[str]:
        """The files of these names beside the model or above it, nearest first."""
        paths = (str(place / name) for place in self._places for name in names)
        return [path for path in paths if path in self.names]

    def nearest(self, *names: str) -> str | None:
        return next(iter(self.nearby(*names)), None)

    def read(self, path: str, largest: int = LARGEST_FILE) -> bytes:
        self.opened.append(path)
        if (file := self.fetch(path)).stat().st_size > largest:
            raise TooLarge(f"{path!r:.200} is over {largest >> 20} MiB.")
        return file.read_bytes()

    def document(self, *names: str) -> Any:
        """Parse the nearest JSON file with one of these names. Gives {} if there is none."""
        path = self.nearest(*names)
        return self._parse(path) if path else {}

    def config(self) -> dict[str, Any]:
        return next(filter(is_library_config, map(self._parse, self.nearby(CONFIG))), {})

    def _parse(self, path: str) -> Any:
        return parse_json_file(self.read(path), f"{path!r:.200}", BadConfig)
