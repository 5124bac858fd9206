from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput
from duolane.models.onnx_file import describe_model
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.media import Options
from duolane.models.processing.synthetic import guess_shapes
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.quantize.report import Floor
from duolane.models.quantize.samples import SampleFinder
from duolane.server.build.jobs.batch_proof import prove_batching, prove_padding
from duolane.server.build.jobs.lengths import find_sequences
from duolane.server.build.jobs.quantize import int8_model, quantize
from duolane.server.build.jobs.sampling import made_up
from tests.onnx_models import model, normal, npz, reference
from tests.quantizing import MEAN, VOCABULARY, texts, tiny_encoder
from tests.texts import tokenizer

LINES = "\n".join(texts(32)).encode()
IDS = np.random.default_rng(0).integers(4, len(VOCABULARY), (16, 12))


@pytest.fixture
def interpreter(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer(VOCABULARY))
    words = Tokenizer(tmp_path / "tokenizer.json")
    return lambda original, keys: Interpreter(
        ModelConfig(**keys), describe_model(original), 1, words
    )


@pytest.fixture
def made(tmp_path, interpreter):
    def make(original, keys=MEAN, data=LINES, precision="int8", **floor):
        (tmp_path / "sent").write_bytes(data)
        finder = SampleFinder(
            describe_model(original), interpreter(original, keys), tmp_path, 1 << 20
        )
        samples = finder.find([("sent", tmp_path / "sent")])
        config = ModelConfig(**keys)
        result = quantize(original, config, samples, precision, Floor(**floor), tmp_path, 1)
        onnx.checker.check_model(result.model, full_check=True)
        return result.model, result.report

    return make


def count_ops(variant):
    return Counter(node.op_type for node in variant.graph.node)


@pytest.mark.parametrize(("opset", "shape"), [(13, "N, L"), (18, "N, L"), (17, "1, 24")])
def test_every_dense_layer_of_an_encoder_is_scaled_per_token(made, opset, shape):
    original = tiny_encoder(shape)
    original.opset_import[0].version = opset
    variant, report = made(original)
    assert (report.layers, report.float_layers, report.worst_layers) == (5, [], [])
    assert (report.min_cosine, report.max_error, report.min_agreement) == (0.99, None, None)
    assert 0.999 < report.cosine < 1
    assert min(report.error_by_method.values()) == pytest.approx(1 - report.cosine, rel=1e-3)
    assert count_ops(variant)["QuantizeLinear"] == 3  # query, key and value share theirs

    makers = {node.output[0]: node for node in variant.graph.node}
    constants = {each.name: numpy_helper.to_array(each) for each in variant.graph.initializer}

    def ops_before(name):
        return [makers[name].op_type, *ops_before(makers[name].input[0])] if name in makers else []

    product, step = makers["query"].input
    levels = ["MatMul", "DequantizeLinear", "QuantizeLinear", "Div", "Mul", "Gather"]
    assert ops_before(product) == levels
    assert ops_before(step) == ["Max", "Mul", "ReduceMax", "Abs", "Mul", "Gather"]
    weights = constants[makers[makers[product].input[1]].input[0]]
    assert weights.dtype == np.int8 and set(np.abs(weights).max(axis=0)) == {63}


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ("N, L", {"pooling": "cls", "normalize": True, "dimensions": 4}),
        ("N, L", {"pooling": "mean", "prompt": "the cat sat " * 4, "pool_prompt": False}),
        ("1, 64", {"pooling": "last"}),
    ],
)
def test_the_cosine_is_that_of_the_embeddings_that_the_config_asks_for(
    made, interpreter, shape, text
):
    original = tiny_encoder(shape)
    variant, report = made(original, {"text": text})
    reads, cosines = interpreter(original, {"text": text}), []
    for item in map(reads.texts.read, texts(32)[1::2]):
        runs = (reference(each, item.inputs) for each in (original, variant))
        results = (reads.task.result(item, run, Options()) for run in runs)
        want, got = (result["embedding"].astype(float) for result in results)
        cosines.append(want @ got / np.linalg.norm(want) / np.linalg.norm(got))
    assert 1 - report.cosine == pytest.approx(1 - np.mean(cosines), rel=0.01)


def test_padding_in_samples_of_token_ids_changes_neither_the_variant_nor_its_cosine(made):
    plain = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
    padded = {name: np.pad(x, ((0, 0), (0, 20))) for name, x in plain.items()}
    first, second = (made(tiny_encoder(), data=npz(**each))[1] for each in (plain, padded))
    assert second.error_by_method == pytest.approx(first.error_by_method, rel=0.02)


