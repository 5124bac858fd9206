"""One plan for any number of tokens and rows."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.sequences import Packing
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.models.spec import VARIABLE
from duolane.server.build.jobs.quantize import int8_model
from tests.backends.engine import assert_agree
from tests.encoders import HEADS, LIMIT, WIDTH, WORDS, by_distance, causal, encoder, tokens
from tests.onnx_models import mlp, model, normal, reference

NAMES = ("input_ids", "attention_mask")
PACKING = Packing(NAMES, {"hidden": (1, VARIABLE, WIDTH), "pooled": (1, WIDTH)})
FORMS = {
    "bert": {},
    "roberta": {
        "positions": "counted",
        "mask": "expanded",
        "softmax": "guarded",
        "pooling": "first",
    },
    "relative": {"mask": "biased", "biases": by_distance(), "pooling": "centred"},
    "causal": {"mask": "biased", "biases": causal(), "pooling": "last"},
    "any bias": {"mask": "biased", "biases": normal(HEADS, LIMIT, LIMIT)},
}


def packed(engine, onnx_model, sample=None, longest=LIMIT):
    folder, sample = Path(tempfile.mkdtemp(dir=engine.scratch)), sample or tokens(16)
    request = BuildRequest(folder, {name: x.shape for name, x in sample.items()})
    engine.backend.builder.build_packed(
        onnx_model, request, sample if longest else (), longest, folder
    )
    return closing(load_now(engine.backend, folder))


def together(runner, members, packing=PACKING):
    joined = packing.join(members)
    return packing.split(runner.run_sequences(joined, packing.lengths(joined)), members)


def check_lengths(runner, onnx_model, lengths):
    members = [tokens(length, seed=length) for length in lengths]
    for member in members[1::2]:
        member["attention_mask"][:, 1 + member["input_ids"].size // 2 :] = 0
    for member, answer in zip(members, together(runner, members), strict=True):
        assert_agree(answer, reference(onnx_model, member))


@pytest.mark.parametrize("form", FORMS)
def test_every_length_agrees_with_onnx_runtime(engine, form):
    onnx_model = encoder(**FORMS[form])
    with packed(engine, onnx_model) as runner:
        check_lengths(runner, onnx_model, [*range(1, 36), 63, 64, 65, 129, LIMIT - 1, LIMIT])
        assert_agree(runner.run(tokens(9, rows=300)), reference(onnx_model, tokens(9, rows=300)))


def test_a_classifier_that_computes_only_its_first_token_is_packed(engine):
    onnx_model = encoder(pooling="first")
    del onnx_model.graph.output[0]  # nothing else then reads the last layer
    members = [tokens(length, seed=length) for length in (1, 7, 40, 3, LIMIT)]
    with packed(engine, onnx_model) as runner:
        answers = together(runner, members, Packing(NAMES, {"pooled": (1, WIDTH)}))
    for member, answer in zip(members, answers, strict=True):
        assert_agree(answer, reference(onnx_model, member))


def test_the_last_token_may_be_taken_from_a_value_that_all_tokens_share(engine):
    onnx_model = model(
        """(float[N, L, 8] x) => (float[N, 8] y) {
            mean = ReduceMean<axes = [1]>(x)
            shape = Shape(x)
            spread = Expand(mean, shape)
            centred = Sub(x, spread)
            mixed = MatMul(centred, w)
            y = Gather<axis = 1>(mixed, last)
        }""",
        w=normal(8, 8),
        last=-1,
    )
    members = [{"x": normal(1, length, 8, seed=length)} for length in (2, 9, 30)]
    with packed(engine, onnx_model, members[1]) as runner:
        answers = together(runner, members, Packing(("x",), {"y": (1, 8)}))
    for member, answer in zip(members, answers, strict=True):
        assert_agree(answer, reference(onnx_model, member))


def test_a_graph_that_onnx_runtime_has_fused_is_packed_too(engine):
    sizes = {"words": (WORDS, WIDTH), "places": (LIMIT, WIDTH), "qkv": (WIDTH, 3 * WIDTH)}
    sizes |= {"bias": (3 * WIDTH,), "gain": (WIDTH,), "shift": (WIDTH,)}
    onnx_model = model(
        f"""(int64[N, L] input_ids, int64[N, L] attention_mask)
            => (float[N, L, {WIDTH}] hidden, float[N, {WIDTH}] pooled) {{
            ids = Cast<to = 6>(input_ids)
            mask = Cast<to = 6>(attention_mask)
            x, ends = com.microsoft.EmbedLayerNormalization(
                ids, , words, places, , gain, shift, mask)
            mixed = com.microsoft.Attention<num_heads = {HEADS}>(x, qkv, bias, ends)
            bent = com.microsoft.BiasGelu(mixed, shift)
            hidden = com.microsoft.SkipLayerNormalization(bent, x, gain, shift)
            pooled = Gather<axis = 1>(hidden, first)
        }}""",
        first=0,
        **{name: normal(*shape, seed=i) / 3 for i, (name, shape) in enumerate(sizes.items())},
    )
    onnx_model.opset_import.add(domain="com.microsoft", version=1)
    with packed(engine, onnx_model) as runner:
        check_lengths(runner, onnx_model, [1, 7, 40, 3, LIMIT])


@pytest.mark.parametrize("kernels", ["arm", pytest.param("gpu", marks=pytest.mark.slow)])
def test_other_devices_kernels_take_run_time_sizes_too(engine, kernels):
    onnx_model = encoder(**FORMS["relative"])
    with packed(engine.posing_as(kernels), onnx_model) as runner:
        check_lengths(runner, onnx_model, [1, 7, 40, 3])


def quantized_dynamically(onnx_model, folder):
    from onnxruntime.quantization import quantize_dynamic

    onnx.save(onnx_model, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx", reduce_range=True)
    return onnx.load(folder / "dynamic.onnx")


@pytest.fixture(scope="module", params=["fp32", "int8", "dynamic"])
def any_precision(request, engine):
    onnx_model = encoder()
    if request.param == "int8":
        onnx_model = int8_model(onnx_model, [tokens(20, seed=i) for i in range(8)])
    elif request.param == "dynamic":
        onnx_model = quantized_dynamically(onnx_model, engine.scratch)
    with packed(engine, onnx_model) as runner:
        assert (runner.plan.dot is None) == (request.param == "fp32")
        yield onnx_model, runner


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, LIMIT), min_size=2, max_size=12), st.integers(0, 999))
def test_an_answer_never_depends_on_its_neighbours(any_precision, lengths, seed):
    _, runner = any_precision
    members = [tokens(length, seed=seed + i) for i, length in enumerate(lengths)]
    members[0]["attention_mask"][:] = 0
    for member, answer in zip(members, together(runner, members), strict=True):
        np.testing.assert_equal(answer, runner.run(member))


def test_quantized_sequences_agree_with_onnx_runtime_on_each_alone(any_precision):
    onnx_model, runner = any_precision
    members = [tokens(length, seed=length) for length in (1, 5, 33, 8, 100)]
    for member, answer in zip(members, together(runner, members), strict=True):
        expected = reference(onnx_model, member)["hidden"]
        assert np.linalg.norm(answer["hidden"] - expected) < 0.005 * np.linalg.norm(expected)


def test_a_neighbours_nan_stays_its_own(engine):
    onnx_model = encoder()
    [table] = [tensor for tensor in onnx_model.graph.initializer if tensor.name == "table"]
    values = onnx.numpy_helper.to_array(table).copy()
    values[0] = np.nan
    table.CopyFrom(onnx.numpy_helper.from_array(values, "table"))
    clean, poisoned = tokens(5), tokens(3)
    clean["input_ids"][:], poisoned["input_ids"][:] = 1, 0
    with packed(engine, onnx_model) as runner:
        before, own, _ = together(runner, [poisoned, clean, poisoned])
        assert np.isnan(before["hidden"]).all()
        assert_agree(own, reference(onnx_model, clean))


def test_what_it_cannot_run_is_refused(engine):
    with packed(engine, encoder()) as runner:
        with pytest.raises(BadInput, match=f"1 to {LIMIT} tokens"):
            runner.run(tokens(LIMIT + 1))
        with pytest.raises(BadInput, match=f"the index {WORDS}"):
            runner.run(tokens(9) | {"input_ids": np.full((1, 9), WORDS)})
        runner.run(tokens(2))  # the bad indices that are still in memory are not its own


def test_attention_needs_memory_linear_in_the_length(engine):
    onnx_model = model(
        """(float[N, L, 16] x) => (float[N, L, 16] y) {
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            shares = Softmax(scores)
            y = MatMul(shares, x)
        }"""
    )
    inputs = {"x": normal(1, 3000, 16) / 2}
    with packed(engine, onnx_model, {"x": normal(1, 16, 16)}, longest=8192) as runner:
        assert runner.plan.arena_bytes < 4 * 8192 * 16 * 4
        assert_agree(runner.run(inputs), reference(onnx_model, inputs))


def test_an_output_may_have_its_tokens_on_any_axis(engine):
    onnx_model = model(
        """(float[N, L, 5] x) => (float[N, 3, L] y, float[N, L, 3] spread) {
            product = MatMul(x, w)
            y = Transpose<perm = [0, 2, 1]>(product)
            mean = ReduceMean<axes = [1]>(product)
            shape = Shape(product)
            spread = Expand(mean, shape)
        }""",
        w=normal(5, 3),
    )
    packing = Packing(("x",), {"y": (1, 3, VARIABLE), "spread": (1, VARIABLE, 3)})
    members = [{"x": normal(rows, length, 5, seed=length)} for rows, length in ((1, 4), (2, 9))]
    with packed(engine, onnx_model, members[0]) as runner:
        for member, answer in zip(members, together(runner, members, packing), strict=True):
            assert_agree(answer, reference(onnx_model, member))


def test_a_plan_for_vectors_takes_any_number_of_rows(engine):
    onnx_model = mlp(19, 70, 5)
    with packed(engine, onnx_model, {"x": normal(1, 19)}, longest=0) as runner:
        for rows in (*range(1, 20), 127, 128, 129, 500):
            inputs = {"x": normal(rows, 19, seed=rows)}
            assert_agree(runner.run(inputs), reference(onnx_model, inputs))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"pooling": "attended"}, "Softmax: it works across tokens"),
        ({"positions": "reversed"}, "a constant depends on the length"),
    ],
)
def test_a_graph_that_does_not_allow_it_is_declined_with_the_reason(engine, form, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        packed(engine, encoder(**form))


def test_a_constant_that_changes_only_at_short_lengths_is_noticed(engine):
    onnx_model = model(
        """(float[N, L, 4] x) => (float[N, L, 4] y) {
            length = Shape<start = 1, end = 2>(x)
            few = Min(length, eight)
            divisor = Cast<to = 1>(few)
            y = Div(x, divisor)
        }""",
        eight=[8],
    )
    with pytest.raises(UnsupportedModel, match="a constant depends on the length"):
        packed(engine, onnx_model, {"x": normal(1, 16, 4)})
