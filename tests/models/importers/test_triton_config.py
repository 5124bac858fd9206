"""What each of Triton's settings becomes, from the text format and from JSON."""

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from duolane.models.errors import BadConfig
from duolane.models.importers.pbtxt import parse_pbtxt
from duolane.models.importers.triton import REPEATED, read_triton_config

TIMEOUT = "default_timeout_microseconds: 2500"


def as_text(pbtxt):
    return parse_pbtxt(pbtxt.encode(), REPEATED)


def as_json(pbtxt):
    return json_format.MessageToDict(text_format.Parse(pbtxt, ModelConfig()))


@pytest.mark.parametrize("form", [as_text, as_json])
@pytest.mark.parametrize(
    ("pbtxt", "settings"),
    [
        (f"dynamic_batching {{ default_queue_policy {{ {TIMEOUT} }} }}", {"queue_timeout_ms": 2.5}),
        (f"dynamic_batching {{ default_queue_policy {{ {TIMEOUT} timeout_action: DELAY }} }}", {}),
        (
            "dynamic_batching { default_priority_level: 2 priority_queue_policy "
            f"[{{ key: 1 value {{}} }}, {{ key: 2 value {{ {TIMEOUT} }} }}] }}",
            {"queue_timeout_ms_by_priority": {"0": 2.5, "1": 0, "2": 2.5}},
        ),
        (
            'max_batch_size: 2 input { name: "x" dims: [-1, 6] reshape { shape: [-1, 2, 3] } }',
            {"max_batch": 2, "reshape": {"x": {"dims": [-1, -1, 6], "shape": [-1, -1, 2, 3]}}},
        ),
        (
            'input { name: "x" dims: -1 reshape { shape: [1, -1] } }',
            {"batching": False, "reshape": {"x": {"dims": [-1], "shape": [1, -1]}}},
        ),
        ('output { name: "y" dims: 1 }', {"reshape": {"y": {"dims": [1]}}}),
        ('input { name: "x" dims: 2 } output { name: "y" dims: 2 }', {"outputs": ["y"]}),
        (
            'parameters { key: "k" value { string_value: "a\u2028b \\"c\\"" } }',
            {"parameters": {"k": 'a\u2028b "c"'}},
        ),
    ],
)
def test_a_setting_carries_over(form, pbtxt, settings):
    assert read_triton_config(form(pbtxt)).settings() == settings


@pytest.mark.parametrize("form", [as_text, as_json])
@pytest.mark.parametrize(
    ("pbtxt", "mention"),
    [
        ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ('batch_input { target_name: "n" }', "batch_input"),
        ('batch_output { target_name: "n" }', "batch_output"),
        ('model_repository_agents { agents { name: "checksum" } }', "model_repository_agents"),
        ('input { name: "x" dims: [-1, 2] reshape { shape: [2, -1] } }', "reshape.x"),
    ],
)
def test_a_setting_that_would_change_answers_is_refused_by_name(form, pbtxt, mention):
    with pytest.raises(BadConfig, match=mention):
        read_triton_config(form(pbtxt))


@pytest.mark.parametrize(
    "document",
    [
        {"parameters": {"k": {"string_value": "\ud800"}}},
        {"input": [{"dims": [10**30], "reshape": {}}]},
    ],
)
def test_a_value_that_could_not_be_stored_is_refused(document):
    with pytest.raises(BadConfig):
        read_triton_config(document)
