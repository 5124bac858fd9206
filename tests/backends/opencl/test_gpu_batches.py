"""A GPU's plans for any number of rows, on a CPU that poses as one."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.graph.packing.layout import SEQUENCES, TOKENS
from duolane.backends.opencl import builder
from duolane.models.errors import BadInput, UnsupportedModel
from duolane.server.build.jobs.quantize import int8_model
from tests.backends.engine import assert_agree
from tests.backends.opencl.test_packed import NAMES, together
from tests.encoders import LIMIT, encoder, tokens
from tests.onnx_models import model, normal, reference


def batched(engine, onnx_model, row, **settings):
    engine, folder = engine.posing_as("gpu"), Path(tempfile.mkdtemp(dir=engine.scratch))
    request = BuildRequest(folder, {name: x.shape for name, x in row.items()}, **settings)
    engine.backend.builder.build_batched(onnx_model, request, folder)
    return closing(load_now(engine.backend, folder))


def in_halves(onnx_model):
    variant = convert_float_to_float16(onnx_model, keep_io_types=True)
    OnnxModel(variant).topological_sort()
    return variant


def pictures(rows):
    return {"x": normal(rows, 3, 7, 6, seed=rows)}


def classifier():
    return model(
        """(float[N, 3, 7, 6] x) => (float[N, 5] y) {
            first = Conv<pads = [1, 1, 1, 1]>(x, stem)
            bent = Relu(first)
            pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(bent)
            deep = Conv<group = 8, pads = [1, 1, 1, 1]>(bent, depthwise)
            joined = Concat<axis = 1>(pooled, deep)
            mixed = Conv<group = 2, pads = [1, 0, 1, 0]>(joined, grouped)
            mean = GlobalAveragePool(mixed)
            flat = Flatten(mean)
            y = Gemm(flat, dense)
        }""",
        stem=normal(8, 3, 3, 3),
        depthwise=normal(8, 1, 3, 3),
        grouped=normal(16, 8, 3, 1),
        dense=normal(16, 5),
    )


@pytest.mark.slow
def test_a_batch_of_pictures_is_larger_launches_and_not_more(engine, calls):
    onnx_model = classifier()
    with batched(engine, onnx_model, pictures(1)) as runner:
        capacity, grids = runner.plan.packed.capacity[SEQUENCES], {}
        for rows in (capacity, 1, 5, 3 * capacity + 2):
            calls.clear()
            assert_agree(runner.run(pictures(rows)), reference(onnx_model, pictures(rows)))
            grids[rows] = [given[2][0] for name, given in calls if name == "launch"]
    assert len(grids[1]) == len(grids[capacity]) == len(grids[3 * capacity + 2]) / 4
    assert sum(grids[1]) < sum(grids[5]) < sum(grids[capacity])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_variant_takes_batches_too(engine, precision):
    if precision == "int8":
        variant = int8_model(classifier(), [{"x": row[None]} for row in pictures(35)["x"]])
    else:
        variant = in_halves(classifier())
    with batched(engine, variant, pictures(1)) as runner:
        actual, expected = runner.run(pictures(35))["y"], reference(variant, pictures(35))["y"]
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_tuned_plan_packs_a_variants_texts(engine, exhaustive, precision, tmp_path, monkeypatch):
    if not exhaustive:
        pytest.skip("Slow: `make test-intel` runs it.")
    monkeypatch.setattr(builder, "_GPU_TOKENS", LIMIT)  # a CPU is slow on these kernels
    monkeypatch.setattr(builder, "_USUAL_SEQUENCES", 2)
    samples = [tokens(20, seed=i) for i in range(8)]
    variant = int8_model(encoder(), samples) if precision == "int8" else in_halves(encoder())
    backend = engine.posing_as("gpu").backend
    request = BuildRequest(tmp_path, {n: x.shape for n, x in samples[0].items()}, tune_s=0.1)
    tuning = tmp_path / "cache"
    replace(backend.builder, cache_dir=tuning).build_packed(
        variant, request, NAMES, LIMIT, tmp_path, for_batches=True
    )
    assert [*tuning.rglob("*.json")]
    members = [tokens(length, seed=length) for length in (1, 33, LIMIT, 70)]
    with closing(load_now(backend, tmp_path)) as runner:
        assert sum(m["input_ids"].size for m in members) > runner.plan.packed.capacity[TOKENS]
        answers = together(runner, members)
    for member, answer in zip(members, answers, strict=True):
        expected = reference(variant, member)["hidden"]
        assert np.linalg.norm(answer["hidden"] - expected) < 0.005 * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def lookup():
    return model(
        """(int64[N, 3] ids) => (float[N, 3, 4] y) {
            doubled = Add(ids, ids)
            rows = Gather(table, doubled)
            turned = Transpose<perm = [1, 0, 2]>(rows)
            bent = Tanh(turned)
            y = Transpose<perm = [1, 0, 2]>(bent)
        }""",
        table=normal(10, 4),
    )


def test_a_bad_index_fails_its_own_batch_only(engine, lookup):
    ids = np.arange(70 * 3).reshape(70, 3) % 5
    with batched(engine, lookup, {"ids": ids[:1]}) as runner:
        assert_agree(runner.run({"ids": ids}), reference(lookup, {"ids": ids}))
        with pytest.raises(BadInput, match="the index 10"):
            runner.run({"ids": np.where(np.arange(70)[:, None] == 69, 5, ids)})
        assert_agree(runner.run({"ids": ids[:2]}), reference(lookup, {"ids": ids[:2]}))


def test_the_next_run_is_uploaded_before_the_last_is_awaited(engine, lookup, calls):
    with batched(engine, lookup, {"ids": np.zeros((1, 3), int)}) as runner:
        calls.clear()
        runner.run({"ids": np.zeros((2 * runner.plan.packed.capacity[SEQUENCES], 3), int)})
    names = [name for name, _ in calls]
    assert names[-2:] == ["wait", "wait"] and names.count("wait") == 2
    assert len({given[0] for name, given in calls if name == "copy"}) == 2  # queues


def test_a_batch_that_does_not_fit_the_budget_is_declined(engine):
    with pytest.raises(UnsupportedModel, match="more memory than it may have"):
        batched(engine, classifier(), pictures(1), memory_budget_bytes=16 << 10)


def test_an_output_without_the_batchs_rows_is_declined(engine):
    onnx_model = model("(float[N, 4] x) => (float[1, 4] y) { y = ReduceMax<axes = [0]>(x) }")
    with pytest.raises(UnsupportedModel, match="'y' does not have the batch's rows"):
        batched(engine, onnx_model, {"x": normal(1, 4)})
