"""Puts a model and its external data in one folder, under names that no upload chose."""

from pathlib import Path

from duolane.models import external_data
from duolane.models.onnx_file import parse_model
from duolane.server.build.messages import Link, Linked


def link(job: Link, folder: Path) -> Linked:
    model = parse_model(Path(job.model))
    if external_data.locations(model):
        files = {name: Path(path) for name, path in job.companions.items()}
        external_data.link(model, files, folder)
        (folder / job.digest).write_bytes(model.SerializeToString())
    else:
        (folder / job.digest).hardlink_to(job.model)
    return Linked()
