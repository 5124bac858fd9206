"""A model repository: Triton's layout, a plain folder of ONNX files, or a mixture."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import orjson

from duolane.models.bundle import (
    CONFIGS,
    LABELS,
    MODEL,
    TOKENIZER,
    Bundle,
    check_file_name,
    choose_model,
    gather,
    read_text,
)
from duolane.models.config import parse_config
from duolane.models.errors import BadConfig, BadInput, BadModel, DuolaneError, SetupError
from duolane.models.file_names import normal_name
from duolane.models.importers.triton import (
    TRITON_CONFIG,
    TritonModelConfig,
    is_version_name,
    read_config_file,
)
from duolane.models.library import SETTINGS_FILES, LibrarySettings
from duolane.models.names import check_name
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.disk import PIECE_BYTES
from duolane.models.registry.store.staging import StagedFile

_CLUTTER = ("__MACOSX", "lost+found")

# What may stand beside NAME.onnx in a plain folder, and what it would be called in a zip.
_BESIDE = {".json": CONFIGS[0], ".labels.txt": LABELS[0], ".labels.json": LABELS[1]}
_BESIDE |= {".tokenizer.json": TOKENIZER}
_KNOWN = (*CONFIGS, *LABELS, TOKENIZER, *SETTINGS_FILES)

# The start of the entry {key: "location", value: ...}, which names a file of external data.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_LONGEST_ENTRY = 4200

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Listed:
    """One version in a model repository. Its files are read only when `bundle` is called."""

    name: str
    number: int
    files: dict[str, Path] = field(default_factory=dict)  # by their names in the model's folder
    triton: TritonModelConfig = field(default_factory=TritonModelConfig)
    fault: str | None = None
    root: Path = Path()  # of the repository

    def bundle(self, stage: Callable[[], StagedFile]) -> Bundle:
        if self.fault:
            raise BadModel(self.fault)
        if self.triton.ensemble_scheduling:
            return self._configured(Bundle(None), (self.root.resolve(),), stage)
        named = f"{self.number}/{self.triton.default_model_filename or MODEL}"
        model = named if named in self.files else choose_model(self.files)
        # Where the model is a link, as in a hub's cache or to a volume, its other files are too.
        above = self.files[model].resolve().parents
        places = self.root.resolve(), above[min(model.count("/"), len(above) - 1)]
        staged = {model: _copy(model, self.files[model], places, stage)}
        # Nothing else is taken: a version's files can be downloaded, and a folder may hold secrets.
        wanted = {n: p for n, p in self.files.items() if Path(n).name in _KNOWN}
        for location in _locations(staged[model].path):
            # Any text may have matched, and Path.is_file raises on one too long for a name.
            if os.path.isfile(path := self.files[model].parent / location):  # noqa: PTH113
                wanted[str(PurePosixPath(model).parent / location)] = path
        staged |= {name: _copy(name, path, places, stage) for name, path in wanted.items()}
        bundle = gather(staged, model)
        # An upload would be refused. Here no caller would see that, and tensors still work.
        library = bundle.library.for_files(TOKENIZER in bundle.companions, bool(bundle.labels))
        if library.unfollowed:
            why = " ".join(map(str, library.unfollowed))
            log.warning("%s gives only tensors, without its library's settings. %s", self.name, why)
            bundle = replace(bundle, library=LibrarySettings())
        return self._configured(bundle, places, stage)

    def _configured(
        self, bundle: Bundle, places: tuple[Path, ...], stage: Callable[[], StagedFile]
    ) -> Bundle:
        """With the settings and the labels of its config.pbtxt."""

        def read_labels(name: str) -> bytes:
            if (path := self.files.get(check_file_name(name))) is None:
                raise BadConfig(f"The labels file {name!r:.200} is not in the model's folder.")
            return read_text(_copy(name, path, places, stage), "labels file")

        if self.triton.labels_file:
            bundle = replace(bundle, labels=parse_labels(read_labels(self.triton.labels_file)))
        settings = orjson.dumps(self.triton.settings() | self.triton.other_labels(read_labels))
        return replace(bundle, config=parse_config(settings, bundle.config))


def _copy(
    name: str, path: Path, places: tuple[Path, ...], stage: Callable[[], StagedFile]
) -> StagedFile:
    if not any(map(path.resolve().is_relative_to, places)):
        raise BadModel(f"{name!r} is a link that leads outside the model repository.")
    try:
        with path.open("rb") as file:
            (copy := stage()).copy_from(file)
    except OSError as error:
        raise BadModel(f"{name!r} cannot be read: {error.strerror}.") from error
    return copy


def _locations(model: Path) -> set[str]:
    """The names of a model's external data files.

    They are found by searching its bytes, since the server's own process never parses a model.
    """
    found, window = set(), b""
    with model.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            window = window[-_LONGEST_ENTRY:] + piece
            for entry in _LOCATION.finditer(window):
                size = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(entry[1]))
                if len(text := window[entry.end() : entry.end() + size]) == size:
                    found.add(normal_name(text.decode(errors="replace")))
    return {name for name in found if name}


def list_repository(
    root: Path, lone_name: str | None = None, only: str | None = None
) -> list[Listed]:
    """The versions in a model repository, or with `only` those of one model.

    If the repository holds a single model, `lone_name` renames it.
    """
    try:
        found = list(_versions(root.name, root) if _is_one_model(root) else _models(root))
    except OSError as error:
        raise SetupError(
            f"--model-repository: {error.filename} cannot be read: {error.strerror}."
        ) from error
    if not found:
        log.warning("%s holds no models, such as NAME.onnx or NAME/1/%s.", root, MODEL)
    if lone_name and len({each.name for each in found}) == 1:
        found = [replace(each, name=lone_name) for each in found]
    found = [each for each in found if only in (None, each.name)]
    seen: dict[tuple[str, int], Listed] = {}
    for each in found:
        try:
            check_name(each.name)
        except BadInput as error:
            raise SetupError(f"In --model-repository {root}: {error}") from error
        if seen.setdefault((each.name, each.number), each) is not each:
            raise SetupError(f"{root} holds {each.name!r} twice. Rename or remove one.")
    return [replace(each, root=root) for each in found]


def version_folders(folder: Path) -> dict[int, Path]:
    """A model's versions, in ascending order. Empty if `folder` has none, or is no folder.

    Triton passes over `02/`. TensorFlow Serving takes it, so it counts if a SavedModel is in it.
    """
    found: dict[int, Path] = {}
    for path in filter(Path.is_dir, _entries(folder) if folder.is_dir() else ()):
        is_tensorflows = path.name.isdecimal() and (path / "saved_model.pb").is_file()
        if is_version_name(path.name) or is_tensorflows:
            found[int(path.name)] = path
    return dict(sorted(found.items()))


def _is_one_model(root: Path) -> bool:
    """Whether `root`'s numbered folders are versions, and not models with numbers as names."""
    numbered = version_folders(root).values()
    if not (version := next(filter(_models_in, numbered), None)):
        return False
    versions = {each.name for each in numbered if _models_in(each) or not version_folders(each)}
    if others := sorted({each.name for each in _models(root)} - versions):
        raise SetupError(
            f"{version} looks like a version of one model, but beside it are the models {others}. "
            f"Move its files to NAME/{version.name}/ or, if that is its name, to {version.name}/1/."
        )
    return True


