"""Outliers, NaN and infinities: both lanes answer alike, and they stay where they can reach."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from duolane.backends.base import load_now
from duolane.backends.graph.formulas import FORMULAS
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from tests.backends.graphs import Net
from tests.backends.quantized import QuantizedNet

NO_DATA = -3.4e38
AWKWARD = (300, -9999, 1e9, NO_DATA, np.nan, np.inf, -np.inf)
SAME = {"pads": [1] * 4}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about these values


def throughput_lane(net: Net) -> SessionRunner:
    return SessionRunner(open_session(net.model().SerializeToString(), threads=1))


class Lanes:
    def __init__(self, engine, net: Net) -> None:
        self.feeds, self.folder = net.feeds, engine.build(net)
        self.engine, self.reference = load_now(engine.backend, self.folder), throughput_lane(net)
        self.ordinary = self.reference.run(net.feeds)

    def close(self) -> None:
        self.engine.close()

    def check(self, feeds, *, overflows=False) -> None:
        """With `overflows`, a sum that the value reaches may pass float32's end, or just not."""
        actual = self.engine.run(feeds)
        for name, wanted in self.reference.run(feeds).items():
            got, spared = actual[name], wanted == self.ordinary[name]
            np.testing.assert_allclose(got[spared], wanted[spared], 0, 1e-3, err_msg=name)
            if not overflows:
                size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(got, wanted, 0, 1e-4 * size, err_msg=name, strict=True)


def spoiled(feeds, value, seed):
    """Each input gets the value in one element, in all channels of a pixel, or along a line."""
    random, result = np.random.default_rng(seed), {}
    for name, tensor in feeds.items():
        place = [
            random.choice((0, size - 1, *random.integers(size, size=4))) for size in tensor.shape
        ]
        if axis := random.choice((0, 1, -1)):
            place[axis] = slice(None)
        result[name] = tensor.copy()
        result[name][tuple(place)] = value
    return result


def layers(*, winograd: bool) -> Net:
    net = Net(opset=18)

    def conv(x, *shape, op="Conv", **attributes):
        outputs = shape[0] if op == "Conv" else shape[1]
        return net.add(op, x, net.weights(*shape), net.weights(outputs), **attributes)

    conv(net.input(2, 18, 7, 7), 10, 9, 3, 3, group=2, **SAME)
    conv(net.input(2, 19, 7, 7), 19, 1, 3, 3, group=19, **SAME)
    conv(net.input(2, 5, 4, 4), 5, 3, 1, 2, op="ConvTranspose", strides=[2, 2])
    net.add("Gemm", net.input(5, 19), net.weights(19, 11), net.weights(11))

    image, lines = net.input(2, 16, 7, 7), net.input(5, 19)
    for op in ("MaxPool", "AveragePool"):
        net.add(op, image, kernel_shape=[3, 3], strides=[2, 2], **SAME)
    net.add("MaxPool", net.input(2, 3, 19), kernel_shape=[3])
    net.add("GlobalMaxPool", image)
    net.add("LRN", image, size=5)
    net.add("Resize", image, "", net.constant(np.float32([1, 1, 2, 2])), mode="linear")
    net.add("LayerNormalization", lines, net.weights(19), net.weights(19))
    for axis in (0, 1):
        for op in ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceLogSumExp"):
            net.add(op, lines, net.constant([axis]))
        for op in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin"):
            net.add(op, lines, axis=axis)

    scores = net.add("MatMul", net.input(2, 5, 9), net.weights(2, 9, 11))
    scores = net.add("Add", net.add("Mul", scores, net.scalar(0.3)), net.input(2, 5, 11))
    net.add("MatMul", net.add("Softmax", scores), net.weights(2, 11, 7))

    if winograd:
        net.add("Relu", conv(net.input(2, 17, 13, 18), 19, 17, 3, 3, **SAME))  # F(4, 3)
        conv(net.input(1, 16, 7, 7), 16, 16, 3, 3, **SAME)  # F(2, 3)
        conv(net.input(1, 16, 11, 9), 17, 16, 5, 5)  # F(2, 5)
        conv(net.input(2, 3, 20, 23), 19, 3, 7, 7, strides=[2, 2])  # F(3, 4), with a line left over
        # The value spreads through a residual block, so inner layers meet it in many pixels.
        x = net.input(2, 16, 16, 16)
        y = net.add("Relu", net.batch_norm(conv(x, 16, 16, 3, 3, **SAME), 16))
        net.add("Add", conv(y, 16, 16, 3, 3, **SAME), x)
    return net


@pytest.fixture(scope="module", params=["native", pytest.param("gpu", marks=pytest.mark.slow)])
def lanes(request, engine):
    engine = engine.posing_as(request.param)
    with closing(Lanes(engine, layers(winograd=engine.backend.target.family == "cpu"))) as both:
        yield both


@settings(max_examples=50)
@given(value=st.sampled_from(AWKWARD), seed=st.integers(0, 2**32))
def test_the_lanes_agree_wherever_an_awkward_value_lies(lanes, value, seed):
    lanes.check(spoiled(lanes.feeds, value, seed), overflows=value == NO_DATA)


