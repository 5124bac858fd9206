import base64
import json

import numpy as np
import pytest
from PIL import Image

from duolane.server.demo import PHOTO
from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import model
from tests.pictures import EXAMPLES, oriented, saved

ULTRAFACE = EXAMPLES.parents[1] / "shared/data/models/ultraface/version-RFB-320.onnx"
FILE = PHOTO.read_bytes()
BASE64 = base64.b64encode(FILE).decode()
DATA_URL = f"data:image/jpeg;base64,{BASE64}"


def as_json(**document):
    return json.dumps(document).encode()


def test_a_picture_gives_the_same_however_it_is_wrapped(server, classifier):
    expected = server.answer("classifier", FILE)["results"]
    for body in (
        BASE64.encode(),
        DATA_URL.encode(),
        as_json(image=BASE64),
        as_json(images=[DATA_URL]),
    ):
        assert server.answer("classifier", body)["results"] == expected
    form = server.post("/models/classifier/predict", files={"image": (None, DATA_URL)})
    assert form.json()["results"] == expected


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        (as_json(images=[BASE64, BASE64[:4000]]), ["Image 2 of 2", "cut short"]),
        (as_json(images=[BASE64, 7]), ['"images"[1]', "base64"]),
        (as_json(images=[]), ["empty"]),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", ["HEIC", "JPEG"]),
        (as_json(text="a cat"), ["tokenizer.json"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_picture_is_named(server, classifier, body, mentions):
    assert_error(server.predict("classifier", body), 400, "bad_input", *mentions)


def test_a_url_is_not_fetched(server, classifier):
    url = f"{server.url}/docs"
    for body in (url.encode(), as_json(image=url), as_json(url=url)):
        assert_error(server.predict("classifier", body), 400, "bad_input", "never fetches a URL")


def test_small_files_cannot_make_a_huge_batch(server, classifier):
    dot = base64.b64encode(saved(Image.new("L", (1, 1)))).decode()
    response = server.predict("classifier", as_json(images=[dot] * 500), deadline_ms=1000)
    assert_error(response, 413, "too_large", "500 images")


def test_several_pictures_go_one_by_one_to_a_model_fixed_at_batch_1(server):
    mean = model(
        """(float[1, 3, 8, 8] x) => (float[1, 3] y) {
            y = ReduceMean<axes = [2, 3], keepdims = 0>(x)
        }"""
    )
    colours = ["blue", "red", "lime"]
    server.upload("colour", mean, NO_OPENCL | {"image": {}, "labels": ["red", "lime", "blue"]})
    files = [("image", saved(Image.new("RGB", (5, 9), colour))) for colour in colours]

    def send(**params):
        return server.post("/models/colour/predict", files=files, params=params)

    assert [result["classes"][0]["label"] for result in send().json()["results"]] == colours
    np.testing.assert_allclose(send(outputs="y").json()["outputs"]["y"], np.eye(3)[[2, 0, 1]], 1e-6)
    assert_error(send(deadline_ms=0.001), 422, "deadline_too_tight")


@pytest.mark.skipif(not ULTRAFACE.exists(), reason="UltraFace is not in shared/data")
def test_ultraface_finds_faces_where_they_are_in_the_upright_original(server):
    config = json.loads((EXAMPLES / "ultraface.json").read_text())
    server.upload("faces", ULTRAFACE.read_bytes(), config | NO_OPENCL)
    astronaut = Image.open(EXAMPLES / "astronaut.jpg")
    face = np.array([178, 66, 270, 178])  # model-labelled: from brow to chin
    twins = Image.new("RGB", (1024, 768))
    twins.paste(astronaut, (0, 0))
    twins.paste(astronaut, (512, 200))
    sideways = twins.resize((3072, 2304)).transpose(Image.Transpose.ROTATE_90)
    files = [
        saved(astronaut),
        saved(sideways, "JPEG", exif=oriented(6)),
        saved(Image.new("L", (9, 9))),
    ]

    response = server.post("/models/faces/predict", files=[("image", file) for file in files])
    one, two, none = (result["detections"] for result in response.json()["results"])
    assert [found["label"] for found in one + two + none] == ["face"] * 3
    np.testing.assert_allclose(one[0]["box"], face, atol=15)
    expected = [3 * face, 3 * (face + np.array([512, 200] * 2))]
    np.testing.assert_allclose(sorted(found["box"] for found in two), expected, atol=3 * 15)
