"""Pipelines that take pictures and texts, on a real server."""

import base64
import json

import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from tests.live import NO_OPENCL, assert_error
from tests.onnx_models import model
from tests.pictures import oriented, saved
from tests.pipelines import (
    BLACK,
    BLUE,
    COLOURS,
    FINDER,
    FINDS,
    GREEN,
    NAMES,
    RED,
    made,
    photo,
    put,
    squares,
    step,
)
from tests.protocols import triton_inputs
from tests.server.protocols.native.test_tasks import send


def names(detections):
    return [each["classes"][0]["label"] for each in detections]


def found(server, name, picture, **params):
    [result] = server.answer(name, picture, **params)["results"]
    return result["detections"]


@pytest.fixture(scope="module")
def embedder(server):
    config = {"image": {}, "image_embedding": {"normalize": True}, **NO_OPENCL}
    return server.upload("colour-vectors", COLOURS, config)["name"]


@pytest.fixture(scope="module")
def head(server):
    text = "(float[N, 3] h) => (float[N, 3] logits) { logits = Neg(h) }"
    config = {"labels": ["no red", "no green", "no blue"], **NO_OPENCL}
    return server.upload("pipe-head", model(text), config)["name"]


@pytest.mark.parametrize("sla", [{}, {"deadline_ms": 60000}])
def test_each_detection_gains_what_a_request_with_its_crop_gets(server, namer, sla):
    noise = np.random.default_rng(0).integers(0, 5, (81, 123, 3), np.uint8)
    image = Image.fromarray(np.asarray(squares(RED, BLACK, BLUE, GREEN, size=(123, 81))) + noise)
    expected = found(server, "squares", saved(image))
    for each in expected:
        each |= server.answer("colours", saved(image.crop(each["box"])))["results"][0]
    answer = server.answer(namer, saved(image), **sla)
    assert answer["results"] == [{"detections": expected}]
    assert names(expected) == ["red", "green", "blue"]
    assert [(each["name"], each["rows"]) for each in answer["served"]["steps"]] == [
        ("find", 1),
        ("name", 3),
    ]


def test_crops_are_of_the_upright_picture(server, namer):
    sideways = squares(RED, GREEN).transpose(Image.Transpose.ROTATE_90)
    detections = found(server, namer, saved(sideways, "JPEG", exif=oriented(6), quality=95))
    assert (names(detections), detections[1]["box"]) == (["red", "green"], [60, 0, 120, 40])


def test_a_picture_with_nothing_gives_an_empty_list_beside_others(server, namer):
    answer = server.answer(namer, photo(), deadline_ms=60000)
    assert (answer["results"], answer["served"]["steps"][1]["rows"]) == ([{"detections": []}], 0)
    files = [("image", each) for each in (photo(BLUE), photo(), photo(GREEN, RED))]
    results = server.post(f"/models/{namer}/predict", files=files).json()["results"]
    assert [names(each["detections"]) for each in results] == [["blue"], [], ["red", "green"]]


def test_crops_are_capped_and_may_run_one_by_one(server, namer):
    server.upload("two-squares", FINDER, FINDS | {"detect": {"max_detections": 2}})
    server.upload("lone-colours", COLOURS, NAMES | {"batching": False})
    made(
        server, "pipe-two", [step("find", "two-squares"), step("name", "lone-colours", each="find")]
    )
    answer = server.answer("pipe-two", photo(BLUE, RED, GREEN), deadline_ms=60000)
    assert names(answer["results"][0]["detections"]) == ["red", "green"]
    assert (answer["served"]["steps"][1]["rows"], answer["served"]["steps"][1]["batch_size"]) == (
        2,
        1,
    )
    assert names(found(server, "pipe-two", photo(BLUE, RED), top_k=1)) == ["red"]


def test_a_crop_goes_on_through_further_steps_and_detectors(server, namer, embedder, head):
    made(server, "pipe-lacks", [step("embed", embedder), step("head", head, h="embed.embedding")])
    steps = [
        step("find", "squares"),
        step("name", "colours", each="find"),
        step("vector", embedder, each="find"),
        step("lacks", "pipe-lacks", each="find"),
        step("parts", namer, each="find"),
    ]
    made(server, "pipe-rich", steps)
    [square] = found(server, "pipe-rich", photo(BLACK, BLACK, BLACK, GREEN), deadline_ms=60000)
    assert (names([square]), square["embedding"]) == (["green"], [0, 1, 0])
    assert square["lacks/head.classes"][-1]["label"] == "no green"
    assert names(square["detections"]) == ["green"] * 4
    assert square["detections"][3]["box"] == [90, 60, 120, 80]


