"""The CUDA backend, with errors injected at the session's edge. None of this has met a GPU."""

import numpy as np
import onnxruntime
import pynvml
import pytest

from duolane.backends.base import load_now
from duolane.backends.catalog import SESSIONS, Catalog
from duolane.backends.ort import devices
from duolane.backends.ort.cuda.backend import CudaBackend
from duolane.backends.ort.session import CUDA
from duolane.models.errors import BadInput, DeviceFull, DeviceLost, TooLarge, WorkerFailed
from tests import fake_gpu
from tests.backends.generating import genai_file, generator_of, random_sequences, step_of
from tests.fake_gpu import MIB, POISON, Card
from tests.onnx_models import attention, model, normal, scale

without_cuda = pytest.mark.skipif(
    CUDA in onnxruntime.get_available_providers(), reason="CUDA is installed"
)


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path)


@pytest.fixture
def opened(card, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fake_gpu.install(card, lambda *patch: monkeypatch.setattr(*patch, raising=False))


@pytest.fixture
def load(opened, tmp_path):
    def load(network):
        (path := tmp_path / "model.onnx").write_bytes(network.SerializeToString())
        return load_now(CudaBackend(0, 1, limit_bytes=500 * MIB), path)

    return load


def convolution(op, kind="float"):
    weights = normal(1, 1, 3, 3).astype({"float": np.float32, "float16": np.float16}[kind])
    return model(
        f"({kind}[N, 1, 5, 5] x) => ({kind}[N, 1, H, W] y) {{ y = {op}(x, w) }}", w=weights
    )


def test_a_dead_context_is_told_from_a_bad_input_whatever_the_error_says(load):
    runner = load(scale(2))
    with pytest.raises(BadInput, match="CUDA failure 719"):
        runner.run(
            {"CUDA failure 719: unspecified launch failure": 0 * (x := normal(1, 3)), "x": x}
        )
    with pytest.raises(DeviceLost, match=r"CUDNN_STATUS_EXECUTION_FAILED$"):  # without the host
        runner.run({"x": np.full((1, 3), POISON, np.float32)})


def test_a_generator_tells_of_a_dead_context_too(opened, card, tmp_path):
    card.set(mib=100_000)
    catalog, step = Catalog(1, tmp_path), step_of(random_sequences(3), {0: (0, 3)})._asdict()
    (device,) = catalog.survey(SESSIONS).chosen
    network = genai_file(tmp_path / "model.onnx", np.float32)
    with generator_of(catalog.generator(device), device, network) as (generator, _):
        generator.run(step)
        card.set(is_dead=True)
        with pytest.raises(DeviceLost):
            generator.run(step)


def test_no_memory_is_the_callers_fault_only_past_the_whole_budget(load, card):
    runner = load(scale(2))
    with pytest.raises(TooLarge, match=r"500 MiB \(--gpu-memory-budget-mib\)"):
        runner.run({"x": normal(50_000, 3)})
    card.set(others_mib=990)
    with pytest.raises(DeviceFull):
        runner.run({"x": normal(5000, 3)})
    card.set(others_mib=999)
    with pytest.raises(DeviceFull):
        load(attention())


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA failure 2: out of memory", DeviceFull),
        ("CUDA error cudaErrorMemoryAllocation:out of memory", DeviceFull),
        ("Failed to allocate memory for requested buffer of size 4503599627370496", TooLarge),
        ("CUBLAS failure 3: the resource allocation failed", DeviceFull),
        ("CUDNN failure 4004: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", DeviceFull),
        ("CUBLAS failure 13: the function failed to launch on the GPU", WorkerFailed),
        ("CUDNN failure 2000: CUDNN_STATUS_BAD_PARAM", BadInput),
    ],
)
def test_an_error_that_the_context_survives_goes_by_its_code(load, monkeypatch, message, kind):
    runner, run = load(scale(2)), fake_gpu.Session.run

    def failing(session, outputs, inputs, options=None):
        if inputs["x"].ndim == 2:
            raise RuntimeError(message)
        return run(session, outputs, inputs)

    monkeypatch.setattr(fake_gpu.Session, "run", failing)
    with pytest.raises(kind) as caught:
        runner.run({"x": normal(1, 3)})
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("op", "release", "sessions"),
    [("Conv", "1.32.0", 1), ("Conv", "1.26.0", 3), ("ConvTranspose", "1.32.0", 3)],
)
def test_warmed_batch_sizes_take_turns_without_a_new_plan(
    load, card, opened, monkeypatch, op, release, sessions
):
    monkeypatch.setattr(onnxruntime, "__version__", release)
    runner, batches = load(convolution(op)), [{"x": normal(rows, 1, 5, 5)} for rows in (4, 2, 1)]
    for batch in batches:
        list(runner.warm_up(batch))
    built = card.plans_built()
    assert [len(runner.run(batch)["y"]) for batch in 2 * batches] == 2 * [4, 2, 1]
    assert card.plans_built() == built
    assert len(opened) == 1 + sessions  # with the trial's


@pytest.mark.parametrize(("kind", "allowed"), [("float", 0), ("float16", 1)])
def test_only_fp16_convolutions_get_tensor_cores(load, opened, kind, allowed):
    load(convolution("Conv", kind))
    assert opened[-1]["use_tf32"] == allowed


def test_a_bad_token_id_is_refused_though_gather_would_take_it(load):
    ids = np.array([[3, 100]])
    with pytest.raises(BadInput, match=r"'input_ids', is outside the range \[-100, 99\]"):
        load(attention()).run({"input_ids": ids, "attention_mask": np.ones_like(ids)})


@pytest.mark.parametrize(
    ("state", "mention"),
    [
        ({"driver": "550.54"}, "It has driver 550.54"),
        ({"has_cudnn": False}, "cuDNN is unavailable"),
        ({"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "cannot be queried"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_a_problem_that_names_the_driver(opened, card, state, mention):
    card.set(**state)
    survey = devices.survey()
    assert [device.kind for device in survey.chosen] == ["cpu"]
    assert mention in survey.problem
    assert "driver 580 or later, and compute capability 7.5" in survey.problem
    assert survey.problem in survey.notes
    assert devices.survey("none").problem is None


def test_the_cuda_build_without_a_gpu_is_a_problem_only_if_one_is_required(
    opened, card, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for nvml_error in (0, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND):
        card.set(nvml_error=nvml_error)
        assert devices.survey().problem is None
        assert "CUDA cannot start" in devices.survey().notes[-1]
        assert "driver 580" in devices.survey("required").problem


def test_the_cpu_build_beside_a_card_is_a_problem_only_if_one_is_required(opened, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert (devices.survey().problem, devices.survey().notes) == (None, ())
    assert "make gpu" in devices.survey("required").problem


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_real_session_that_lands_on_the_cpu_is_an_error():
    with pytest.raises(DeviceLost, match="could not load CUDA's libraries"):
        CudaBackend(0, 1)
