"""What a pushed folder answers, against what Transformers and sentence-transformers answer."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from PIL import Image

from duolane.models.config import ImageConfig
from duolane.models.importers.local import import_path
from duolane.models.onnx_file import describe_model
from duolane.models.processing.images import ImageReader
from duolane.server.demo import PHOTO
from tests.live import NO_OPENCL, running
from tests.onnx_models import model
from tests.pictures import EXAMPLES, oriented, saved
from tests.uploads import push, write_files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("sentence_transformers"), reason="run `make test-hub`"),
]

SENTENCE = "The quick brown fox jumps over the lazy dog and then it rests "
TEXTS = ["the dog", "", "The Fox [SEP] RESTS naïve", SENTENCE, SENTENCE * 16, SENTENCE * 50]


@pytest.fixture(scope="module")
def photos():
    cat, astronaut = Image.open(PHOTO), Image.open(EXAMPLES / "astronaut.jpg")
    veiled = cat.resize((454, 300))
    veiled.putalpha(Image.linear_gradient("L").resize(veiled.size))
    return [
        PHOTO.read_bytes(),
        saved(astronaut.resize((2100, 1501)), "JPEG", exif=oriented(6)),
        saved(veiled),
        saved(cat.convert("L").resize((31, 57))),
    ]


@pytest.fixture
def made(tmp_path, photos):
    """The folders that the libraries save."""

    def made(which):
        files = {f"photos/{number}": photo for number, photo in enumerate(photos)}
        write_files(root := tmp_path / which, files | {"texts.json": json.dumps(TEXTS).encode()})
        command = [sys.executable, "-m", "tests.library_peer", root, which]
        subprocess.run(command, cwd=EXAMPLES.parent, check=True)
        return sorted(file.parent for file in root.glob("*/expected.*"))

    return made


@pytest.mark.parametrize(("which", "count"), [("tiny", 13), ("real", 2)])
def test_a_pushed_folder_answers_as_its_library_does(made, photos, tmp_path, which, count):
    folders, errors = made(which), {}
    (config := tmp_path / "config.json").write_text(json.dumps(NO_OPENCL))
    with running(tmp_path / "data") as server:
        for folder in folders:
            done = push(server.url, folder.name, folder, "--config", config)
            assert done.returncode == 0, done.stderr
            body = {"json": {"text": TEXTS}}
            if not (folder / "tokenizer.json").exists():
                body = {"files": [("image", photo) for photo in photos]}
            results = server.post(f"/models/{folder.name}/predict", **body).json()["results"]
            expected = json.loads((folder / "expected.json").read_text())
            errors[folder.name] = max(map(difference, results, expected))
    print(f"The largest differences are {errors}.")
    assert len(errors) == count and max(errors.values()) < 1e-4, errors


def difference(result, expected):
    if "embedding" in result:
        return float(np.abs(np.subtract(result["embedding"], expected)).max())
    assert [entry["label"] for entry in result["classes"]] == list(expected)
    return max(abs(entry["score"] - expected[entry["label"]]) for entry in result["classes"])


def test_each_processor_gives_the_pixels_that_it_gives_in_transformers(made, photos):
    graph, followed = model("(float[N, C, H, W] x) => (float[N, C, H, W] y) { y = Neg(x) }"), 0
    for folder in made("processors"):
        onnx.save(graph, folder / "model.onnx")
        library = import_path(folder, "m", folder).library
        expected = list(np.load(folder / "expected.npz").values())
        if library.unfollowed:
            is_padded = folder.name == "MobileViT-0"
            assert is_padded or len({pixels.shape for pixels in expected}) > 1, folder.name
            continue
        followed += 1
        reader = ImageReader(ImageConfig(**library.keys["image"]), describe_model(graph), 10**8)
        for photo, pixels in zip(photos, expected, strict=True):
            actual = reader.read(photo).inputs["x"][0]
            np.testing.assert_allclose(actual, pixels, atol=1e-4, err_msg=folder.name)
    assert followed > 90
