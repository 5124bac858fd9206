"""What each of Triton's settings becomes, from the text format and from JSON."""

from typing import get_args

import pytest
from google.protobuf import json_format, text_format
from pydantic import BaseModel
from tritonclient.grpc.model_config_pb2 import ModelConfig

from duolane.models.errors import BadConfig
from duolane.models.importers.pbtxt import CONFIG_MESSAGE, parse_pbtxt
from duolane.models.importers.triton import TritonModelConfig, read_triton_config

TIMEOUT = "default_timeout_microseconds: 2500"


def as_text(pbtxt):
    return parse_pbtxt(pbtxt.encode())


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


TUNED = """
name: "net"  # it's [tuned
max_batch_size: 8
instance_group  # one for each GPU
[
  { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] rate_limiter { resources [ { name: "R" count: 4 } ] } }
]
optimization { graph: { level: -1 } execution_accelerators {
  gpu_execution_accelerator [ { name : "tensorrt" parameters { key: "mode" value: "FP16" } } ]
} }
model_warmup [{ name: "w" inputs { key: "x" value: { dims: [3] zero_data: True } } }]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
response_cache { enable: true }
parameters [ { key: "someKey [a,]" value: { string_value: 'b [ # "c' } } ]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_only_tunes_triton_is_passed_over(encoding):
    config = read_triton_config(parse_pbtxt(TUNED.replace("\n", "\r\n").encode(encoding)))
    assert config == read_triton_config(as_json(TUNED))
    assert config.settings() == {"max_batch": 8, "parameters": {"someKey [a,]": 'b [ # "c'}}


@pytest.mark.parametrize(
    "pbtxt",
    [
        'max_batch_size: 2 of_a_later_triton [ { list [ 1.5, -2 ] }, ] output { name: "y" }',
        'max_batch_size: 2 output [ { name: "y" dims [ 2, ] }, # the only one\n ]',
        "maxBatchSize: 2",
    ],
)
def test_a_looser_spelling_than_tritons_is_read_too(pbtxt):
    assert read_triton_config(as_text(pbtxt)).settings() == {"max_batch": 2}


def test_an_ensembles_step_that_reads_what_nothing_gives_is_named():
    pbtxt = 'ensemble_scheduling { step [ { model_name: "a" input_map { key: "x" value: "y" } } ] }'
    with pytest.raises(BadConfig, match="Step 'a' needs 'y'"):
        read_triton_config(as_text(pbtxt))


def test_a_number_too_large_for_its_field_is_refused():
    with pytest.raises(BadConfig, match="99999999999"):
        as_text("dynamic_batching { default_queue_policy { timeout_action: 99999999999 } }")


def test_a_mistake_is_named_with_its_line():
    with pytest.raises(BadConfig, match=r"cannot be read: 3:.*max_batch_size"):
        as_text("instance_group\n[ {} ]\nmax_batch_size: many")


def test_the_proto_has_each_field_that_is_read_under_tritons_name():
    """The text format would silently skip one that it lacks."""

    def inner(field):
        kind = field.message_type
        return inner(kind.fields_by_name["value"]) if kind.GetOptions().map_entry else kind

    def compare(model, ours, tritons):
        assert set(model.model_fields) == set(ours.fields_by_name)
        for name, field in model.model_fields.items():
            theirs = [each.fields_by_name[name] for each in tritons if name in each.fields_by_name]
            assert {each.is_repeated for each in theirs} == {ours.fields_by_name[name].is_repeated}
            for kind in get_args(field.annotation) or [field.annotation]:
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    # One message of ours stands for both an input and an output.
                    names = ("input", "output") if name in ("input", "output") else (name,)
                    others = [inner(each.fields_by_name[n]) for each in tritons for n in names]
                    compare(kind, inner(ours.fields_by_name[name]), others)

    compare(TritonModelConfig, CONFIG_MESSAGE.DESCRIPTOR, [ModelConfig.DESCRIPTOR])
