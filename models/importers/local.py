"""Imports a model from the user's disk, recognising its format by name and content."""

import zipfile
from pathlib import Path

from duolane.models import external_data, formats
from duolane.models.bundle import MODEL, choose_model
from duolane.models.errors import BadInput, BadModel
from duolane.models.importers import checkpoint, decoder, tensorflow
from duolane.models.importers.progress import ShowStep, silently
from duolane.models.importers.repository import version_folders
from duolane.models.importers.source import Source
from duolane.models.importers.triton import TRITON_CONFIG, read_config_file
from duolane.models.library import ModelFiles, read_settings
from duolane.models.library.files import CONFIG, MODULES
from duolane.models.onnx_file import parse_model

SAVED_MODEL = "saved_model.pb"

_PICKLED = {
    ".pt": formats.CHECKPOINT,
    ".pth": formats.CHECKPOINT,
    ".ckpt": formats.CHECKPOINT,
    ".pkl": formats.PICKLE,
    ".pickle": formats.PICKLE,
    ".joblib": formats.PICKLE,
}


def import_path(path: Path, name: str, scratch: Path, show: ShowStep = silently) -> Source:
    """`name` picks a model in a repository of several. Converted files are put in `scratch`."""
    if path.is_dir():
        return _from_folder(path, name, scratch, show)
    if not path.is_file():
        raise BadInput(f"{path} is not a file or a folder. For a hub, write hf:owner/name.")
    if what := _PICKLED.get(path.suffix.lower()):
        raise BadModel(f"{path} looks like {what}.")
    if path.suffix == ".safetensors":
        raise BadModel(f"{path} holds only weights. Push its folder, which has the config.json.")
    if path.name == SAVED_MODEL:
        return tensorflow.from_saved_model(path.parent, scratch)
    with path.open("rb") as file:
        head = file.read(formats.HEAD_BYTES)
    if formats.is_tflite(head):
        return tensorflow.from_tflite(path, scratch)
    if head.startswith(formats.HDF5_MAGIC) or path.suffix == ".keras":
        return tensorflow.from_keras(path, scratch)
    if head.startswith(formats.ZIP_MAGIC):
        _check_zip(path)
        return Source(path)
    source = from_onnx(path)
    source.library = read_settings(ModelFiles([path.name], path.with_name, path.name))
    return source


def from_onnx(path: Path) -> Source:
    """An ONNX file and its external data, which must be in its folder: the file is untrusted."""
    source, folder = Source(path), path.parent
    for location, tensor in external_data.locations(parse_model(path)).items():
        file = source.data[location] = folder / location
        if not file.is_file():
            raise BadModel(f"The weights {tensor!r} are in {file}, which is missing.")
        _check_link(file, folder, path)
    return source


def from_checkpoint(name: str, files: ModelFiles, scratch: Path, show: ShowStep) -> Source:
    """Export safetensors weights. `name` is for messages."""
    if decoder.is_language_model(files):
        source = Source(
            scratch / MODEL, notes=[f"Wrote the ONNX graph of {name} from its weights."]
        )
        with show("Writing the ONNX graph"):
            source.data = decoder.write_decoder(name, files, source.model)
        source.add_companions(files.with_model(source.model))
        return source
    exported, notes = checkpoint.export(name, files, scratch, show)
    source = _from_folder(exported, name, scratch, show)
    source.notes[:0] = notes
    return source


def _check_link(file: Path, folder: Path, model: Path) -> Path:
    # In a hub's cache the model is a link too, into the same folder as its other files.
    if not any(map(file.resolve().is_relative_to, (folder.resolve(), model.resolve().parent))):
        raise BadModel(f"{file} is a link that leads outside the model's folder.")
    return file


def _from_folder(folder: Path, name: str, scratch: Path, show: ShowStep) -> Source:
    if (folder / SAVED_MODEL).is_file():
        return tensorflow.from_saved_model(folder, scratch)
    if version_folders(folder):
        return _from_versions(folder, scratch)
    if models := sorted(path.name for path in folder.iterdir() if version_folders(path)):
        if name not in models and len(models) > 1:
            raise BadInput(f"{folder} holds {models}. Name one of those, or give its folder.")
        return _from_versions(folder / (name if name in models else models[0]), scratch)

    def matching(*patterns: str) -> set[str]:
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        return {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()}

    names = matching("*", "onnx/*")
    # Each module of sentence-transformers has a folder.
    everything = names | (matching("*/*") if MODULES in names else matching("*/*.json"))

    def files_beside(anchor: str, model: str) -> ModelFiles:
        return ModelFiles(
            everything, lambda file: _check_link(folder / file, folder, folder / anchor), model
        )

    if checkpoint.has_weights(names if MODULES not in names else everything):
        files = files_beside(MODULES if MODULES in names else CONFIG, MODEL)
        return from_checkpoint(str(folder), files, scratch, show)
    source = from_onnx(folder / (model := choose_model(names)))
    source.add_companions(files := files_beside(model, model))
    source.add_layers(files, scratch)
    return source


def _from_versions(folder: Path, scratch: Path) -> Source:
    config = read_config_file(folder, engines=("onnx", "tensorflow"))
    if config.ensemble_scheduling:
        raise BadModel("This is an ensemble. Serve it and its models with --model-repository.")
    versions = version_folders(folder)
    version = versions[max(config.served_versions(versions))]
    usual = (config.default_model_filename or MODEL, "model.savedmodel")
    path = next((version / name for name in usual if (version / name).exists()), version)
    source = import_path(_inside(folder, path), "", scratch)
    if config.labels_file:
        source.labels = _check_link(_inside(folder, folder / config.labels_file), folder, path)
    source.library = source.library.only_sections(source.config)
    source.config |= config.settings()

    def read_labels(name: str) -> bytes:
        if not (file := _inside(folder, folder / name)).is_file():
            raise BadModel(f"The labels file {file} is missing.")
        return _check_link(file, folder, path).read_bytes()

    source.config |= config.other_labels(read_labels)
    source.notes.insert(
        0, f"Taking version {version.name} of {folder}. The server numbers it anew."
    )
    return source


def _inside(folder: Path, path: Path) -> Path:
    if not path.parent.resolve().is_relative_to(folder.resolve()) or path.name == "..":
        raise BadModel(f"{TRITON_CONFIG} names {path}, which is outside the model's folder.")
    return path


def _check_zip(path: Path) -> None:
    """Refuse a zip of another format now. The server would too, but only after the upload."""
    try:
        with zipfile.ZipFile(path) as archive:
            what = formats.other_archive(archive.namelist())
    except zipfile.BadZipFile as error:
        raise BadModel(f"{path} is cut short or damaged: {error}.") from error
    if what == formats.CHECKPOINT:
        raise BadModel(f"{path} looks like {what}.")
    if what:
        raise BadModel(f"{path} holds a TensorFlow model. Push the folder or the .keras file.")