def test_texts_may_share_a_batch_and_be_padded(made):
    variant, _ = made(tiny_encoder())
    spec = describe_model(variant)
    runner = SessionRunner(open_session(variant.SerializeToString(), 1))
    sampler = made_up(spec, runner, guess_shapes(spec, {}))
    assert prove_batching(spec, runner, sampler).enabled
    assert prove_padding(spec, runner, sampler, find_sequences(spec, runner, sampler(0), 0).packing)


def test_smoothing_keeps_a_loud_channel_from_drowning_the_others(made):
    assert made(tiny_encoder(loudness=1000))[1].cosine > 0.999


def test_the_layer_that_costs_most_cosine_stays_in_float(made):
    # Two huge weights that cancel, since they read equal channels, take all of the levels.
    up, down = normal(32, 64, seed=3) / 6, normal(64, 32, seed=4) / 8
    up[:, 1], down[0], down[1] = up[:, 0], 1e4, -1e4
    original = tiny_encoder(wu=up, wd=down)
    assert made(original, min_cosine=0)[1].cosine < 0.99
    variant, report = made(original)
    assert report.float_layers == ["down"] and report.meets_floor
    assert report.worst_layers[0].name == "down" and count_ops(variant)["QuantizeLinear"] == 2


def lookup(body, width, **weights):
    return model(
        f"(int64[N, L] ids) => (float[{width}] y) {{ x = Gather(table, ids) {body} }}", **weights
    )


def test_the_bias_makes_up_for_the_error_that_all_tokens_share():
    weights = {"table": 1 + normal(64, 256) / 100, "w": normal(256, 16, seed=1)}
    biased = lookup("z = MatMul(x, w) y = Add(z, b)", "N, L, 16", b=normal(16) / 100, **weights)
    errors = []
    for original in (biased, lookup("y = MatMul(x, w)", "N, L, 16", **weights)):
        variant = int8_model(original, [{"ids": row[None]} for row in IDS])
        want, got = (reference(each, {"ids": IDS})["y"] for each in (original, variant))
        errors.append(np.linalg.norm((got - want).mean(axis=(0, 1))))
    assert errors[0] < errors[1] / 4


def test_a_token_of_zeros_and_weights_of_zeros_stay_zero():
    table, w = normal(64, 8), normal(8, 4)
    table[0] = table[:, 1] = w[2] = w[:, 3] = 0
    original = lookup("y = MatMul(x, w)", "N, L, 4", table=table, w=w)
    variant = int8_model(original, [{"ids": row[None]} for row in IDS])
    y = reference(variant, {"ids": np.array([[0, 5]])})["y"][0]
    assert not y[0].any() and y[1, 3] == 0
    np.testing.assert_allclose(y[1], table[5] @ w, atol=0.1)


@pytest.mark.parametrize(("dense", "scaled"), [("MatMul(x, w)", 1), ("Tanh(x)", 0)])
def test_a_head_is_quantized_only_if_there_is_no_other_layer(made, dense, scaled):
    body = f"z = {dense} pooled = ReduceMean<axes = [1], keepdims = 0>(z) y = Gemm(pooled, head)"
    original = lookup(body, "N, 3", table=normal(64, 8), w=normal(8, 8), head=normal(8, 3))
    variant, report = made(original, {"labels": list("abc")})
    assert (report.layers, report.cosine, report.min_agreement) == (1, None, 0.9)
    assert (count_ops(variant)["ReduceMax"], count_ops(variant)["QuantizeLinear"]) == (scaled, 1)


def test_the_products_around_a_fused_attention_are_quantized(made):
    body = """seen = com.microsoft.Attention<num_heads = 2>(x, qkv, b) y = MatMul(seen, w)"""
    weights = {"qkv": normal(8, 24) / 3, "b": normal(24), "w": normal(8, 8)}
    original = lookup(body, "N, L, 8", table=normal(64, 8), **weights)
    original.opset_import.add(domain="com.microsoft", version=1)
    variant, report = made(original)
    assert (report.layers, report.meets_floor, count_ops(variant)["Attention"]) == (1, True, 1)


def test_fp16_reports_a_cosine_too(made):
    report = made(tiny_encoder(), precision="fp16")[1]
    assert report.cosine > 0.9999 and report.min_cosine == 0.99


def test_a_floor_that_does_not_suit_the_model_names_one_that_does(made):
    with pytest.raises(BadInput, match=r"Set text\.pooling"):
        made(tiny_encoder(), {}, min_cosine=0.9)
    with pytest.raises(BadInput, match="Set min_cosine instead"):
        made(tiny_encoder(), min_agreement=0.9)
