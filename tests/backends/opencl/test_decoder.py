"""The decoder's kernels against ONNX Runtime."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper, numpy_helper

from duolane.backends.base import load_now
from duolane.backends.generators import ProvedDecoderBackend
from duolane.backends.graph.decoder.reader import read_decoder
from duolane.backends.graph.packing.layout import COUNTS
from duolane.backends.opencl.compiler.source import render_program
from duolane.backends.opencl.decoder.compiler import StepLowering
from duolane.backends.opencl.decoder.layout import Layout
from duolane.backends.opencl.decoder.table import LOGITS, Limits, plan_inputs
from duolane.backends.opencl.plan import Target
from duolane.backends.steps import GeneratorRequest
from duolane.models.errors import BadInput, UnsupportedModel
from tests.backends.generating import (
    CONTEXT,
    Unfused,
    alone,
    decoder_file,
    genai_file,
    generator_of,
    in_company,
    random_sequences,
    step_of,
)
from tests.backends.opencl.oclgrind import Trial
from tests.backends.opencl.test_gpu_runtime import limit_kernels

SEQUENCES = random_sequences(500, 257, 1, 16, 17, 64, 65, 2, 3, 4, 5, 6, 7, 8)
ODD = {"width": 72, "heads": 3, "kv_heads": 1, "inner": 100, "vocabulary": 333}
WIDE = {"width": 128, "heads": 7, "kv_heads": 1, "head_dim": 128, "tied": False}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
slow = pytest.mark.slow


@pytest.fixture
def backend(device, engine, scratch):
    backend = ProvedDecoderBackend(device, threads=2, cache_dir=scratch / "cache")
    backend.engine = engine.backend
    return backend


@pytest.mark.parametrize(
    ("kernels", "family", "dtype", "options", "kept_as"),
    [
        (None, "llama", "bfloat16", YARN, "bf16"),
        (None, "gpt2", "float16", ODD, "fp16"),
        (None, "qwen2", "bfloat16", {"int8": True, **ODD}, "int8"),
        pytest.param(None, "qwen2", "float32", WIDE, "fp32", marks=slow),
        pytest.param("avx2", "llama", "bfloat16", WIDE, "bf16", marks=slow),
        pytest.param("avx2", "gpt2", "float32", {"int8": True}, "int8", marks=slow),
        pytest.param("arm", "llama", "float16", {"int8": True, **ODD}, "int8", marks=slow),
        pytest.param("gpu", "qwen2", "bfloat16", {"layers": 1, **ODD}, "bf16", marks=slow),
    ],
)
def test_logits_are_right_and_the_same_in_any_company(
    backend, device, engine, tmp_path, kernels, family, dtype, options, kept_as
):
    backend.engine = engine.posing_as(kernels or "native").backend
    model = decoder_file(tmp_path, family, dtype, **options)
    reference = Unfused(model)
    expected = np.stack([reference.logits(ids)[-1] for ids in SEQUENCES])
    with generator_of(backend, device, model) as (generator, report):
        logits = alone(generator, SEQUENCES)
        np.testing.assert_allclose(logits, expected, atol=1e-2 if kept_as == "int8" else 1e-4)
        for seed in range(3):
            np.testing.assert_array_equal(in_company(generator, SEQUENCES, seed), logits)
        # Last tokens with little company, whose long pasts are shared out among the cores.
        again = step_of(SEQUENCES, {n: (len(SEQUENCES[n]) - 1, len(SEQUENCES[n])) for n in (0, 1)})
        np.testing.assert_array_equal(generator.logits(again), logits[:2])
    assert report.weight_type == kept_as


@slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_graph_of_fused_operators_passes_its_proof(backend, device, tmp_path, dtype):
    with generator_of(backend, device, genai_file(tmp_path / "model.onnx", dtype)) as (_, report):
        assert report.weight_type == f"fp{8 * np.dtype(dtype).itemsize}"


@slow
def test_on_a_gpu_each_kernel_keeps_within_its_own_work_group_limit(
    backend, device, engine, tmp_path, monkeypatch
):
    backend.engine = engine.posing_as("gpu").backend
    model = decoder_file(tmp_path, "llama", "bfloat16", layers=1)
    limit_kernels(monkeypatch, ("product", "attend"), 48)
    with generator_of(backend, device, model) as (generator, _):  # so it has passed its proof
        launches = generator.runner.plan.launches
    assert {each.group for each in launches if each.kernel.startswith(("product", "attend"))} == {
        (32,)
    }
    limit_kernels(monkeypatch, "product", 16)
    with pytest.raises(UnsupportedModel, match="only 16 items in a work-group"):
        backend.build(GeneratorRequest(model, device, CONTEXT, None, 1 << 30), tmp_path)


def test_weights_that_an_exporter_widened_are_narrowed_again(engine, tmp_path):
    for dtype, kind in (("bfloat16", "bf16"), ("float16", "fp16")):
        model = onnx.load(path := decoder_file(tmp_path, "llama", dtype))
        for tensor in model.graph.initializer:
            if len(tensor.dims) == 2:
                widened = numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(widened, tensor.name))
        onnx.save(model, path)
        assert Layout.of(read_decoder(path, CONTEXT), engine.backend.target).weight_type == kind


@pytest.mark.parametrize("fault", ["everywhere", "late"])
def test_a_graph_that_only_looks_like_a_llama_fails_its_proof(backend, device, tmp_path, fault):
    model = onnx.load(path := decoder_file(tmp_path, "llama", "bfloat16"))
    nodes = model.graph.node
    if fault == "everywhere":
        next(node for node in nodes if node.op_type == "Neg").op_type = "Abs"
    else:  # the angles halve in a run that begins past position 100
        index, cast = next((i, n) for i, n in enumerate(nodes) if n.input[0] == "position_ids")
        cast.input[0] = "moved"
        model.graph.initializer.append(numpy_helper.from_array(np.array(101), "period"))
        model.graph.initializer.append(numpy_helper.from_array(np.array(1), "one"))
        for node in (
            helper.make_node("Div", ["position_ids", "divisor"], ["moved"]),
            helper.make_node("Add", ["periods", "one"], ["divisor"]),
            helper.make_node("Div", ["first", "period"], ["periods"]),
            helper.make_node("ReduceMin", ["position_ids"], ["first"]),
        ):
            nodes.insert(index, node)
    onnx.save(model, path)
    position = 20 if fault == "everywhere" else CONTEXT - 1
    with pytest.raises(UnsupportedModel, match=f"differ from ONNX Runtime's .* {position}\\.$"):
        backend.build(GeneratorRequest(path, device, CONTEXT, None, 1 << 30), tmp_path)


def test_a_step_outside_the_limits_is_refused_before_it_runs():
    limits, step = Limits(300, 40, 38), step_of(SEQUENCES[:1], {0: (0, 40)})
    plan_inputs(step, limits)
    for field, change, what in [
        ("tokens", 300, "token id"),
        ("tokens", -300, "token id"),
        ("counts", 1, "count of tokens"),
        ("starts", 1, "position"),
        ("starts", -1, "position"),
        ("blocks", 1, "block"),
        ("blocks", -36, "block"),
    ]:
        with pytest.raises(BadInput, match=what):
            plan_inputs(step._replace(**{field: getattr(step, field) + change}), limits)


@slow
def test_cache_that_was_never_used_takes_no_memory(backend, device, tmp_path):
    if backend.engine.target.family != "cpu":
        pytest.skip("Only a CPU's memory is the process's own.")
    model, process = decoder_file(tmp_path, "llama", "bfloat16"), psutil.Process()
    report = backend.build(GeneratorRequest(model, device, CONTEXT, 1 << 20, 0), tmp_path)
    before = process.memory_info().rss
    generator = load_now(backend, tmp_path)
    alone(generator, SEQUENCES)
    assert process.memory_info().rss - before < 64 << 20 < report.cache_bytes // 4
    generator.close()


def test_a_folder_with_other_limits_is_not_loaded(backend, device, tmp_path):
    model = decoder_file(tmp_path, "llama", "bfloat16")
    backend.build(GeneratorRequest(model, device, CONTEXT, None, 1 << 30), tmp_path)
    limits = tmp_path / "limits.json"
    limits.write_text(limits.read_text().replace(str(CONTEXT), "999"))
    with pytest.raises(UnsupportedModel):
        load_now(backend, tmp_path)


@slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize(("family", "int8", "items"), [("qwen2", True, 1024), ("gpt2", False, 24)])
def test_gpu_kernels_have_no_races_or_stray_accesses(tmp_path, family, int8, items):
    target = Target("gpu", 1, 64, 40, 1 << 30, group_items=items, local_bytes=16 << 10)
    model = decoder_file(tmp_path, family, "bfloat16", int8=int8, layers=1, width=48, inner=40)
    sequences, limits = random_sequences(18, 1), Limits(320, CONTEXT, 76)
    decoder = read_decoder(model, CONTEXT)
    step = StepLowering(decoder, Layout.of(decoder, target), limits, target, {})
    inputs = plan_inputs(step_of(sequences, {0: (0, 18), 1: (0, 1)}), limits)
    calls = []
    for call in step.lowering.calls:
        size = call.extent.items(inputs[COUNTS][call.extent.kind])
        calls.append(replace(call, grid=(size + -size % call.group[0],)))
    contents = step.lowering.weights | {
        step.inputs[n].buffer: np.int32(x) for n, x in inputs.items()
    }
    source = render_program((call.kernel for call in calls), target)
    outputs, complaints = Trial(target, source, calls, contents, step.outputs).grind(tmp_path)
    assert not complaints
    expected = [Unfused(model).logits(ids)[-1] for ids in sequences]
    np.testing.assert_allclose(outputs[LOGITS][:2, :320], expected, atol=1e-2 if int8 else 1e-4)
