from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput, BadModel
from duolane.models.onnx_file import describe_model
from duolane.models.quantize.report import Floor
from duolane.models.quantize.samples import NamedSample
from duolane.models.quantize.weights import round_in_balance
from duolane.server.build.jobs.quantize import int8_model, quantize
from duolane.server.build.jobs.quantize.search import fewest
from tests.onnx_models import attention, mlp, model, normal, reference, scale
from tests.quantizing import SIDE, rows, tiny_resnet, with_a_fragile_layer


@pytest.fixture
def made(tmp_path):
    def make(original, samples, precision="int8", tell=lambda progress: None, keys=None, **floor):
        named = [NamedSample(f"Sample {i}", partial(dict, x)) for i, x in enumerate(samples)]
        arguments = ModelConfig(**keys or {}), named, precision, Floor(**floor), tmp_path, 1, tell
        result = quantize(original, *arguments)
        onnx.checker.check_model(result.model, full_check=True)
        return result.model, result.report

    return make


def error(variant, original, samples):
    """Of the worst output, worked out apart from the report's."""
    runs = [[reference(each, inputs) for inputs in samples] for each in (original, variant)]
    pairs = ([np.stack([run[name] for run in each]) for each in runs] for name in runs[0][0])
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)


def constants(variant):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in variant.graph.initializer}


def test_a_resnet_becomes_standard_qdq_that_onnx_runtime_runs_in_integers(made, tmp_path):
    original, samples, steps = tiny_resnet(), rows(16, 3, SIDE, SIDE, name="input"), []
    variant, report = made(original, samples, tell=steps.append)

    assert {node.domain for node in variant.graph.node} == {""}
    assert (variant.graph.input, variant.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    assert report.output_error == pytest.approx(error(variant, original, samples[1::2]), rel=0.01)
    assert report.output_error == min(report.error_by_method.values()) < 0.03
    assert report.error_by_method.keys() == {"minmax", "percentile", "kl"}
    assert (report.layers, report.float_layers, report.meets_floor) == (7, [], True)
    assert report.size_bytes == len(variant.SerializeToString()) < report.original_size_bytes / 2
    shares = [step.share for step in steps]
    assert shares == sorted(shares) and shares[0] == 0 and 0.8 < shares[-1] <= 1

    weights = [x for x in constants(variant).values() if x.dtype == np.int8 and x.ndim > 1]
    assert len(weights) == 7
    for x in weights:  # each channel fills the 7 bits
        assert set(np.abs(x).reshape(len(x), -1).max(axis=1)) <= {62, 63}

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(variant.SerializeToString(), options, ["CPUExecutionProvider"])
    ops = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"]) == (6, 2, 1)
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 0)


def test_the_layer_that_hurts_most_stays_in_float_and_no_other(made):
    original, samples = with_a_fragile_layer(), rows(64, 32)
    _, careless = made(original, samples, max_error=10)
    assert careless.float_layers == [] and careless.output_error > 0.2

    variant, report = made(original, samples, max_error=0.1)
    assert report.float_layers == ["fragile"] and report.meets_floor
    assert error(variant, original, samples[1::2]) < 0.1
    worst = report.worst_layers[0]
    assert (worst.name, worst.op, worst.in_float) == ("fragile", "MatMul", True)


def test_a_stated_agreement_is_reached(made):
    original, samples = with_a_fragile_layer(), rows(200, 32)
    assert made(original, samples, min_agreement=0)[1].top1_agreement < 0.97
    report = made(original, samples, min_agreement=0.97)[1]
    assert report.top1_agreement >= 0.97 and "fragile" in report.float_layers


def test_a_floor_that_cannot_be_reached_is_reported(made):
    report = made(mlp(8, 8, 8), rows(8, 8), max_error=0)[1]
    assert (report.meets_floor, report.suits_auto, report.float_layers) == (False, False, [])
    assert "under the accuracy floor" in report.warnings[0]


def test_ranges_are_not_taken_from_the_samples_that_judge_them(made):
    samples = rows(16, 8)
    louder = [{"x": x["x"] * (10 if i % 2 else 1)} for i, x in enumerate(samples)]
    assert made(mlp(8, 8), samples)[1].output_error < 0.2 < made(mlp(8, 8), louder)[1].output_error


