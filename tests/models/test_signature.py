import pytest

from duolane.models.errors import TooLarge
from duolane.models.onnx_file import describe_model
from duolane.models.signature import MOST_FIELDS, read_signature
from tests.onnx_models import attention, model, small_resnet

ODD = model("(uint8[1, ?, 300] x, bool b, float16[] h, int64 w) => (string[N] s) { }", w=1)


@pytest.fixture
def signature(tmp_path):
    def signature(data):
        (file := tmp_path / "model.onnx").write_bytes(data)
        return read_signature(file)

    return signature


@pytest.mark.parametrize("graph", [attention(), small_resnet(), ODD], ids=["text", "image", "odd"])
def test_it_finds_what_onnx_finds(signature, graph):
    found, spec = signature(graph.SerializeToString()), describe_model(graph)
    assert (found.inputs, found.outputs) == (spec.inputs, spec.outputs)


def test_a_file_that_is_cut_short_or_is_no_model_has_none(signature):
    data = ODD.SerializeToString()
    end_of_graph = data.index(graph := ODD.graph.SerializeToString()) + len(graph)
    for other in (*(data[:end] for end in range(end_of_graph)), b"\xff" * 99, b"<html>"):
        assert signature(other) is None


def test_a_file_of_endless_small_fields_is_given_up_on(signature):
    with pytest.raises(TooLarge):
        signature(b"\x08\x01" * (MOST_FIELDS + 1))
