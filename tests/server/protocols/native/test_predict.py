import codecs
import io
import json

import numpy as np
import pytest
from PIL import Image

from duolane.server.demo import PHOTO
from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import assert_matches, model, normal, npy, npz, small_resnet

ROWS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
BODY = json.dumps({"inputs": {"x": ROWS.tolist()}}, indent=1)


@pytest.mark.parametrize(
    "body",
    [
        BODY.encode(),
        codecs.BOM_UTF8 + BODY.replace("\n", "\r\n").encode() + b"\r\n\r\n",
        BODY.encode("utf-16"),
        json.dumps({"inputs": ROWS.tolist()}).encode(),
        npy(ROWS),
        npy(np.asfortranarray(ROWS.astype(">f4"))),
        npz(x=ROWS),
    ],
    ids=["json", "notepad", "powershell", "unnamed", "npy", "odd npy", "npz"],
)
def test_a_body_is_recognised_by_its_content(server, double, body):
    answer = server.answer(double, body)
    assert (answer["model"], answer["version"]) == (double, 1)
    assert answer["outputs"] == {"y": (2 * ROWS).tolist()}


def test_an_answer_says_how_it_was_served(server, double):
    response = server.post(
        f"/models/{double}/versions/1/predict?deadline_ms=9000",
        content=BODY,
        headers={"X-Request-Id": "mine 1", "X-Deadline-Ms": "8000"},
    )
    served = response.json()["served"]
    stages = ("receive", "preprocess", "queue", "run", "preempted", "postprocess")
    assert sum(served[f"{stage}_ms"] for stage in stages) == pytest.approx(
        served["total_ms"], abs=0.01
    )
    expected = {"mode": "throughput", "backend": "onnxruntime", "reason": "slack", "batch_size": 2}
    expected |= {"deadline_ms": 8000, "deadline_met": True, "precision": "fp32"}
    assert served.items() >= expected.items()
    assert response.headers["x-request-id"] == "mine 1"
    assert response.headers["x-duolane-mode"] == "throughput"
    assert response.headers["x-duolane-backend"] == "onnxruntime"
    assert "run;dur=" in response.headers["server-timing"]


def test_the_deadline_picks_the_lane_for_a_photo(server, classifier):
    lanes = classifier["lanes"]
    assert (lanes["latency"]["backend"], lanes["latency"]["nodes_on_host"]) == ("opencl", 0)
    config = classifier["config"] | {"backends": {"throughput": "onnxruntime"}}
    unit_ms = server.upload("two-engines", small_resnet(), config)["lanes"]["throughput"][
        "ms_by_batch"
    ]["1"]
    thumbnail = io.BytesIO()
    Image.open(PHOTO).resize((60, 40)).save(thumbnail, "JPEG")

    # A busy machine may refuse it, or send it where there is room. It must get through at last.
    answers = (
        server.predict("two-engines", thumbnail.getvalue(), deadline_ms=3.9 * unit_ms)
        for _ in range(2000)
    )
    tight = next(a.json() for a in answers if a.headers["x-duolane-mode"] == "latency")
    loose = server.answer("two-engines", thumbnail.getvalue(), deadline_ms=20_000)
    assert (tight["served"]["backend"], tight["served"]["reason"]) == ("opencl", "tight")
    assert (loose["served"]["backend"], loose["served"]["reason"]) == ("onnxruntime", "slack")
    [first], [second] = tight["results"], loose["results"]
    assert [c["label"] for c in first["classes"]] == [c["label"] for c in second["classes"]]
    assert sum(c["score"] for c in first["classes"]) == pytest.approx(1)

    refusal = server.predict("classifier", PHOTO.read_bytes(), deadline_ms=0.01)
    assert_error(refusal, 422, "deadline_too_tight", "0.01 ms")
    assert refusal.json()["fastest_ms"] > lanes["latency"]["ms"] / 4


def test_the_opencl_lane_gives_onnx_runtimes_answer_for_any_number_of_rows(server, classifier):
    inputs = {"input": normal(3, 3, 224, 224)}
    answer = server.answer("classifier", npy(inputs["input"]), mode="latency")
    assert (answer["served"]["backend"], answer["served"]["reason"]) == ("opencl", "pinned")
    assert_matches(answer["outputs"], small_resnet(), inputs)


def test_a_late_answer_names_its_cause_in_the_answer_and_the_log(server, double):
    served = server.post(
        f"/models/{double}/predict?deadline_ms=0.001&on_miss=run",
        content=BODY,
        headers={"X-Request-Id": "too-late"},
    ).json()["served"]
    assert (served["reason"], served["deadline_met"]) == ("late", False)
    [line] = [line for line in server.log.splitlines() if "too-late" in line]
    assert served["miss_cause"] in line and "queue_ms=" in line
    assert server.metric("duolane_answers_total", model=double, outcome="late") >= 1