@pytest.mark.parametrize(
    ("lead", "floor"), [(0, (0.9, 0.25)), (100, (None, 0.05))], ids=["classes", "a regression"]
)
def test_agreement_alone_is_never_the_default_floor(made, lead, floor):
    original = model(
        "(float[1, 3, 2, 2] x) => (float[1, 4] y) { flat = Flatten(x) y = Gemm(flat, w, b) }",
        w=normal(12, 4),
        b=np.float32([lead, 0, 0, 0]),
    )
    louder = [{"x": x["x"] * (5 if i % 2 else 1)} for i, x in enumerate(rows(16, 3, 2, 2))]
    report = made(original, louder)[1]
    assert (report.min_agreement, report.max_error, report.meets_floor) == (*floor, False)


def test_a_clip_that_no_sample_reaches_still_clips():
    original = model(
        "(float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { a = Conv(x, w) y = Clip(a, low, high) }",
        w=np.ones((1, 1, 1, 1), np.float32),
        low=np.float32(0),
        high=np.float32(6),
    )
    variant = int8_model(original, [{"x": -abs(x["x"])} for x in rows(8, 1, 2, 2)])
    found = constants(variant)
    assert found["y/int8.zero"] == 0 and found["y/int8.scale"] * 255 == pytest.approx(6)


GRAPHS = {
    "a Relu's result joins negative values": """
        a = Conv(x, w) b = Relu(a) c = Conv(x, v) d = Concat<axis = 1>(b, c) y = Conv(d, wide)""",
    "a Clip": "a = Conv(x, w) b = Clip(a, zero, one) y = Conv(b, v)",
    "a Clip that leaves 0 out": "a = Conv(x, w) b = Clip(a, one) y = Conv(b, v)",
    "a Relu whose input is read again": "a = Conv(x, w) b = Relu(a) c = Add(a, b) y = Conv(c, v)",
    "shared weights and bias": "a = Conv(x, w, bias) y = Conv(a, w, bias)",
    "groups": "a = Conv<group = 2, pads = [1, 1, 1, 1]>(x, halves, bias) y = Conv(a, w)",
    "a channel that is only its bias": "a = Conv(x, dead, bias) y = Conv(a, v)",
    "a float operator between layers": "a = Conv(x, w) b = Tanh(a) c = Sum(b, x) y = Conv(c, v)",
    "a tensor added to itself": "a = Conv(x, w) b = Add(a, a) y = Conv(b, v)",
    "a product of rank 4": "a = MatMul(x, square) b = Relu(a) y = MatMul(b, square)",
    "a subgraph reads a layer": """
        a = Conv(x, w) top = ReduceMax<keepdims = 0>(x) positive = Greater(top, zero)
        y = If(positive) <then_branch = t () => (float[N, 4, 6, 6] p) { p = Neg(a) },
                          else_branch = e () => (float[N, 4, 6, 6] q) { q = Abs(a) }>""",
}


@pytest.mark.parametrize("body", GRAPHS.values(), ids=GRAPHS)
def test_a_variant_computes_what_its_original_does(body):
    w = normal(4, 4, 1, 1)
    original = model(
        f"(float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) {{ {body} }}",
        w=w,
        v=normal(4, 4, 1, 1, seed=1),
        wide=normal(4, 8, 1, 1, seed=2),
        halves=normal(4, 2, 3, 3, seed=3),
        dead=w * np.float32([1e-12, 0, 1, 1]).reshape(4, 1, 1, 1),
        square=normal(6, 6, seed=4),
        bias=np.float32([3, -2, 1, 0]),
        zero=np.float32(0),
        one=np.float32(1),
    )
    samples = rows(24, 4, 6, 6)
    variant = int8_model(original, samples)
    onnx.checker.check_model(variant, full_check=True)
    assert 0 < error(variant, original, samples[::2]) < 0.04


def test_an_old_export_with_its_weights_among_the_inputs_is_quantized(made):
    original = model(
        "(float[1, 8] x, float[8, 4] w, float[4] b) => (float[1, 4] y) { y = Gemm(x, w, b) }",
        w=normal(8, 4),
        b=normal(4),
    )
    original.ir_version, original.opset_import[0].version = 3, 9
    variant, report = made(original, rows(64, 8))
    assert [value.name for value in variant.graph.input] == ["x"]
    assert report.output_error < 0.1


