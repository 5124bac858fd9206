"""Stock exports of each task, through a real server."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.live import NO_OPENCL, assert_error, running
from tests.onnx_models import model, normal
from tests.pictures import saved
from tests.texts import WORDS, as_files, tokenizer
from tests.uploads import write_files

WIDE = saved(Image.new("RGB", (128, 64), "red"))
TAGS = ["O", "B-PET", "I-PET"]
# Of the tokenizer's words: a cat begins a pet, and a żółw goes on with one.
TAGGER = model(
    "(int64[N, L] input_ids) => (float[N, L, K] logits) { logits = Gather(table, input_ids) }",
    table=np.eye(3, dtype=np.float32)[[0, 0, 1, 1, 0, 1, 0, 0, 2]] * 20,
)


def send(server, name, graph, config, has_tokenizer=False):
    files = {"model": graph.SerializeToString(), "config": json.dumps(NO_OPENCL | config).encode()}
    files |= {"tokenizer": tokenizer()} if has_tokenizer else {}
    return server.post(f"/models/{name}", files=files)


def constant(inputs, output, values):
    """A graph that gives `values`, whatever picture it gets."""
    body = "m = ReduceMean<keepdims = 0>(images) z = Sub(m, m) output0 = Add(z, values)"
    return model(f"({inputs}) => ({output} output0) {{ {body} }}", values=np.float32(values))


def test_entities_have_their_places_in_the_text_as_sent(server):
    described = send(server, "tagger", TAGGER, {"labels": TAGS}, True).raise_for_status().json()
    assert described["task"] == "entities"
    texts = ["\N{CAT FACE} The  CAT ŻÓŁW sat, cat cat", "the dog"]
    first, second = server.answer("tagger", json.dumps({"text": texts}).encode())["results"]
    found = [(e["label"], e["text"], e["start"], e["end"]) for e in first["entities"]]
    assert found == [("PET", "CAT ŻÓŁW", 7, 15), ("PET", "cat", 21, 24), ("PET", "cat", 25, 28)]
    assert first["entities"][0]["score"] == pytest.approx(1) and second == {"entities": []}
    assert_error(server.predict("tagger", b'{"pairs": [["a", "b"]]}'), 400, "bad_input", "single")


@pytest.mark.parametrize("pairs", ['"a"', '[["a"]]', '[["a", "b", "c"]]', '[["a", 1]]', '["ab"]'])
def test_a_pair_is_two_strings(server, double, pairs):
    assert_error(
        server.predict(double, b'{"pairs": %b}' % pairs.encode()), 400, "bad_input", "pairs"
    )


def test_a_yolo_export_needs_only_its_presets(server):
    yolo = constant(
        "float[1, 3, 64, 64] images", "float[1, 5, 1]", [[[32], [32], [16], [16], [0.9]]]
    )
    send(server, "yolo", yolo, {"image": "yolo", "detect": "yolo"}).raise_for_status()
    [found] = server.answer("yolo", WIDE)["results"][0]["detections"]
    assert found["box"] == [48, 16, 80, 48]
    changed = server.patch("/models/yolo/config", json={"detect": {"threshold": 0.95}})
    assert changed.json()["config"]["detect"]["packed"]
    assert server.answer("yolo", WIDE)["results"] == [{"detections": []}]


def test_a_detectors_other_inputs_are_filled_in(server):
    rt_detr = model(
        """(float[N, 3, 64, 64] images, int64[N, H, W] pixel_mask, int64[N, 2] orig_target_sizes)
            => (int64[N, 1] labels, float[N, 1, 4] boxes, float[N, 1] scores) {
            sides = Cast<to = 1>(orig_target_sizes)
            twice = Concat<axis = 1>(sides, sides)
            row = Unsqueeze(twice, one)
            boxes = Mul(row, shares)
            seen = ReduceMin<axes = [1], keepdims = 0>(pixel_mask)
            labels = ReduceMin<axes = [1]>(seen)
            scores = Cast<to = 1>(labels)
        }""",
        one=[1],
        shares=np.float32([0.25, 0.25, 0.5, 1]),
    )
    send(server, "rt", rt_detr, {"image": {}, "detect": {"classes": "labels"}}).raise_for_status()
    [found] = server.answer("rt", WIDE)["results"][0]["detections"]
    assert found == {"label": "1", "index": 1, "score": 1, "box": [32, 16, 64, 64]}


def test_pictures_keep_their_shapes_and_are_embedded(server):
    sizes = model(
        """(float[N, C, H, W] x) => (float[1, 4] y) {
            shape = Shape(x) sides = Cast<to = 1>(shape) y = Unsqueeze(sides, zero)
        }""",
        zero=[0],
    )
    config = {"image": {"fit": "keep_aspect", "resize": 16, "max_side": 40}, "image_embedding": {}}
    send(server, "sizes", sizes, config).raise_for_status()
    files = [("image", WIDE), ("image", saved(Image.new("RGB", (10, 100))))]
    results = server.post("/models/sizes/predict", files=files).json()["results"]
    assert [result["embedding"] for result in results] == [[1, 3, 16, 32], [1, 3, 40, 4]]


def test_a_decoder_that_embeds_gets_an_empty_past(server):
    decoder = model(
        """(int64[N, L] input_ids, float[N, 1, P, 4] past_key_values_0) => (float[N, T, 4] hidden) {
            x = Gather(table, input_ids)
            keys = Unsqueeze(x, one)
            all = Concat<axis = 2>(past_key_values_0, keys)
            squeezed = Squeeze(all, one)
            hidden = CumSum(squeezed, axis)
        }""",
        table=(table := normal(9, 4)),
        one=[1],
        axis=1,
    )
    send(server, "decoder", decoder, {"text": {"pooling": "last"}}, True).raise_for_status()
    results = server.answer("decoder", b'{"text": ["the cat", "dog", "cat"]}')["results"]
    expected = [table[ids].sum(axis=0) for ids in ([2, 4, 5, 3], [2, 6, 3], [2, 5, 3])]
    np.testing.assert_allclose([result["embedding"] for result in results], expected, atol=1e-5)


# Its output has as many values as a picture has, which nothing declares.
UNDECLARED = model(
    "(float[N, 3, H, W] images) => (float[N, K] y) { y = Flatten(images) }",
)
SEES = {"image": {"crop": 2}}


@pytest.mark.parametrize(
    ("graph", "config", "cause"),
    [
        (UNDECLARED, SEES | {"labels": ["a", "b"]}, "12 values"),
        (UNDECLARED, SEES | {"detect": {"boxes": "y", "scores": "y"}}, "4 values to a box"),
        (UNDECLARED, SEES | {"detect": "yolo"}, "detect.packed"),
        (UNDECLARED, SEES | {"image_embedding": {"pooling": "cls"}}, "image_embedding.pooling"),
        (UNDECLARED, {"image_embedding": {}}, "needs `image`"),
        (UNDECLARED, {"image": {"fit": "keep_aspect"}}, "shorter side"),
        (TAGGER, {"labels": TAGS[:2]}, "2 labels for each token"),
    ],
)
def test_a_config_whose_every_request_would_fail_is_refused(server, graph, config, cause):
    has_tokenizer = graph is TAGGER
    assert_error(send(server, "unfit", graph, config, has_tokenizer), 400, "bad_config", cause)


def test_a_change_of_config_is_checked_though_the_model_is_loaded_already(server):
    send(server, "loaded", UNDECLARED, SEES).raise_for_status()
    assert_error(server.patch("/models/loaded/config", json={"labels": ["a"]}), 400, "bad_config")


def test_a_config_is_refused_without_the_builder_if_the_graphs_declarations_show_it(server):
    # No engine could open this graph, so the error shows that none was asked to.
    unknown = model("(float[N, 3, 8, 8] x) => (float[N, 2] y) { y = NoSuchOperator(x) }")
    refusal = send(server, "unopened", unknown, {"image": {}, "labels": ["a", "b", "c"]})
    assert_error(refusal, 400, "bad_config", "3 labels")


def test_an_output_with_one_row_for_any_text_gives_classes(server):
    pooled = model(
        """(int64[N, L] input_ids) => (float[N, T, 3] logits) {
            x = Gather(table, input_ids)
            sums = ReduceSum(x, one)
            shape = Shape(sums)
            logits = Reshape(sums, shape)
        }""",
        table=np.eye(3, dtype=np.float32)[[0, 0, 0, 0, 0, 1, 0, 0, 0] * 12],
        one=[1],
    )
    send(server, "pooled", pooled, {"labels": TAGS}, True).raise_for_status()
    [result] = server.answer("pooled", b'{"text": "cat cat cat"}')["results"]
    assert result["classes"][0]["label"] == "B-PET"


def test_a_detector_is_checked_though_it_finds_nothing_in_its_trial(server):
    choosy = model(
        """(float[1, 3, 2, 2] images) => (float[1, B, 4] boxes, float[1, B, K] scores) {
            rows = Reshape(images, shape)
            highest = ReduceMax<axes = [0, 2], keepdims = 0>(rows)
            is_found = Greater(highest, bar)
            boxes = Compress<axis = 1>(rows, is_found)
            scores = Identity(boxes)
        }""",
        shape=[1, 3, 4],
        bar=np.float32(100),
    )
    refusal = send(server, "choosy", choosy, {"image": {}, "detect": {}, "labels": ["a"]})
    assert_error(refusal, 400, "bad_config", "4 classes")


def test_a_version_that_is_no_upload_serves_tensors_though_its_task_would_fail(tmp_path):
    config = NO_OPENCL | {"labels": TAGS[:2], "text": {"max_tokens": 8}}
    files = {"model.onnx": TAGGER, "tokenizer.json": tokenizer(), "duolane.json": config}
    write_files(tmp_path / "models/old/1", as_files(files))
    with running(tmp_path / "data", "--model-repository", "models") as server:
        assert server.answer("old", {"input_ids": [[5]]})["outputs"] == {"logits": [[[0, 20, 0]]]}


def test_labels_are_refused_with_a_tokenizer_that_has_more_tokens_than_the_model(server):
    files = {"model": TAGGER.SerializeToString(), "labels": "\n".join(TAGS).encode()}
    files["tokenizer"] = tokenizer([*WORDS, "zebra"])
    assert_error(server.post("/models/short", files=files), 400, "bad_config", "more tokens")
