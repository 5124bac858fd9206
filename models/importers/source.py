"""What an importer makes of a source: files on this machine, ready to be sent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(slots=True)
class Source:
    model: Path  # an ONNX file, or a zip
    data: dict[str, Path] = field(default_factory=dict)  # by the names that the model uses
    tokenizer: Path | None = None
    labels: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what the user should know was done