def test_the_bias_makes_up_for_what_rounding_adds_on_average():
    w, b = normal(256, 16), np.zeros(16, np.float32)
    original = model("(float[N, 256] x) => (float[N, 16] y) { y = Gemm(x, w, b) }", w=w, b=b)
    samples = [{"x": 1 + x["x"] / 100} for x in rows(16, 256)]
    steps = np.abs(w).max(axis=0) / 63
    drift = np.linalg.norm((np.rint(w / steps) * steps - w).sum(axis=0))
    uncorrected = drift / np.linalg.norm(w.sum(axis=0))
    assert error(int8_model(original, samples), original, samples[::2]) < uncorrected / 4


def test_a_kernels_rounding_errors_cancel():
    exact = normal(50, 50, 9) * 10
    errors = round_in_balance(exact) - exact
    assert np.abs(errors.sum(axis=-1)).max() <= 0.5001 and np.abs(errors).max() < 1


@given(st.integers(0, 70), st.integers(0, 60))
def test_the_search_finds_the_fewest(needed, most):
    assert fewest(lambda count: count >= needed, most) == (needed if needed <= most else None)


def test_fp16_halves_the_weights_and_keeps_the_types_of_inputs_and_outputs(made):
    original, samples = tiny_resnet(), rows(8, 3, SIDE, SIDE, name="input")
    variant, report = made(original, samples, "fp16")
    assert {x.dtype.name for x in constants(variant).values()} == {"float16"}
    assert (variant.graph.input, variant.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    assert 0 < report.output_error < 0.005


def test_fp16_leaves_in_float_what_would_overflow(made):
    original = model(
        """(float[N, 8] x) => (float[N, 8] y) {
            a = MatMul(x, plain) b = Tanh(a) huge = MatMul(b, up) c = Abs(huge) y = MatMul(c, down)
        }""",
        plain=normal(8, 8),
        up=normal(8, 8, seed=1) * 1e5,
        down=normal(8, 8, seed=2) / 1e5,
    )
    variant, report = made(original, rows(8, 8), "fp16")
    assert report.float_layers == ["huge", "y"] and report.output_error < 0.005
    # ONNX Runtime drops casts that undo each other, so its result alone proves nothing.
    inputs = rows(1, 8)[0]
    literal = onnx.reference.ReferenceEvaluator(variant).run(None, inputs)[0]
    np.testing.assert_allclose(literal, reference(original, inputs)["y"], atol=0.1)


@pytest.mark.parametrize("original", [scale(2), attention()])
def test_a_model_without_layers_has_nothing_to_quantize(made, original):
    with pytest.raises(BadModel, match="nothing to quantize: no Conv"):
        made(original, [])


def test_a_variant_cannot_be_quantized_again(made):
    with pytest.raises(BadModel, match="in int8 already"):
        made(int8_model(mlp(32, 32), rows(8, 32)), rows(8, 32))


@pytest.mark.parametrize("index", [2, 3])
def test_a_sample_with_a_nan_is_named(made, index):
    samples = rows(8, 8)
    samples[index]["x"][0, 1] = np.nan
    with pytest.raises(BadInput, match=rf"Sample {index} cannot be used.*NaN"):
        made(mlp(8, 8), samples)


def test_agreement_cannot_be_asked_of_a_single_number(made):
    with pytest.raises(BadInput, match="Set max_error instead"):
        made(mlp(8, 1), rows(8, 8), min_agreement=0.9)


@pytest.mark.parametrize(
    ("last", "width", "keys", "floor"),
    [
        ("Softmax", 4, {}, (0.9, 0.25)),
        ("Identity", 4, {"labels": list("abcd")}, (0.9, 0.25)),
        ("Sigmoid", 4, {"labels": list("abcd")}, (None, 0.05)),
        ("Identity", 4, {"labels": list("abcd"), "multi_label": True}, (None, 0.05)),
        ("Identity", 4, {"labels": list("abcd"), "softmax": False}, (None, 0.05)),
        ("Sigmoid", 1, {"labels": ["a"]}, (None, 0.05)),
    ],
)
def test_only_classes_that_exclude_each_other_are_judged_by_the_top_one(
    made, last, width, keys, floor
):
    text = f"(float[N, 8] x) => (float[N, {width}] y) {{ z = MatMul(x, w) y = {last}(z) }}"
    original = model(text, w=normal(8, width))
    variant, report = made(original, rows(8, 8), keys=keys)
    assert (report.min_agreement, report.max_error) == floor
    # Else the variant's scores would get a second activation.
    found, expected = (describe_model(each).probability_outputs for each in (variant, original))
    assert found == expected
