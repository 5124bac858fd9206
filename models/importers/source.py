"""An imported model: the local files and the config that `duolane push` uploads."""

from dataclasses import dataclass, field
from pathlib import Path

from duolane.models.bundle import LABELS, TOKENIZER, own_config
from duolane.models.library import Document, LibrarySettings, ModelFiles, read_settings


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
