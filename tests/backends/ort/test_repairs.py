"""What ONNX Runtime is given in place of the operators that mishandle awkward values."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.repairs import repaired
from duolane.backends.ort.session import open_session
from tests.backends.graphs import Net
from tests.onnx_models import model, normal


def runner_of(proto) -> SessionRunner:
    return SessionRunner(open_session(proto.SerializeToString(), threads=1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_maximum_or_minimum_is_nan_wherever_in_its_line_a_nan_lies(opset, dtype):
    net, x = Net(opset), normal(3, 19).astype(dtype)
    x[0, :2] = np.inf, -np.inf
    given, cases = net.feed(x), {}
    for op, function in (("ReduceMax", np.max), ("ReduceMin", np.min)):
        for axis in (0, 1):
            axes, attributes = (
                ([net.constant([axis])], {}) if opset >= 18 else ([], {"axes": [axis]})
            )
            cases[net.add(op, given, *axes, keepdims=0, **attributes)] = function, axis
    runner = runner_of(net.model())
    for position in range(x.size):
        spoiled = x.copy()
        spoiled.flat[position] = np.nan
        for name, got in runner.run({given: spoiled}).items():
            function, axis = cases[name]
            np.testing.assert_array_equal(got, function(spoiled, axis), strict=True)


def test_a_maximum_within_a_branch_is_nan_too():
    proto = model("""(float[5] x, bool c) => (float y) {
        y = If(c) <
            then_branch = a () => (float most) { most = ReduceMax<keepdims = 0>(x) },
            else_branch = b () => (float least) { least = ReduceMin<keepdims = 0>(x) }
        >
    }""")
    x = np.float32([1, 2, np.nan, 3, 0])
    assert all(
        np.isnan(runner_of(proto).run({"x": x, "c": np.array(c)})["y"]) for c in (True, False)
    )


def test_an_outlier_in_lrn_stays_within_its_window_of_channels():
    net = Net()
    name = net.add("LRN", net.input(2, 12, 3, 3), size=5, alpha=0.1, beta=0.6, bias=2.0)
    x = net.feeds["input0"]
    x[:, 1] = 1e9
    squares = np.pad(x.astype(float) ** 2, ((0, 0), (2, 2), (0, 0), (0, 0)))
    sums = sum(squares[:, i : i + 12] for i in range(5))
    got = runner_of(net.model()).run(net.feeds)[name]
    np.testing.assert_allclose(got, x / (2 + 0.1 / 5 * sums) ** 0.6, 1e-4)


def test_other_models_are_left_as_they_are():
    net = Net()
    net.add("ReduceMean", net.input(3))
    assert repaired(net.model().SerializeToString()) is None
    net.add("ReduceMax", net.add("Cast", net.input(3), to=TensorProto.INT32))
    assert repaired(net.model().SerializeToString()) is None


def test_a_rewritten_model_still_finds_its_external_weights(tmp_path):
    proto = model(
        "(float[1, 40] x) => (float[1, 1] y) { s = Add(x, w) y = ReduceMax(s) }", w=normal(1, 40)
    )
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    runner, x = SessionRunner(open_session(path, threads=1)), np.zeros((1, 40), np.float32)
    assert runner.run({"x": x})["y"] == normal(1, 40).max()
    x[0, 20] = np.nan
    assert np.isnan(runner.run({"x": x})["y"])
