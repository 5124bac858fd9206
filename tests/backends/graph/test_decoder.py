import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from duolane.backends.graph.decoder.reader import read_decoder
from duolane.models.errors import UnsupportedModel
from tests.backends.generating import CONTEXT, decoder_file, genai_file


@pytest.mark.parametrize(
    ("written", "read"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_new", "tanh_gelu"), ("relu", "relu")],
)
def test_an_activation_is_known_with_and_without_a_gate(tmp_path, written, read):
    for family, setting in (("llama", "hidden_act"), ("gpt2", "activation_function")):
        decoder = read_decoder(decoder_file(tmp_path, family, **{setting: written}), CONTEXT)
        assert {(mlp.activation, bool(mlp.gate)) for _, mlp in decoder.layers} == {
            (read, family == "llama")
        }


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("int8", [True, False])
def test_a_tied_embedding_is_the_head_itself(tmp_path, tied, int8):
    decoder = read_decoder(decoder_file(tmp_path, "qwen2", tied=tied, int8=int8), 100)
    assert (decoder.embedding is decoder.head) == tied
    assert (decoder.heads, decoder.kv_heads, decoder.rotary.shape) == (4, 2, (100, 2, 8))


def test_a_window_is_refused_only_if_the_context_is_longer(tmp_path):
    model = onnx.load(path := decoder_file(tmp_path))
    [(index, earlier)] = [
        (i, n) for i, n in enumerate(model.graph.node) if n.op_type == "LessOrEqual"
    ]
    (keys, queries), seen = earlier.input, earlier.output[0]
    earlier.output[0] = "earlier"
    model.graph.initializer.append(numpy_helper.from_array(np.array(100), "window"))
    for node in (
        helper.make_node("And", ["earlier", "near"], [seen]),
        helper.make_node("Less", ["distance", "window"], ["near"]),
        helper.make_node("Sub", [queries, keys], ["distance"]),
    ):
        model.graph.node.insert(index + 1, node)
    onnx.save(model, path)
    for file in (path, genai_file(tmp_path / "genai.onnx", local_window_size=100)):
        read_decoder(file, 100)
        with pytest.raises(UnsupportedModel, match="sliding window"):
            read_decoder(file, 101)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Sigmoid", "Tanh", "its activation is none of"),
        ("Softmax", "Hardmax", "it has Hardmax where attention's softmax should be"),
        ("ReduceMean", "ReduceMax", "it has ReduceMax where a norm's mean should be"),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, old, new, reason):
    model = onnx.load(path := decoder_file(tmp_path))
    next(node for node in model.graph.node if node.op_type == old).op_type = new
    onnx.save(model, path)
    with pytest.raises(UnsupportedModel, match=reason):
        read_decoder(path, CONTEXT)


def test_a_context_past_the_models_positions_is_refused(tmp_path):
    for file in (decoder_file(tmp_path, "gpt2"), genai_file(tmp_path / "genai.onnx")):
        with pytest.raises(UnsupportedModel, match=str(CONTEXT + 1)):
            read_decoder(file, CONTEXT + 1)
