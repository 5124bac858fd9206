import json

import pytest

from duolane.models.config import parse_config
from duolane.models.errors import BadConfig

CONFIG = {"labels": ["żółw"], "max_batch": 8, "softmax": False, "text": {"normalize": True}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_from_windows_is_the_same_config(encoding):
    text = json.dumps(CONFIG | {"max_batch": 8.0}, indent=1, ensure_ascii=False) + "\n\n"
    assert parse_config(text.replace("\n", "\r\n").encode(encoding)).as_json() == CONFIG


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"max_batch": 1.5}', "'max_batch'.*1.5"),
        (b'{"labels": []}', "`labels` are empty"),
        (b'{"max_batch": true}', "'max_batch'.*true or false"),
        (b'{"image": {"mean": [0, true, 0]}}', "'image.mean'.*true or false"),
        (b'{"deadline_ms": 5, "deadline_ms": 50}', "'deadline_ms' twice"),
        (b'{"max_batch": 8,\n}', "comma"),
        (b'{\n// tuned\n"max_batch": 8}', "comments .*line 2"),
        (b"{'max_batch': 8}", "double quotes, found .'max_batch'"),
        (b'{"deadline_ms": 1e999}', "1e999"),
        (b'{"detect": {"iou": 0.5}}', "'detect.iou'.*overlap"),
        (b'{"text": {"pooling": "average"}}', "'text.pooling'.*'mean'"),
    ],
)
def test_a_config_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(BadConfig, match=cause):
        parse_config(text)


def test_a_change_inside_a_section_keeps_its_other_keys():
    base = parse_config(b'{"image": {"mean": 0.5, "std": 2}, "text": {"max_tokens": 384}}')
    change = b'{"image": {"fast_resize": true, "std": null}, "text": {"output": "pooled"}}'
    assert parse_config(change, base).as_json() == {
        "image": {"mean": 0.5, "fast_resize": True},
        "text": {"max_tokens": 384, "output": "pooled"},
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image": {"std": 0}}, "'image.std' must be above 0, not 0"),
        ({"image": {"std": [1, 0, 1]}}, "'image.std[1]' must be above 0, not 0"),
        ({"image": {"mean": "grey"}}, """'image.mean' must be a number or a list, not "grey\""""),
        ({"image": {"resize": [224]}}, "'image.resize' has too few entries"),
        ({"image": {"crop": 20_000}}, "'image.crop' must be 16,384 or less, not 20000"),
        ({"softmax": [None]}, "'softmax' must be true or false or 'auto', not [null]"),
        ({"text": 5}, "'text' must be an object, not 5"),
        ({"reshape": {"x": {}}}, "'reshape.x' needs `dims`"),
        ({"image": "vgg"}, "'image' is wrong: it takes an object or one of imagenet, yolo"),
    ],
)
def test_a_wrong_value_is_explained_in_plain_words(config, message):
    with pytest.raises(BadConfig) as refusal:
        parse_config(json.dumps(config).encode())
    assert str(refusal.value) == f"The config's {message}."