def test_several_pictures_get_a_result_each(server, classifier):
    png = io.BytesIO()
    Image.new("RGB", (50, 90), "red").save(png, "PNG")
    files = [PHOTO.read_bytes(), png.getvalue()]
    both = server.post("/models/classifier/predict?top_k=2", files=[("image", f) for f in files])
    for result, file in zip(both.json()["results"], files, strict=True):
        [alone] = server.answer("classifier", file, top_k=2)["results"]
        assert [pytest.approx(entry, abs=1e-4) for entry in alone["classes"]] == result["classes"]
    assert len(server.answer("classifier", files[0], outputs="logits")["outputs"]["logits"][0]) == 4


def test_a_models_default_deadline_applies_unless_the_request_has_its_own(server):
    server.upload(
        "hasty",
        model("(float[N] x) => (float[N] y) { y = Neg(x) }"),
        NO_OPENCL | {"deadline_ms": 0.001},
    )
    assert_error(server.predict("hasty", {"x": [1]}), 422, "deadline_too_tight")
    assert server.answer("hasty", {"x": [1]}, deadline_ms=0)["outputs"] == {"y": [-1]}


def test_strings_maps_and_values_that_json_lacks_come_back(server):
    odd = model(
        """(string[N] text, float[N, 2] x)
        => (string[N] same, seq(map(int64, float)) map, float[N, 2] log) {
            same = Identity(text)
            map = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(x)
            log = Log(x)
        }"""
    )
    server.upload("odd", odd, NO_OPENCL)
    broken = npz(text=np.array(["a\udce9"]), x=np.ones((1, 2), np.float32))
    assert_error(server.predict("odd", broken), 400, "bad_input", "'text'[0]")
    assert server.answer("odd", {"text": ["żółć"], "x": [[0, -1]]})["outputs"] == {
        "same": ["żółć"],
        "map": [{"7": 0, "9": -1}],
        "log": [["-Infinity", "NaN"]],
    }


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        (b'{"inputs": {"z": [[1, 2, 3]]}}', ["'z'", "['x']"]),
        (b'{"inputs": {}}', ["'x'", "missing"]),
        (b'{"inputs": {"x": [[1, 2]]}}', ["[-1, 3]", "[1, 2]"]),
        (b'{"inputs": {"x": [[1, 2, 3], [4]]}}', ["'x'[1]", "ragged"]),
        (b'{"inputs": {"x": [[1, "two", 3]]}}', ["'x'[0][1]", "'two'", "FP32"]),
        (b'{"inputs": {"x": [[1, 2, 3]]', ["not valid JSON", "line 1"]),
        (b'{"x": [[1, 2, 3]]}', ['"inputs"']),
        (b'{"inputs": [[1, 2, 3]], "deadline_ms": 5}', ["deadline_ms", "query"]),
        (b"[" * 100_000, ["nested too deeply"]),
        (b"", ["empty"]),
        (b"cat.jpg", ["cat.jpg", "not an image"]),
        (npy(ROWS.astype(np.int64)), ["FP32", "int64"]),
        (npy(ROWS)[:-5], ["cannot be read"]),
        (npy(ROWS).replace(b"3), }", b"3,  }"), ["cannot be read"]),
        (npz(x=ROWS).replace(b"\x00\x00\x08\x00", b"\x00\x00\x0c\x00"), ["stored or deflated"]),
        (npy(np.array([{}], dtype=object)), ["cannot be read"]),
        (PHOTO.read_bytes(), ["`image` config"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_body_names_its_cause(server, double, body, mentions):
    assert_error(server.predict(double, body), 400, "bad_input", *mentions)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("deadline_ms", "-5"),
        ("deadline_ms", "soon"),
        ("deadline_ms", "nan"),
        ("deadline_ms", ""),
        ("mode", "fast"),
        ("on_miss", "wait"),
        ("priority", "1.5"),
        ("top_k", "0"),
    ],
)
def test_a_bad_parameter_is_named_with_its_value(server, double, key, value):
    response = server.predict(double, BODY.encode(), **{key: value})
    assert_error(response, 400, "bad_input", key, repr(value))


def test_other_mistakes_get_their_own_errors(server, double, classifier):
    body = BODY.encode()
    assert_error(server.predict("nobody", body), 404, "not_found", "'nobody'")
    assert_error(server.predict(f"{double}/versions/9", body), 404, "not_found", "'9'")
    assert_error(server.predict("..%2Fx", body), 400, "bad_input", "'../x'")
    assert_error(server.predict(double, body, deadline=5), 400, "bad_input", "deadline_ms")
    assert_error(server.predict(double, body, outputs="z"), 400, "bad_input", "'z'", "['y']")
    assert_error(server.predict(double, body, precision="int8"), 400, "bad_input", "int8")
    assert_error(server.predict(double, b" " * (9 << 20)), 413, "too_large", "--max-body-mib")
    assert_error(
        server.predict("classifier", PHOTO.read_bytes()[:3000]), 400, "bad_input", "cut short"
    )
    assert_error(server.get(f"/models/{double}/predict"), 405, "method_not_allowed", "GET")
    assert_error(server.get("/nowhere"), 404, "not_found", "/docs")
