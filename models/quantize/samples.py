"""Finds the samples in the files that a user sent. Each is read only when it is needed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from tokenize import TokenError

import numpy as np

from duolane.models.archive import unzip
from duolane.models.errors import BadInput, BadModel, TooLarge
from duolane.models.json_text import decode_text
from duolane.models.processing.image_files import FORMATS, HEAD, format_of
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.media import Images, Media, Prepared, Reader, Texts
from duolane.models.processing.synthetic import is_mask
from duolane.models.processing.tensors import (
    NPY_MAGIC,
    ZIP_MAGIC,
    check_names,
    check_shape,
    check_type,
)
from duolane.models.processing.text import token_input
from duolane.models.registry.store.staging import StagedFile
from duolane.models.spec import VARIABLE, ModelSpec, Tensor, Tensors, TensorSpec

EMPTY_ZIP_MAGIC = b"PK\x05\x06"
_SAMPLE_NAME = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|tiff?|hei[cf]|np[yz])$", re.IGNORECASE)
_README = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
HOW = (
    "Send a zip of images, a file with a text on each line, or a .npz with an array for each input."
)


@dataclass(frozen=True, slots=True)
class NamedSample:
    name: str  # as its sender would know it
    read: Callable[[], Tensors]
    tokenize: Callable[[], Prepared] | None = None  # if it came as a text

    def as_text(self) -> Prepared:
        """Its inputs, and which of its tokens are pooled."""
        if self.tokenize:
            return self.tokenize()
        inputs = self.read()
        mask = next((x for name, x in inputs.items() if is_mask(name) and x.any()), None)
        if mask is None:
            return Prepared(inputs, tokens=max(x.shape[-1] for x in inputs.values()))
        return Prepared(inputs, tokens=int(mask.nonzero()[-1].max()) + 1)


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (BadInput, BadModel, TooLarge) as error:
        kind = TooLarge if isinstance(error, TooLarge) else BadInput
        raise kind(f"{name} cannot be used. {error}") from error


@dataclass(slots=True)
class SampleFinder:
    spec: ModelSpec
    interpreter: Interpreter
    scratch: Path
    room_bytes: int  # for what all the zips expand to
    skipped: list[str] = field(default_factory=list)  # the stray files in them, so far

    def find(self, files: Iterable[tuple[str, Path]]) -> Iterator[NamedSample]:
        for name, path in files:
            yield from self._in_file(name, path, depth=0)

    def _in_file(self, name: str, path: Path, depth: int) -> Iterator[NamedSample]:
        label = f"{name!r:.200}"
        with path.open("rb") as file:
            head = file.read(HEAD)
        if head.startswith((ZIP_MAGIC, EMPTY_ZIP_MAGIC)):
            yield from self._in_zip(name, path, depth)
            return
        with naming(label):
            if not head:
                raise BadInput("It is empty.")
            if head.startswith(NPY_MAGIC):
                yield from self._in_arrays(label, {"": path})
            elif self.interpreter.images:
                yield NamedSample(label, lambda: self._read(Images([path.read_bytes()])))
            elif format_of(head):
                raise BadInput(
                    "This model has no `image` config, so it takes no pictures. Set one, as in "
                    '{"image": "imagenet"}, or with --image for a local file.'
                )
            elif self.interpreter.texts:
                # Not `splitlines`, which also cuts at form feeds and other marks within a text.
                lines = re.split(r"\r\n|\r|\n", decode_text(path.read_bytes(), "It", BadInput))
                for number, line in enumerate(map(str.strip, lines), start=1):
                    if line:
                        text = Texts([line])
                        read, tokenize = partial(self._read, text), partial(self._prepare, text)
                        yield NamedSample(f"Line {number} of {label}", read, tokenize)
            elif token_input(self.spec.inputs):
                raise BadInput(
                    "This model has no tokenizer, so it takes no texts. Upload it with its "
                    "tokenizer.json, give --tokenizer for a local file, or send a .npz of ids."
                )
            else:
                raise BadInput(f"It is not a zip, an image or a NumPy file. {HOW}")

    def _in_zip(self, name: str, path: Path, depth: int) -> Iterator[NamedSample]:
        with naming(label := f"{name!r:.200}"):
            entries = unzip(path, partial(StagedFile, self.scratch), self.room_bytes)
            self.room_bytes -= sum(entry.size for entry in entries.values())
            files = {
                name: entries[name].path
                for name in sorted(entries)
                if not PurePosixPath(name).name.startswith(".")
            }
            strays = [name for name, path in files.items() if self._is_stray(name, path)]
            if strays and len(strays) == len(files):
                raise BadInput(f"It holds no samples, only files such as {strays[0]!r:.200}. {HOW}")
            self.skipped += strays
            for stray in strays:
                del files[stray]
            arrays = {name.removesuffix(".npy"): path for name, path in files.items()}
            if files and all(name.endswith(".npy") for name in files):
                names = {tensor.name for tensor in self.spec.inputs}
                # Otherwise they are samples of the only input, each in a file of its own.
                if len(names) > 1 or len(files) == 1 or names & arrays.keys():
                    yield from self._in_arrays(label, arrays)
                    return
            if depth:
                raise BadInput("It is a zip inside a zip.")
        for inner, file in files.items():
            yield from self._in_file(inner, file, depth + 1)

    def _is_stray(self, name: str, path: Path) -> bool:
        """Whether a zip's file is not meant as a sample. A damaged sample is still refused."""
        if token_input(self.spec.inputs) and not _README.fullmatch(PurePosixPath(name).name):
            return False  # any file may be its texts
        with path.open("rb") as file:
            head = file.read(HEAD)
        is_sample = head.startswith((NPY_MAGIC, ZIP_MAGIC)) or format_of(head) in FORMATS
        return not (is_sample or _SAMPLE_NAME.search(name))

    def _in_arrays(self, label: str, files: Mapping[str, Path]) -> Iterator[NamedSample]:
        inputs = self.spec.inputs
        if len(inputs) == len(files) == 1:
            files = dict.fromkeys([inputs[0].name], *files.values())
        elif "" in files:
            raise BadInput(f"It holds one array. Send a .npz with {[t.name for t in inputs]}.")
        check_names(self.spec, files)
        counts = {t.name: len(_as_samples(t, _mapped(files[t.name]))) for t in inputs}
        if len(set(counts.values())) > 1:
            raise BadInput(f"Its arrays hold different numbers of samples: {counts}.")

        def read(index: int) -> Tensors:
            # Mapped anew each time, or the pages that were read would all stay in memory.
            rows = ((t, _as_samples(t, _mapped(files[t.name]))[index, ...]) for t in inputs)
            return {tensor.name: check_type(tensor, np.array(row)) for tensor, row in rows}

        for index in range(max(counts.values())):
            yield NamedSample(f"Sample {index} of {label}", partial(read, index))

    def _read(self, media: Media) -> Tensors:
        return self._prepare(media).inputs

    def _prepare(self, media: Media) -> Prepared:
        # A language model's callers cannot send it texts to predict on, but its samples are texts.
        texts = self.interpreter.texts if isinstance(media, Texts) else None
        reader: Reader = texts or self.interpreter.reader(media)
        return reader.read(media.items[0])


def _mapped(path: Path) -> Tensor:
    try:
        array: Tensor = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError, EOFError, SyntaxError, TypeError, TokenError) as error:
        raise BadInput(f"The NumPy file cannot be read: {error}") from error
    return array


def _as_samples(tensor: TensorSpec, array: Tensor) -> Tensor:
    """The array with a new first axis over samples, each of as few rows as the model takes."""
    if array.ndim and tensor.shape is not None and tensor.accepts(array.shape[1:]):
        return array
    rows = tensor.shape[0] if tensor.shape and tensor.shape[0] != VARIABLE else 1
    if array.ndim and tensor.accepts((rows, *array.shape[1:])):
        count = len(array) // rows
        return array[: count * rows].reshape(count, rows, *array.shape[1:])
    return check_shape(tensor, array)[np.newaxis]
