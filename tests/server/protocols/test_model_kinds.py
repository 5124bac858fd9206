"""What exporters write besides float tensors with a batch axis."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from duolane.models.onnx_file import describe_model
from duolane.models.processing.synthetic import guess_shapes, synthesise
from tests.live import NO_OPENCL
from tests.onnx_models import model, npz, reference

REAL_MODELS = Path(__file__).parents[4] / "shared" / "data" / "models"


def outputs(server, name, inputs):
    """The same from both lanes."""
    first, second = (server.answer(name, inputs, mode=m) for m in ("latency", "throughput"))
    assert first["outputs"] == second["outputs"]
    return first["outputs"]


def test_a_zipmap_gives_an_object_for_each_row_and_a_sequence_a_list(server):
    classifier = model(
        """(float[N, 2] x) => (seq(map(string, float)) named, seq(map(int64, float)) numbered,
                               seq(float[N, 1]) columns) {
            named = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "sí"]>(x)
            numbered = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x)
            columns = SplitToSequence<axis = 1>(x)
        }"""
    )
    for output in classifier.graph.output[:2]:  # the parser gives the values a rank, exporters none
        output.type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    assert not server.upload("zipmap", classifier)["batching"]["enabled"]
    assert outputs(server, "zipmap", {"x": [[0.25, 0.75], [1, 0]]}) == {
        "named": [{"no": 0.25, "sí": 0.75}, {"no": 1, "sí": 0}],
        "numbered": [{"3": 0.25, "7": 0.75}, {"3": 1, "7": 0}],
        "columns": [[[0.25], [1]], [[0.75], [0]]],
    }
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 0]}]}
    named = server.post("/v2/models/zipmap/infer", json=request).json()["outputs"][0]
    assert (named["datatype"], json.loads(named["data"][0])) == ("BYTES", {"no": 1, "sí": 0})


def test_strings_go_in_and_come_out(server):
    translator = model(
        """(string[N] word) => (string[N] same, string[N] other) {
            same = Identity(word)
            other = ai.onnx.ml.LabelEncoder<
                keys_strings = ["cat"], values_strings = ["猫"], default_string = ""
            >(word)
        }"""
    )
    server.upload("strings", translator, NO_OPENCL)
    words = ["cat", "", 'a "é"\n']
    assert outputs(server, "strings", {"word": words}) == {"same": words, "other": ["猫", "", ""]}


def test_halves_scalars_and_empty_results_keep_their_shapes(server):
    odd = model(
        """(float16[N] x, float limit) => (float16[M] kept, int64 count) {
            wide = Cast<to = 1>(x)
            above = Greater(wide, limit)
            kept = Compress(x, above)
            count = Size(kept)
        }"""
    )
    inputs = server.upload("odd", odd)["inputs"]
    assert [(x["datatype"], x["shape"]) for x in inputs] == [("FP16", [-1]), ("FP32", [])]
    assert outputs(server, "odd", {"x": [0.5, 2.5], "limit": 1}) == {"kept": [2.5], "count": 1}
    assert outputs(server, "odd", {"x": [0.5, 2.5], "limit": 9}) == {"kept": [], "count": 0}
    assert outputs(server, "odd", {"x": [], "limit": 0}) == {"kept": [], "count": 0}


def test_weights_that_an_old_exporter_lists_as_inputs_are_not_asked_for(server):
    old = model("(float[N, 2] x, float[2] k) => (float[N, 2] y) { y = Mul(x, k) }")
    old.graph.initializer.append(helper.make_tensor("k", onnx.TensorProto.FLOAT, [2], [2, 3]))
    old.ir_version, old.opset_import[0].version = 3, 8
    del old.opset_import[1]
    described = server.upload("old", old, {"backends": {"latency": "opencl"}})
    assert [tensor["name"] for tensor in described["inputs"]] == ["x"]
    assert outputs(server, "old", {"x": [[1, 1]]}) == {"y": [[2, 3]]}


@pytest.mark.parametrize(
    "file",
    sorted(REAL_MODELS.rglob("*.onnx"))
    or [pytest.param(None, marks=pytest.mark.skip(reason="shared/data/models is absent"))],
    ids=lambda file: file and file.stem,
)
def test_a_real_model_answers_as_onnx_runtime_does(server, file):
    real = onnx.load(file)
    spec = describe_model(real)
    inputs = synthesise(spec, next(guess_shapes(spec, {})), (1, 100), seed=5)
    server.upload(file.stem, real, NO_OPENCL)
    answer = outputs(server, file.stem, npz(**inputs))
    for name, expected in reference(real, inputs).items():
        if isinstance(expected, list):
            assert answer[name] == [
                pytest.approx({str(k): v for k, v in row.items()}) for row in expected
            ]
        else:
            tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(answer[name], expected, rtol=tolerance, atol=1e-6)
    server.delete(f"/models/{file.stem}")


def test_an_output_that_declares_no_type_gets_the_one_that_it_has(server):
    untyped = model("(float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }")
    untyped.graph.output[0].ClearField("type")
    assert server.upload("untyped", untyped, NO_OPENCL)["outputs"][0]["datatype"] == "FP32"
    assert server.answer("untyped", {"x": [[1, 2, 3]]})["outputs"] == {"y": [[-1, -2, -3]]}
