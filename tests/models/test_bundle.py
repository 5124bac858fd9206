import io
import stat
import struct
import zipfile
from contextlib import ExitStack

import pytest

from duolane.models.archive import unzip
from duolane.models.bundle import gather
from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig, BadInput, BadModel, TooLarge
from duolane.models.registry.store.staging import StagedFile
from tests.uploads import zipped


@pytest.fixture
def unpack(tmp_path):
    (staging := tmp_path / "staging").mkdir()
    with ExitStack() as stack:

        def unpack(archive):
            (path := tmp_path / "upload").write_bytes(archive)
            return gather(unzip(path, lambda: stack.enter_context(StagedFile(staging)), 1 << 20))

        yield unpack
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["staging", "upload"]


def texts(bundle):
    return {name: file.path.read_bytes() for name, file in bundle.companions.items()}


def test_a_zip_from_macos_is_read_without_its_litter(unpack):
    archive = zipped(
        {
            "My Model/": "",
            "My Model/net.onnx": "net",
            "My Model/cafe??.bin": "weights",
            "My Model/.DS_Store": "litter",
            "__MACOSX/My Model/._net.onnx": "litter",
        }
    )
    # An accent of its own, in UTF-8 that is not flagged as such.
    bundle = unpack(archive.replace(b"cafe??", "cafe\u0301".encode()))
    assert bundle.model.path.read_bytes() == b"net"
    assert texts(bundle) == {"caf\u00e9.bin": b"weights"}


def test_a_zip_from_windows_is_read_with_its_backslashes_and_encodings(unpack):
    files = {
        "m\\": "",
        "m\\NET.ONNX": "net",
        "m\\data\\w.bin": "weights",
        "m\\Thumbs.db": "litter",
        "m\\config.json": '{"max_batch": 2}\r\n'.encode("utf-16"),
        "m\\labels.txt": "cat\r\ndog\r\n\r\n".encode("utf-8-sig"),
    }
    bundle = unpack(zipped(files))
    assert texts(bundle) == {"data/w.bin": b"weights"}
    assert bundle.config_after(ModelConfig()) == ModelConfig(max_batch=2, labels=("cat", "dog"))


def test_a_zip_of_a_hubs_repository_gives_the_plain_model_and_the_tokenizer(unpack):
    files = {"onnx/model.onnx": "a", "onnx/model_int8.onnx": "b", "tokenizer.json": "{}"}
    bundle = unpack(zipped(files | {"config.json": '{"model_type": "bert"}', "README.md": ""}))
    assert (bundle.model.path.read_bytes(), bundle.config) == (b"a", None)
    assert texts(bundle) == {"tokenizer.json": b"{}"}


def test_labels_replace_inherited_ones_but_not_those_sent_with_them(unpack):
    files, old = {"m.onnx": "m", "labels.txt": "new"}, ModelConfig(labels=("old",), max_batch=3)
    assert unpack(zipped(files)).config_after(old) == ModelConfig(labels=("new",), max_batch=3)
    both = unpack(zipped(files | {"duolane.json": '{"labels": ["own"]}'}))
    assert both.config_after(old) == ModelConfig(labels=("own",))


def symlink():
    entry = zipfile.ZipInfo("weights.bin")
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


def understated():
    """Two megabytes that claim to be ten bytes."""
    size = 2 << 20
    return zipped({"m.onnx": bytes(size)}).replace(struct.pack("<I", size), struct.pack("<I", 10))


def crowded(count, name_length):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for i in range(count):
            archive.writestr(str(i).ljust(name_length, "x"), "")
    return file.getvalue()


@pytest.mark.parametrize(
    ("archive", "error", "mention"),
    [
        (zipped({"m.onnx": "", "../w.bin": ""}), BadInput, "outside"),
        (zipped({"m.onnx": "", "a\\..\\..\\w.bin": ""}), BadInput, "outside"),
        (zipped({"m.onnx": "", "/w.bin": ""}), BadInput, "outside"),
        (zipped({"m.onnx": "", "C:\\w.bin": ""}), BadInput, "outside"),
        (zipped({"m.onnx": "", symlink(): "../upload"}), BadModel, "symbolic link"),
        (zipped({"m.onnx": "", "a/w": "", "a\\w": ""}), BadModel, "twice"),
        (zipped({"m.onnx": bytes(600_000), "w": bytes(600_000)}), TooLarge, "expands"),
        (zipped({"m.onnx": "", "w": "", "./w": ""}), BadInput, "two spellings"),
        (understated(), BadModel, "damaged"),
        (crowded(4097, 1), TooLarge, "4096 files"),
        (crowded(100, 50_000), TooLarge, "4096 files"),
        (zipped({"m.onnx": ""}, zipfile.ZIP_BZIP2), BadModel, "Deflate"),
        (zipped({"m.onnx": "model"})[:-30], BadModel, "cut short"),
        (zipped({"notes.txt": ""}), BadModel, "no .onnx file among .*notes.txt"),
        (zipped({"a.onnx": "", "b.onnx": ""}), BadModel, "several"),
        (zipped({"net/data.pkl": ""}), BadModel, "torch.onnx.export"),
        (zipped({"1/saved_model.pb": ""}), BadModel, "duolane push"),
        (zipped({"m.onnx": "", "config.json": '{"lables": []}'}), BadConfig, "config.json.*lables"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_zip_is_refused_with_its_cause(unpack, archive, error, mention):
    with pytest.raises(error, match=mention):
        unpack(archive)