@pytest.mark.parametrize("config", [NAMES, {"image": {}, **NO_OPENCL}], ids=["other", "none"])
def test_a_nested_pipeline_keeps_its_own_labels_whatever_its_model_has(server, namer, config):
    server.upload("inner-colours", COLOURS, config)
    french = {"labels": ["rouge", "vert", "bleu"]}
    made(server, "pipe-french", [step("a", "inner-colours")], {"couleur": "a.y"}, french)
    made(server, "pipe-wraps", [step("inner", "pipe-french")])
    made(server, "pipe-wraps-again", [step("first", "colours"), step("outer", "pipe-wraps")])
    made(server, "pipe-each", [step("find", "squares"), step("name", "pipe-wraps", each="find")])

    alone, wrapped, [beside] = (
        server.answer(name, photo(GREEN))["results"]
        for name in ("pipe-french", "pipe-wraps", "pipe-wraps-again")
    )
    assert names(alone) == ["vert"] and wrapped == alone
    assert beside["outer/inner/a.classes"] == alone[0]["classes"]
    assert names(found(server, "pipe-each", photo(RED, BLUE))) == ["rouge", "bleu"]


def test_a_nested_pipeline_with_labels_still_passes_on_its_embedding(server, embedder, head):
    made(server, "pipe-labelled", [step("embed", embedder)], config={"labels": ["r", "g", "b"]})
    made(server, "pipe-onward", [step("a", "pipe-labelled"), step("b", head, h="a.embedding")])
    [result] = server.answer("pipe-onward", photo(GREEN))["results"]
    assert result["classes"][-1]["label"] == "no green"


def test_models_of_different_sizes_read_one_picture_side_by_side(server, namer):
    described = made(server, "pipe-both", [step("find", "squares"), step("whole", "colours")])
    assert [each["name"] for each in described["inputs"]] == ["x", "whole.x"]
    [result] = server.answer("pipe-both", photo(GREEN), deadline_ms=60000)["results"]
    assert (len(result["detections"]), names([result])) == (1, ["green"])


def test_a_step_that_would_add_nothing_to_a_detection_is_refused(server, namer):
    server.upload("mute-colours", COLOURS, {"image": {}, **NO_OPENCL})
    steps = [step("find", "squares"), step("name", "mute-colours", each="find")]
    assert_error(put(server, "pipe-mute", steps), 400, "bad_config", "Step 'name'", "labels")


def test_a_damaged_picture_is_the_first_steps_error(server, namer):
    assert_error(server.predict(namer, photo(RED)[:60]), 400, "bad_input", "Step 'find'", "damaged")


def test_tritons_clients_send_files_and_get_json(server, namer, triton, client):
    files = np.array([photo(RED, GREEN), photo()], object)
    result = client.infer(namer, triton_inputs(triton, {"image": files}))
    assert [names(json.loads(text)) for text in result.as_numpy("detections")] == [
        ["red", "green"],
        [],
    ]


def test_tf_servings_route_and_the_stream_take_pictures(server, namer):
    instances = [{"b64": base64.b64encode(photo(BLUE)).decode()}]
    answer = server.post(f"/v1/models/{namer}:predict", json={"instances": instances}).json()
    assert names(answer["predictions"][0]) == ["blue"]
    url = f"ws://127.0.0.1:{server.port}/models/{namer}/stream?deadline_ms=60000"
    with connect(url, proxy=None) as socket:
        socket.send(photo(GREEN))
        message = json.loads(socket.recv(timeout=60))
    assert (message["frame"], names(message["results"][0]["detections"])) == (0, ["green"])


def test_texts_are_embedded_and_then_classified(server, head):
    text = "(int64[N, L] input_ids) => (float[N, L, 3] y) { y = Gather(table, input_ids) }"
    table = np.float32([[0, 0, 0]] * 5 + [[0, -9, 0], [0, 0, -9]] + [[0, 0, 0]] * 2)
    send(server, "pipe-words", model(text, table=table), {"text": {"pooling": "mean"}}, True)
    made(
        server,
        "pipe-topics",
        [step("embed", "pipe-words"), step("head", head, h="embed.embedding")],
    )
    body = {"texts": ["the cat sat", "dog"]}
    for _ in range(2):  # the second is admitted by what the first showed
        answer = server.post("/models/pipe-topics/predict?deadline_ms=60000", json=body).json()
        assert names(answer["results"]) == ["no green", "no blue"]
    tensors = server.predict("pipe-topics", {"input_ids": [[5]]})
    assert_error(tensors, 400, "bad_input", "embedding")

    made(server, "pipe-vectors", [step("embed", "pipe-words")])
    answer = server.post("/v1/embeddings", json={"model": "pipe-vectors", "input": "cat"}).json()
    assert (answer["data"][0]["embedding"], len(answer["served"]["steps"])) == ([0, -3, 0], 1)