def test_nothing_of_one_run_is_left_for_the_next(lanes):
    before = lanes.engine.run(lanes.feeds)
    for value in (np.nan, np.inf, 1e30):
        lanes.engine.run({name: np.full_like(x, value) for name, x in lanes.feeds.items()})
        np.testing.assert_equal(lanes.engine.run(lanes.feeds), before)


@pytest.mark.parametrize("value", [1e9, np.nan, np.inf])
def test_a_row_is_untouched_by_the_other_rows_of_its_batch(lanes, value):
    feeds = {name: x.copy() for name, x in lanes.feeds.items()}
    for tensor in (x for x in feeds.values() if len(x) == 2):
        tensor[0] = value
    for runner in (lanes.engine, lanes.reference):
        before = runner.run(lanes.feeds)
        for name, output in runner.run(feeds).items():
            if len(output) == 2:
                np.testing.assert_array_equal(output[1], before[name][1], err_msg=name)


def source(folder: Path) -> str:
    return (folder / "program.cl").read_text()


def test_one_pixel_of_no_data_leaves_the_outputs_outside_its_window_alone(engine):
    net = Net()
    net.add("Conv", net.input(1, 128, 28, 28), net.weights(128, 128, 3, 3), **SAME)
    # Here the outlier arises within the model, and the image is large enough for the fused form.
    inverse = net.add(
        "Reciprocal", net.feed(np.abs(net.feeds["input0"][:, :16].repeat(5, 2).repeat(5, 3)) + 0.5)
    )
    net.add("Conv", inverse, net.weights(17, 16, 3, 3), **SAME)
    with closing(Lanes(engine, net)) as lanes:
        if engine.backend.target.family == "cpu":
            assert "winograd_out" in source(lanes.folder) and "winograd_fused" in source(
                lanes.folder
            )
        for value in AWKWARD:
            for corner in range(11, 15):
                feeds = {name: x.copy() for name, x in net.feeds.items()}
                feeds["input0"][0, corner % 2 or slice(None), corner, corner] = value
                feeds["input1"][0, 3, corner, corner] = 1 / value
                lanes.check(feeds, overflows=value == NO_DATA)


def test_an_outlier_that_meets_only_the_zeros_of_a_masked_kernel_changes_nothing(engine):
    net = Net()
    weights = np.random.default_rng(0).normal(0, 0.1, (16, 16, 9)) * (np.arange(9) < 4)
    net.add(
        "Conv",
        net.input(1, 16, 12, 12),
        net.constant(np.float32(weights).reshape(16, 16, 3, 3)),
        **SAME,
    )
    with closing(Lanes(engine, net)) as lanes:
        for value in (1e5, 1e6, 1e7, 1e9):
            feeds = {"input0": net.feeds["input0"].copy()}
            feeds["input0"][0, :, 7, 7] = value
            lanes.check(feeds)


def test_element_wise_operators_agree_on_every_pair_of_awkward_values(engine):
    values = np.float32([*AWKWARD, 3.4e38, 1e20, 100, -100, -20, -1, -0.0, 0, 1e-40, 0.5, 1])
    net = Net(opset=21)
    x, a, b = (
        net.feed(v) for v in (values, values.repeat(len(values)), np.tile(values, len(values)))
    )
    for op, formula in FORMULAS.items():
        if onnx.defs.has(op, 21):
            net.add(op, *((a, b) if "{b}" in formula else (x,)))
    for op in ("Equal", "Less", "GreaterOrEqual"):
        net.add(op, a, b)
    net.add("Clip", x, net.scalar(0))
    net.add("Clip", x, net.scalar(0), net.scalar(6))
    for kind in (TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT16, TensorProto.INT64):
        net.add("Cast", x, to=kind)
    for dtype in (np.uint8, np.int8, np.int16):
        net.add("QuantizeLinear", x, net.scalar(0.125), net.constant(dtype(3)))
    with closing(Lanes(engine, net)) as lanes:
        for name, got in lanes.engine.run(net.feeds).items():
            np.testing.assert_allclose(
                got, lanes.ordinary[name], 1e-4, 1e-5, err_msg=name, strict=True
            )


def test_a_quantized_network_clips_awkward_values_as_onnx_runtime_does(engine):
    net = QuantizedNet()
    x = net.pair(net.add("Relu", net.conv(net.bytes(2, 16, 12, 12), 16, 16, (3, 3), **SAME)))
    net.pair(net.add("MaxPool", x, kernel_shape=[2, 2]))
    with closing(Lanes(engine, net)) as lanes:
        for seed, value in enumerate(AWKWARD):
            lanes.check(spoiled(net.feeds, value, seed))


def test_a_line_that_is_all_no_data_is_normalised_to_zeros(engine):
    net = Net()
    lines = np.float32([[-9999.7], [1e9], [65535.1]]).repeat(77, axis=1)
    name = net.add("LayerNormalization", net.feed(lines), net.weights(77))
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        assert not runner.run(net.feeds)[name].any()
