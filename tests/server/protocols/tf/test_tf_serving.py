import base64
import json

import numpy as np
import pytest

from duolane.server.demo import PHOTO
from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import model, scale


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def predict(server, name, request):
    return server.post(f"/v1/models/{name}:predict", content=json.dumps(request))


@pytest.fixture(scope="module")
def tagger(server):
    text = """(string[N] tag, float[N] x) => (string[N] tag_bytes, float[M] tail) {
        tag_bytes = Identity(tag) tail = Compress(x, keep)
    }"""
    return server.upload("tf-tagger", model(text, keep=[True]), NO_OPENCL)["name"]


def test_the_root_is_alive_for_programs_and_a_page_for_browsers(server):
    assert server.get("/").json() == {"status": "alive"}
    page = server.get("/", headers={"Accept": "text/html,*/*;q=0.8"}, follow_redirects=True)
    assert page.headers["content-type"].startswith("text/html")


def test_status_and_metadata(server, double):
    status = {
        "version": "1",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    for path in (double, f"{double}/versions/1"):
        answer = server.get(f"/v1/models/{path}").json()
        card = {
            "id": double,
            "object": "model",
            "created": answer["created"],
            "owned_by": "duolane",
        }
        assert answer == card | {"name": double, "ready": True, "model_version_status": [status]}
        metadata = server.get(f"/v1/models/{path}/metadata").json()
        assert metadata["model_spec"]["version"] == "1"
        x = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
        assert x["dtype"] == "DT_FLOAT"
        assert [dim["size"] for dim in x["tensor_shape"]["dim"]] == ["-1", "3"]
    assert_error(server.get("/v1/models/nobody"), 404, "not_found", "'nobody'")


def test_a_label_is_an_alias(server):
    for factor in (2, 3):
        server.upload("tf-labelled", scale(factor), NO_OPENCL)
    server.put("/models/tf-labelled/aliases/stable", json={"version": 1}).raise_for_status()
    stable = "tf-labelled/labels/stable"
    assert predict(server, stable, {"inputs": [[1, 1, 1]]}).json() == {"outputs": [[2, 2, 2]]}
    assert server.get(f"/v1/models/{stable}/metadata").json()["model_spec"]["version"] == "1"
    for path, versions in ((stable, ["1"]), ("tf-labelled", ["2", "1"])):
        statuses = server.get(f"/v1/models/{path}").json()["model_version_status"]
        assert [status["version"] for status in statuses] == versions
    assert_error(server.get("/v1/models/tf-labelled/labels/beta"), 404, "not_found", "'beta'")


def test_a_map_output_is_an_object_in_each_row(server):
    text = """(float[N, 2] x) => (float[N, 2] y, seq(map(int64, float)) odds) {
        y = Identity(x) odds = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x)
    }"""
    server.upload("tf-zipmap", model(text), NO_OPENCL)
    assert predict(server, "tf-zipmap", {"instances": [[1, 0], [0, 1]]}).json()["predictions"] == [
        {"y": [1, 0], "odds": {"4": 1, "7": 0}},
        {"y": [0, 1], "odds": {"4": 0, "7": 1}},
    ]


def test_one_tensor_needs_no_name(server, double):
    rows = {"signature_name": "serving_default", "instances": [[1, 2, 3], [4, 5, 6]]}
    assert predict(server, double, rows).json() == {"predictions": [[2, 4, 6], [8, 10, 12]]}
    assert predict(server, double, {"inputs": [[1, 2, 3]]}).json() == {"outputs": [[2, 4, 6]]}


def test_nan_and_infinity_are_bare(server, double):
    response = predict(server, double, {"inputs": [[np.nan, np.inf, -np.inf]]})
    assert response.text.replace(" ", "") == '{"outputs":[[NaN,Infinity,-Infinity]]}'


def test_b64_stands_for_a_string_both_ways(server, tagger):
    tag = b64("é".encode())
    for sent in (tag, "é"):
        answer = predict(server, tagger, {"instances": [{"tag": sent, "x": 5}]}).json()
        assert answer == {"predictions": [{"tag_bytes": tag, "tail": 5}]}
    for bad, mention in ((b64(b"\xff"), "UTF-8"), ({"b64": "?"}, "base64"), ({"b64": 1}, "base64")):
        response = predict(server, tagger, {"instances": [{"tag": bad, "x": 5}]})
        assert_error(response, 400, "bad_input", "'tag'", mention)


def test_outputs_of_different_lengths_need_the_column_form(server, tagger):
    rows = {"instances": [{"tag": "a", "x": 1}, {"tag": "b", "x": 2}]}
    assert_error(predict(server, tagger, rows), 400, "bad_input", "first axis", '"inputs"')
    answer = predict(server, tagger, {"inputs": {"tag": ["a", "b"], "x": [1, 2]}}).json()
    assert answer == {"outputs": {"tag_bytes": [b64(b"a"), b64(b"b")], "tail": [1]}}


def test_b64_pictures_are_preprocessed(server, classifier):
    name, photo = classifier["name"], PHOTO.read_bytes()
    [x], [y] = classifier["inputs"], classifier["outputs"]
    [expected] = server.answer(name, photo, outputs=y["name"])["outputs"][y["name"]]
    for instance in (b64(photo), {x["name"]: b64(photo)}):
        rows = predict(server, name, {"instances": [instance, instance]}).json()["predictions"]
        np.testing.assert_allclose(rows, [expected, expected], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("request_", "mention"),
    [
        ([[1, 2, 3]], '"instances"'),
        ({"instances": [[1, 2, 3]], "inputs": [[1, 2, 3]]}, "either"),
        ({"instances": []}, "one row or more"),
        ({"instances": [[1, 2, 3], [1, 2]]}, "'x'[1]"),
        ({"instances": [{"x": [1, 2, 3]}, {"z": [1, 2, 3]}]}, "instances[1]"),
        ({"instances": [b64(b"\x89PNG")]}, "`image` config"),
        ({"instances": [{"b64": 1}]}, "not a string"),
        ({"inputs": [[1, 2, 3]], "signature_name": "encode"}, "'encode'"),
        ({"inputs": [[1, 2, 3]], "parameters": {"mode": "fast"}}, "'fast'"),
    ],
)
def test_a_bad_request_names_its_cause(server, double, request_, mention):
    assert_error(predict(server, double, request_), 400, "bad_input", mention)


def test_other_verbs_point_to_predict(server, double):
    assert_error(server.post(f"/v1/models/{double}:classify"), 404, "not_found", ":predict")
