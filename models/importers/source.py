"""An imported model: the local files and the config that `duolane push` uploads."""

from dataclasses import dataclass, field
from pathlib import Path

from duolane.models.bundle import LABELS, TOKENIZER, own_config
from duolane.models.errors import BadConfig, BadModel
from duolane.models.importers import dense
from duolane.models.library import MALFORMED, Document, LibrarySettings, ModelFiles, read_settings
from duolane.models.library.generation import generation_notes
from duolane.models.library.text import POOLED, PUSH_ADDS
from duolane.models.onnx_file import parse_model
from duolane.models.signature import read_signature


@dataclass(slots=True)
class Source:
    model: Path  # an ONNX file, or a zip
    data: dict[str, Path] = field(default_factory=dict)  # by the names that the model uses
    tokenizer: Path | None = None
    labels: Path | None = None
    config: Document = field(default_factory=dict)  # the user's own
    library: LibrarySettings = field(default_factory=LibrarySettings)
    notes: list[str] = field(default_factory=list)  # what the user should know was done

    def add_companions(self, files: ModelFiles) -> None:
        """Add the tokenizer, labels and configs that came with the model."""
        tokenizer, labels = files.nearest(TOKENIZER), files.nearest(*LABELS)
        self.tokenizer = files.fetch(tokenizer) if tokenizer else None
        self.labels = files.fetch(labels) if labels else None
        _, self.config = own_config(files)
        self.library = read_settings(files)
        self.notes += generation_notes(files, self.library)

    def add_layers(self, files: ModelFiles, scratch: Path) -> None:
        """Add the dense layers of sentence-transformers to a copy of a bare encoder's graph."""
        text, modules = self.library.keys.get("text"), files.original or files
        # A graph cannot know where a prompt ends, so `library` has reported that already.
        if not (text and text.get("pool_prompt") and (signature := read_signature(self.model))):
            return
        if not dense.needs_layers(modules, signature):
            return
        model = parse_model(self.model)
        try:
            dense.append_layers(model, dense.read_layers(modules), modules)
        except BadModel as error:
            others = (each for each in self.library.unfollowed if PUSH_ADDS not in each.what)
            self.library.unfollowed = list(others)
            self.library.add_unsupported(str(error), "text", "text.output", "text.pooling")
            return
        except MALFORMED as error:
            raise BadConfig(f"A setting of a Dense is malformed: {error!r:.200}.") from error
        self.model = scratch / "with_layers.onnx"
        self.model.write_bytes(model.SerializeToString())
        self.library = read_settings(files.with_model(self.model))
        self.notes.append(f"Added its pooling and the layers after it to the graph, as {POOLED}.")
