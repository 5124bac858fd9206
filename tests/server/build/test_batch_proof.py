"""Which models may share a batch."""

import numpy as np
import pytest

from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.onnx_file import describe_model
from duolane.models.processing.compare import difference
from duolane.models.processing.synthetic import guess_shapes
from duolane.server.build.jobs.batch_proof import prove_batching
from duolane.server.build.jobs.sampling import made_up, with_small_pictures
from duolane.server.execution.batching import merge, split
from tests.onnx_models import model, normal

ROUNDED = "q{0} = QuantizeLinear(h{0}, step, zero) r{0} = DequantizeLinear(q{0}, step, zero) "


def prove(body, width=64, **weights):
    proto = model(f"(float[N, {width}] x) => (float[N, {width}] y) {{ {body} }}", **weights)
    spec, runner = describe_model(proto), SessionRunner(open_session(proto.SerializeToString(), 1))
    sampler = made_up(spec, runner, guess_shapes(spec, {}))
    return prove_batching(spec, runner, sampler), runner, sampler


def quantized(step):
    return {"step": np.float32(step), "zero": np.uint8(128)}


def test_a_quantized_model_is_batched_although_a_batch_rounds_differently():
    # This stands for a sum in another order: a tiny error that depends on the size of the batch.
    body = """size = Shape<end = 1>(x) n = Cast<to = 1>(size) e = Mul(n, tiny) r0 = Add(x, e) """
    for i in range(1, 9):
        body += f"h{i} = MatMul(r{i - 1}, w) " + ROUNDED.format(i)
    weights = {"w": normal(512, 512) / np.float32(512**0.5), "tiny": np.float32(2e-5)}
    proof, runner, sampler = prove(body + "y = Identity(r8)", 512, **weights, **quantized(0.03))
    rows = [*map(sampler, range(5))]
    assert any(map(difference, map(runner.run, rows), split(runner.run(merge(rows)), rows)))
    assert proof.enabled, proof.reason


@pytest.mark.parametrize(
    "leak",
    [
        "all = ReduceMean<axes = [0]>(r0) e = Mul(all, small)",
        "size = Shape<end = 1>(x) e = Cast<to = 1>(size)",
    ],
    ids=["a little of the other rows", "the size of the batch"],
)
def test_a_quantized_model_whose_rows_depend_on_the_batch_is_not(leak):
    body = f"h0 = Identity(x) {ROUNDED.format(0)} {leak} h1 = Add(r0, e) {ROUNDED.format(1)}"
    proof, *_ = prove(body + "y = Identity(r1)", small=np.float32(0.02), **quantized(0.03))
    assert not proof.enabled and "rows affect each other" in proof.reason


def test_a_model_that_passes_only_a_nan_from_row_to_row_is_not_batched():
    body = "all = ReduceMean<axes = [0]>(x) none = Mul(all, zero) y = Add(x, none)"
    proof, *_ = prove(body, zero=np.float32(0))
    assert not proof.enabled and "beside another row" in proof.reason


@pytest.mark.parametrize(
    ("declared", "body", "side"),
    [
        ("H, W", "y = Relu(x)", 256),
        ("300, 300", "y = Relu(x)", 300),
        ("H, W", "y = Add(x, w)", 300),  # variable in name only
    ],
)
def test_batching_is_proved_on_small_pictures_if_the_model_takes_them(declared, body, side):
    signature = f"(float[N, 3, {declared}] x) => (float[N, 3, ?, ?] y)"
    proto = model(f"{signature} {{ {body} }}", w=normal(300, 300))
    spec, runner = describe_model(proto), SessionRunner(open_session(proto.SerializeToString(), 1))
    sampler = with_small_pictures(spec, runner, made_up(spec, runner, [{"x": (1, 3, 300, 300)}]))
    assert sampler(0)["x"].shape == (1, 3, side, side)
    assert prove_batching(spec, runner, sampler).enabled
