"""A model of Transformers, sentence-transformers or timm that has safetensors weights and no ONNX.

It is exported on the user's machine, into a folder like one that came with an ONNX file.
"""

import json
import shutil
from pathlib import Path

from duolane.models.bundle import CONFIGS, LABELS, MODEL
from duolane.models.importers.checkpoint.extra import check_installed, libraries
from duolane.models.importers.checkpoint.survey import Checkpoint, has_weights, survey
from duolane.models.importers.progress import ShowStep
from duolane.models.library import SETTINGS_FILES, ModelFiles
from duolane.models.library.files import CONFIG, MODULES

__all__ = ["export", "has_weights"]

_MEAN_POOLED = {
    MODULES: [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ],
    f"1_Pooling/{CONFIG}": {"pooling_mode": "mean"},
}


def export(name: str, files: ModelFiles, scratch: Path, show: ShowStep) -> tuple[Path, list[str]]:
    """The exported folder, and notes for the user. `name` is for messages."""
    checkpoint = survey(name, files)
    check_installed(name)
    original, exported = scratch / "original", scratch / "exported"
    # The libraries see only the files that were surveyed, so they can find no code and no pickle.
    for local, file in checkpoint.files.items():
        _made_room(original / local).symlink_to(files.fetch(file).resolve())
    _copy_settings(checkpoint, files, exported)

    with libraries(name, show):
        from duolane.models.importers.checkpoint import loading, tracing

        with show("Loading the model"):
            network = loading.load(checkpoint, original, exported)
        with show("Exporting to ONNX"):
            tracing.write_onnx(network, exported / MODEL)
        with show("Comparing with the original"):
            agreement = tracing.compare(network, exported / MODEL)
    return exported, [f"Exported {name} to ONNX with PyTorch. {agreement}", *network.notes]


def _copy_settings(checkpoint: Checkpoint, files: ModelFiles, exported: Path) -> None:
    beside = (file for file in (*SETTINGS_FILES, *CONFIGS, *LABELS) if file in files.names)
    for local, file in {**{file: file for file in beside}, **checkpoint.settings}.items():
        shutil.copyfile(files.fetch(file), _made_room(exported / local))
    if checkpoint.lacks_pooling:
        for file, document in _MEAN_POOLED.items():
            _made_room(exported / file).write_text(json.dumps(document))


def _made_room(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
