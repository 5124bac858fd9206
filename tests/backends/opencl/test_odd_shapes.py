"""The light operators on seeded random shapes and layouts, and on values that are not finite."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from duolane.backends.base import load_now
from tests.backends.engine import Engine, assert_agree
from tests.backends.graphs import Net
from tests.backends.opencl.odd_shapes import FAMILIES, Draw, odd_net

ACTIVATIONS = (
    "Abs Ceil Celu Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg "
    "Reciprocal Relu Round Selu Sigmoid Sign Softplus Softsign Sqrt Tanh"
)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_agreement_with_onnx_runtime(
    engine: Engine, family: Callable[[Net, Draw], None], exhaustive: bool
) -> None:
    engine.check(odd_net(family, cases=60 if exhaustive else 8))


def test_nan_and_infinity_go_where_onnx_says(engine: Engine) -> None:
    """Against ONNX's reference: ONNX Runtime's fast kernels drop some NaNs."""
    net = Net(opset=21)
    values = np.random.default_rng(0).standard_normal((7, 19), np.float32)
    values[1, 0], values[2, 18], values[3, 5], values[4, 16] = np.nan, np.nan, np.inf, -np.inf
    x = net.feed(values)
    for op in ACTIVATIONS.split():
        net.add(op, x)
    net.add("Clip", x, net.scalar(-1), net.scalar(1))
    net.add("Max", net.input(19), x)
    for axis in (0, 1):
        net.add("Softmax", x, axis=axis)
        for op in ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"):
            net.add(op, x, net.constant([axis]))
    net.add("LayerNormalization", x, net.weights(19))

    oracle = ReferenceEvaluator(net.model())
    with np.errstate(all="ignore"):
        expected = dict(zip(oracle.output_names, oracle.run(None, net.feeds), strict=True))
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        assert_agree(runner.run(net.feeds), expected)


def test_long_lines_and_large_means_keep_their_precision(engine: Engine) -> None:
    net, random = Net(), np.random.default_rng(0)
    tall = random.uniform(1, 2, (500_000, 2)).astype(np.float32)
    shifted = random.normal(1000, 1, (3, 100)).astype(np.float32)
    mean = net.add("ReduceMean", net.feed(tall), axes=[0], keepdims=0)
    normal = net.add("LayerNormalization", net.feed(shifted), net.constant(np.ones(100, "f")))
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        results = runner.run(net.feeds)
    np.testing.assert_allclose(results[mean], tall.mean(axis=0, dtype=float), rtol=3e-6)
    np.testing.assert_allclose(results[normal].std(axis=1), 1, rtol=1e-4)


def test_log_sum_exp_survives_powers_that_would_overflow(engine: Engine) -> None:
    net = Net()
    large = net.add("Mul", net.input(3, 17, 19), net.scalar(100))
    for axes in ([0], [2], [1, 2]):
        net.add("ReduceLogSumExp", large, axes=axes)
    engine.check(net)


def test_the_forms_of_early_opsets(engine: Engine) -> None:
    for opset in (7, 10):
        net = Net(opset)
        x, scales = net.input(2, 3, 5, 7), [1.0, 1.0, 2.0, 1.5]
        net.add("Softmax", x)
        net.add("Clip", x, min=-0.5, max=0.5)
        net.add("Pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=2.0)
        net.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4)
        net.add("Squeeze", net.add("ReduceSum", x, axes=[1, -1]), axes=[1])
        net.add_several("Split", x, outputs=2, axis=2, split=[2, 3])
        if opset == 7:
            net.add("Slice", x, starts=[1, -3], ends=[99, -1], axes=[1, 3])
            for mode in ("nearest", "linear"):
                net.add("Upsample", x, scales=scales, mode=mode)
        else:
            net.add("Resize", x, net.constant(np.float32([1, 1, 0.6, 1.5])))
            # Its last window would start in the padding, so there is none.
            net.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
        engine.check(net)
