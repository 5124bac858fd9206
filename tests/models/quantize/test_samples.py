import re

import numpy as np
import pytest
import tokenizers

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput, TooLarge
from duolane.models.onnx_file import describe_model
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize.samples import SampleFinder, naming
from tests.onnx_models import attention, mlp, model, normal, npy, npz, scale
from tests.quantizing import PICTURES, pictures, tiny_resnet
from tests.texts import tokenizer
from tests.uploads import zipped


@pytest.fixture
def read(tmp_path):
    def read_samples(onnx_model, data, config=None, tokenizer=None):
        spec = describe_model(onnx_model)
        interpreter = Interpreter(ModelConfig.model_validate(config or {}), spec, 10**6, tokenizer)
        (tmp_path / "sent").write_bytes(data)
        found = []
        for sample in SampleFinder(spec, interpreter, tmp_path, 1 << 20).find(
            [("sent", tmp_path / "sent")]
        ):
            with naming(sample.name):
                found.append(sample.read())
        return found

    return read_samples


def test_a_zip_from_macos_or_windows_gives_what_a_clean_one_does(read):
    files = pictures(3)
    litter = (
        "__MACOSX/d/._000.png",
        "d/.DS_Store",
        "d/Thumbs.db",
        "d\\desktop.ini",
        "d/.gitkeep",
        "d/",
    )
    messy = {f"d\\föto {name}": data for name, data in reversed(files.items())}
    clean = read(tiny_resnet(), zipped(files), PICTURES)
    assert len(clean) == 3
    np.testing.assert_equal(
        read(tiny_resnet(), zipped(dict.fromkeys(litter, b"") | messy), PICTURES), clean
    )


def test_stray_files_in_a_zip_are_passed_over(read, tmp_path):
    strays = {"README.md": b"# My cats", "d/LICENSE": b""}
    photos = pictures(3) | strays | {"labels.csv": b"a,b", "paper.pdf": b"%PDF-1.7"}
    assert len(read(tiny_resnet(), zipped(photos), PICTURES)) == 3
    assert len(read(scale(2), zipped({"x.npy": npy(X)} | strays))) == len(X)
    (tmp_path / "tokenizer.json").write_bytes(tokenizer())
    words = Tokenizer(tmp_path / "tokenizer.json")
    assert len(read(attention(), zipped({"a.txt": b"cat\ndog"} | strays), tokenizer=words)) == 2


X = normal(4, 3)


@pytest.mark.parametrize(
    "data",
    [
        npy(X),
        npy(np.asfortranarray(X)),
        npy(X[:, None]),
        npz(x=X),
        npz(arr_0=X),
        zipped({f"{i}.npy": npy(row) for i, row in enumerate(X)}),
        zipped({f"{i}.npz": npz(x=row[None]) for i, row in enumerate(X)}),
    ],
    ids=["npy", "fortran", "stacked", "npz", "unnamed", "npy each", "npz each"],
)
def test_arrays_are_split_into_rows_however_they_were_saved(read, data):
    np.testing.assert_equal(read(scale(2), data), [{"x": row[None]} for row in X])


def test_a_fixed_batch_is_filled(read):
    pairs = model("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    np.testing.assert_equal(read(pairs, npy(normal(5, 3))), [{"x": X[:2]}, {"x": X[2:]}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_gives_a_sample_for_each_line(read, tmp_path, encoding):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "PK": 1, "café": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (tmp_path / "tokenizer.json").write_text(words.to_str())
    data = "PK café \r\n\r\ncafé\r\n".encode(encoding)
    samples = read(attention(), data, tokenizer=Tokenizer(tmp_path / "tokenizer.json"))
    assert [sample["input_ids"].tolist() for sample in samples] == [[[1, 2]], [[2]]]


def test_only_a_line_ending_ends_a_text(read, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer())
    data = "the\fcat\N{LINE SEPARATOR}sat\rdog\ncat".encode()
    samples = read(attention(), data, tokenizer=Tokenizer(tmp_path / "tokenizer.json"))
    assert [sample["input_ids"][0, 1:-1].tolist() for sample in samples] == [[4, 5, 7], [6], [5]]


def test_zips_inside_a_zip_share_one_limit(read):
    large = npz(x=np.zeros((1, 100_000), np.float32))
    with pytest.raises(TooLarge, match=r"'2\.npz' cannot be used"):
        read(mlp(100_000, 1), zipped({f"{i}.npz": large for i in range(3)}))


def damaged(data):
    return data[:60] + bytes(20) + data[80:]


IDS, PNG = np.ones((4, 5), np.int64), pictures(1)["000.png"]


@pytest.mark.parametrize(
    ("onnx_model", "data", "message"),
    [
        (scale(2), npy(normal(4, 5)), "must have shape [-1, 3] (-1 is any size), but has [4, 5]"),
        (scale(2), npy(X.astype(float)), "must be FP32"),
        (scale(2), npy(X)[:-4], "cannot be read"),
        (scale(2), npy(X.astype(object)), "cannot be read"),
        (scale(2), npz(x=X, labels=X), "no input 'labels'"),
        (scale(2), b"1,2,3", "not a zip, an image or a NumPy file"),
        (scale(2), zipped({"a.png": PNG}), "'a.png' cannot be used. This model has no `image`"),
        (
            scale(2),
            zipped({"a.zip": zipped({"b.png": PNG})}),
            "'a.zip' cannot be used. It is a zip inside",
        ),
        (attention(), b"the cat sat\n", "no tokenizer, so it takes no texts"),
        (attention(), npy(IDS), "holds one array"),
        (attention(), npz(input_ids=IDS), "'attention_mask' is missing"),
        (attention(), npz(input_ids=IDS, attention_mask=IDS[:3]), "different numbers of samples"),
        (None, zipped({"d/notes.txt": b"my cats"}), "no samples, only files such as 'd/notes.txt'"),
        (None, zipped({"a.png": PNG, "b.jpg": b"<html>"}), "'b.jpg' cannot be used"),
        (None, zipped({"a.png": PNG[:200]}), "'a.png' cannot be used"),
        (None, zipped({"a.png": b""}), "'a.png' cannot be used. It is empty"),
        (None, damaged(zipped({"a.png": PNG})), "a.png"),
        (None, zipped({"a.png": PNG})[:-30], "cut short or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_the_cause(read, onnx_model, data, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(onnx_model, data) if onnx_model else read(tiny_resnet(), data, PICTURES)