def _models(root: Path) -> Iterator[Listed]:
    loose = {path.name: path for path in _entries(root) if not path.is_dir()}
    models = _models_in(root)
    for model in models:
        files = {model.name: model}
        if len(models) == 1:
            files |= loose
        for ending, known in _BESIDE.items():
            if path := loose.get(model.stem + ending):
                files[known] = path
        yield _unversioned(model.stem, files, root if len(models) == 1 else None)
    for folder in filter(Path.is_dir, _entries(root)):
        if version_folders(folder):
            yield from _versions(folder.name, folder)
        elif (folder / TRITON_CONFIG).exists() or _models_in(folder) or _models_in(folder / "onnx"):
            yield _unversioned(folder.name, _tree(folder), folder)


def _unversioned(name: str, files: dict[str, Path], folder: Path | None) -> Listed:
    try:
        return Listed(name, 1, files, read_config_file(folder) if folder else TritonModelConfig())
    except DuolaneError as error:
        return Listed(name, 1, fault=str(error))


def _versions(name: str, folder: Path) -> Iterator[Listed]:
    folders = version_folders(folder)
    try:
        triton = read_config_file(folder)
        named = (out.label_filename for out in triton.output if out.label_filename)
        wanted = (*_KNOWN, *map(check_file_name, named))
        served = triton.served_versions(folders)
    except DuolaneError as error:
        yield Listed(name, max(folders), fault=str(error))
        return
    common = {each: folder / each for each in wanted if (folder / each).is_file()}
    for number in served:
        own = _tree(folders[number], f"{number}/")
        yield Listed(name, number, common | own, triton)


def _entries(folder: Path) -> list[Path]:
    """A folder's entries, but not hidden ones, where a Kubernetes volume keeps second copies."""
    paths = folder.iterdir()
    return sorted(p for p in paths if p.name[0] != "." and p.name not in _CLUTTER)


def _models_in(folder: Path) -> list[Path]:
    paths = _entries(folder) if folder.is_dir() else []
    return [path for path in paths if path.suffix.lower() == ".onnx" and not path.is_dir()]


def _tree(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> dict[str, Path]:
    files: dict[str, Path] = {}
    if (real := folder.resolve()) not in above:
        for path in _entries(folder):
            if path.is_dir():
                files |= _tree(path, f"{prefix}{path.name}/", (*above, real))
            elif path.is_file() or not path.exists():  # a broken link is reported later
                files[prefix + path.name] = path
    return files
