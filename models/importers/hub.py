"""A Hugging Face repository with an ONNX file or safetensors weights, and the config it implies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from duolane.models import external_data
from duolane.models.bundle import MODEL, choose_model
from duolane.models.errors import BadConfig, BadModel, NotFound
from duolane.models.importers import checkpoint, decoder
from duolane.models.importers.checkpoint.survey import INDEX, WEIGHTS
from duolane.models.importers.local import from_checkpoint
from duolane.models.importers.progress import ShowStep, silently
from duolane.models.importers.source import Source
from duolane.models.library import ModelFiles, read_settings
from duolane.models.library.files import MODULES
from duolane.models.onnx_file import parse_model

PREFIX = "hf:"


class Repository:
    """A Hugging Face repository, pinned to one commit so that its files belong together."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read at import
        try:
            from huggingface_hub import HfApi
        except ImportError as error:
            raise NotFound("hf: sources need a package: pip install huggingface-hub") from error

        self.name = name
        self._hub = HfApi()
        with _asking(name):
            self._info = self._hub.model_info(name, revision=revision)
        self.files = [sibling.rfilename for sibling in self._info.siblings or ()]

    @property
    def original(self) -> str | None:
        """The repository that this one was converted from. A fine-tune's base does not count."""
        tags = (tag.partition("base_model:quantized:") for tag in self._info.tags or ())
        return next((name for before, found, name in tags if found and not before), None)

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise NotFound(f"{self.name} has no file {file!r}.")
        with _asking(f"{self.name}/{file}"):
            return Path(self._hub.hf_hub_download(self.name, file, revision=self._info.sha))


def import_from_hub(address: str, scratch: Path, show: ShowStep = silently) -> Source:
    """`address` is owner/name, then perhaps /path/of/model.onnx, then perhaps @revision.

    With /model.safetensors, the weights are exported even if there is an ONNX file. So are those
    of a language model, whose ONNX files may lack a KV cache, and are seldom in 16 bits.
    """
    path, _, revision = address.partition("@")
    parts = path.split("/", 2)
    repository = Repository("/".join(parts[:2]), revision or None)
    files = ModelFiles(repository.files, repository.fetch, MODEL)
    if parts[2:] == [WEIGHTS] or (len(parts) < 3 and _prefers_weights(files)):
        return from_checkpoint(repository.name, files, scratch, show)
    file = parts[2] if len(parts) > 2 else _choose(repository)
    source = Source(repository.fetch(file), notes=[f"Taking {file} of {repository.name}."])
    model = parse_model(source.model)
    for location in external_data.locations(model):
        source.data[location] = repository.fetch(str(PurePosixPath(file).parent / location))

    files = ModelFiles(repository.files, repository.fetch, file)
    source.add_companions(files)
    is_encoder = all(output.name != "logits" for output in model.graph.output)
    lacks_modules = "text" in source.library.keys and not files.nearest(MODULES)
    if is_encoder and lacks_modules and repository.original:
        _consult_original(source, files, repository.original)
    source.add_layers(files, scratch)
    return source


def _prefers_weights(files: ModelFiles) -> bool:
    if checkpoint.has_weights(files.names):
        return True
    if {WEIGHTS, INDEX}.isdisjoint(files.names) or not decoder.is_language_model(files):
        return False
    try:
        decoder.read_family("", files)
    except (BadModel, BadConfig):  # its ONNX file may still do
        return False
    return True


def _choose(repository: Repository) -> str:
    if not any(file.endswith(".onnx") for file in repository.files):
        raise BadModel(f"{repository.name} has no ONNX file and no safetensors weights.")
    try:
        return choose_model(repository.files)
    except BadModel as error:
        raise BadModel(f"{error} Write {PREFIX}{repository.name}/FILE.") from error


def _consult_original(source: Source, files: ModelFiles, name: str) -> None:
    """Read the pooling from the original, since conversions seldom include those files."""
    source.notes.append(f"Looking for its pooling in its original, {name}.")
    try:
        original = Repository(name)
        files.original = ModelFiles(original.files, original.fetch, MODEL)
        source.library = read_settings(files)
    except NotFound as error:
        what = f"Its pooling is unknown, since {error}"
        source.library.add_unsupported(what, "text", "text.output", "text.pooling")


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the network and the disk each have their own
        cause = " ".join(str(error).split())
        raise NotFound(f"{what} could not be downloaded: {cause:.400}") from error
