"""Dense layers, added to the graph of a bare encoder."""

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save

from duolane.models.errors import BadConfig
from duolane.models.importers.local import import_path
from tests.live import running
from tests.texts import as_files, modules, tokenizer
from tests.uploads import push, with_external_data, write_files

RANDOM = np.random.default_rng(0)
TABLE, MATRIX, BIAS = (RANDOM.standard_normal(s, np.float32) for s in [(9, 4), (3, 4), 3])
DENSE = {"in_features": 4, "out_features": 3, "activation_function": "torch.nn.Tanh"}
ROWS = [[2, 4, 5, 7, 3], [2, 6, 3]]
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(axis=0),
    "mean": lambda x: x.mean(axis=0),
    "mean_sqrt_len_tokens": lambda x: x.sum(axis=0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, axis=0, weights=range(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


def encoder(opset=17):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : {opset}]>
        g (int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 4] last_hidden_state)
        {{ last_hidden_state = Gather(table, input_ids) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return model


def saved(folder, mode="mean", changes=None):
    files = {
        "onnx/model.onnx": encoder(),
        "tokenizer.json": tokenizer(),
        "2_Dense/config.json": DENSE,
        "2_Dense/model.safetensors": save({"linear.weight": MATRIX, "linear.bias": BIAS}),
    }
    files |= modules("Pooling", "Dense", "Normalize", pooling_mode=mode) | (changes or {})
    write_files(folder, as_files({name: file for name, file in files.items() if file}))
    return folder


def expected(mode):
    vectors = np.tanh([MATRIX @ POOLINGS[mode](TABLE[row]) + BIAS for row in ROWS])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embeddings(source):
    assert source.library.config()["text"]["output"] == "sentence_embedding"
    onnx.checker.check_model(source.model, full_check=True)
    ids = np.array([ROWS[0], [*ROWS[1], 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids)}
    return onnxruntime.InferenceSession(source.model).run(["sentence_embedding"], inputs)[0]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("mode", POOLINGS)
def test_each_pooling_leaves_out_the_padding(tmp_path, mode, opset):
    folder = saved(tmp_path / "m", mode, {"onnx/model.onnx": encoder(opset)})
    actual = embeddings(import_path(folder, "m", tmp_path))
    np.testing.assert_allclose(actual, expected(mode), atol=1e-6)


def test_several_poolings_are_joined_in_the_librarys_order(tmp_path):
    flags = modules("Pooling", pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True)
    actual = embeddings(import_path(saved(tmp_path / "m", changes=flags), "m", tmp_path))
    joined = [np.concatenate([TABLE[row].max(axis=0), TABLE[row].mean(axis=0)]) for row in ROWS]
    np.testing.assert_allclose(actual, joined, atol=1e-6)


UNFOLLOWED = {
    "never opens pickled": {"2_Dense/model.safetensors": None, "2_Dense/pytorch_model.bin": b"."},
    "is damaged": {"2_Dense/model.safetensors": b"cut short"},
    r"should be \[3, 4\], but it is \[4, 3\]": {
        "2_Dense/model.safetensors": save({"linear.weight": MATRIX.T.copy()})
    },
    "linear.bias .* is missing": {"2_Dense/model.safetensors": save({"linear.weight": MATRIX})},
    "activation 'os.abort'": {"2_Dense/config.json": DENSE | {"activation_function": "os.abort"}},
    "works on 'scores'": {"2_Dense/config.json": DENSE | {"module_output_name": "scores"}},
    "needs opset 11": {"onnx/model.onnx": encoder(10)},
}


@pytest.mark.parametrize("cause", UNFOLLOWED)
def test_a_layer_that_cannot_be_added_is_named_and_can_be_done_without(tmp_path, cause):
    library = import_path(saved(tmp_path / "m", changes=UNFOLLOWED[cause]), "m", tmp_path).library
    with pytest.raises(BadConfig, match=cause):
        library.config()
    assert library.with_overrides({"text": {"pooling": "cls"}}).config()["text"]["pooling"] == "cls"


def test_a_pushed_encoder_with_external_data_is_served_with_its_layers_and_packed(tmp_path):
    model, weights = with_external_data(encoder())
    files = {"onnx/model.onnx": model, "onnx/weights.bin": weights}
    files["duolane.json"] = {"backends": {"latency": "opencl"}}  # too small to gain by it
    with running(tmp_path / "data") as server:
        done = push(server.url, "m", saved(tmp_path / "m", "lasttoken", files))
        assert "Added its pooling" in done.stderr and done.returncode == 0, done.stderr
        answer = server.post("/models/m/predict", json={"text": ["the cat sat", "dog"]}).json()
        lane = server.get("/models/m").json()["lanes"]["latency"]
    actual = [result["embedding"] for result in answer["results"]]
    np.testing.assert_allclose(actual, expected("lasttoken"), atol=1e-5)
    assert lane["backend"] == "opencl" and lane["max_tokens"] and not lane["unpacked_reason"], lane
