"""Convolutions and matrix products against ONNX Runtime, on shapes that divide no tile."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.backends.base import load_now
from tests.backends.engine import Engine
from tests.backends.graphs import Net

CHANNELS = st.sampled_from([1, 3, 17, 32, 70])


def pairs(low: int, high: int) -> st.SearchStrategy[tuple[int, int]]:
    return st.tuples(st.integers(low, high), st.integers(low, high))


def residual_network() -> Net:
    net = Net()

    def layer(x: str, inputs: int, outputs: int, side: int, stride: int = 1) -> str:
        weights = net.weights(outputs, inputs, side, side)
        y = net.add("Conv", x, weights, pads=[side // 2] * 4, strides=[stride] * 2)
        return net.batch_norm(y, outputs)

    x = net.add("Relu", layer(net.input(2, 3, 61, 75), 3, 24, 7, stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.add("Relu", net.add("Add", layer(x, 24, 24, 3), x))
    x = net.add("Add", layer(x, 24, 50, 3, stride=2), layer(x, 24, 50, 1, stride=2))
    x = net.add("Flatten", net.add("GlobalAveragePool", layer(x, 50, 50, 3)))
    net.add("Gemm", x, net.weights(10, 50), net.weights(10), transB=1)
    return net


def test_a_residual_network(engine: Engine) -> None:
    engine.check(residual_network())


@pytest.mark.parametrize(("lanes", "registers"), [(8, 16), (4, 32)], ids=["avx2", "arm"])
def test_the_tiles_of_other_processors(
    engine: Engine, monkeypatch: pytest.MonkeyPatch, lanes: int, registers: int
) -> None:
    target = replace(engine.backend.target, lanes=lanes, registers=registers, features=())
    target = replace(target, host_threads=target.host_threads and lanes == 8)
    monkeypatch.setattr(engine.backend, "target", target)
    engine.check(residual_network())


def test_a_plan_finishes_with_fewer_threads_than_it_was_built_for(
    engine: Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(engine.backend, "target", replace(engine.backend.target, threads=7))
    net = residual_network()
    with closing(load_now(engine.backend, engine.check(net))) as runner:
        first = runner.run(net.feeds)
        for _ in range(200):  # whichever thread takes an item, the bits are the same
            np.testing.assert_equal(runner.run(net.feeds), first)


@settings(max_examples=4)
@given(st.data())
def test_convolutions_of_any_geometry(engine: Engine, data: st.DataObject) -> None:
    net = Net()
    for _ in range(6):
        groups, batch = data.draw(pairs(1, 3))
        inputs, outputs = data.draw(CHANNELS), data.draw(CHANNELS)
        x = net.input(batch, groups * inputs, *data.draw(pairs(7, 19)))
        net.add(
            "Conv",
            x,
            net.weights(groups * outputs, inputs, *data.draw(pairs(1, 4))),
            net.weights(groups * outputs),
            group=groups,
            strides=data.draw(pairs(1, 3)),
            dilations=data.draw(pairs(1, 2)),
            pads=data.draw(pairs(0, 3)) + data.draw(pairs(0, 3)),
        )
    engine.check(net)


def test_automatic_padding_and_one_dimension(engine: Engine) -> None:
    net = Net()
    for mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        x = net.input(1, 9, 8, 11)
        net.add("Conv", x, net.weights(5, 9, 3, 4), auto_pad=mode, strides=[2, 1])
    net.add("Conv", net.input(2, 3, 50), net.weights(17, 3, 5), pads=[4, 1], strides=[2])
    net.add("Conv", net.input(1, 17, 50), net.weights(4, 17, 3), dilations=[4])
    engine.check(net)


def test_first_layers(engine: Engine) -> None:
    net = Net()
    for channels, kernel, strides in (
        (3, (7, 7), (2, 2)),
        (1, (8, 3), (2, 1)),
        (4, (3, 3), (1, 1)),
    ):
        x, weights = net.input(2, channels, 30, 41), net.weights(70, channels, *kernel)
        net.add("Relu", net.add("Conv", x, weights, strides=strides, pads=[3, 1, 0, 2]))
    engine.check(net)


def test_depthwise_convolutions(engine: Engine) -> None:
    net = Net()
    for shape, kernel, attributes in (
        ((2, 17, 9, 27), (3, 3), {"pads": [1] * 4}),
        ((1, 32, 11, 40), (5, 5), {"pads": [2, 1, 0, 2], "strides": [2, 2]}),
        ((1, 3, 9, 6), (2, 3), {"auto_pad": "VALID", "dilations": [3, 2]}),
        ((1, 20, 60), (15,), {"pads": [14, 0]}),
    ):
        weights, bias = net.weights(shape[1], 1, *kernel), net.weights(shape[1])
        y = net.add("Conv", net.input(*shape), weights, bias, group=shape[1], **attributes)
        net.add("Relu", y)
    net.add(
        "ConvTranspose", net.input(2, 19, 5, 9), net.weights(19, 1, 4, 4), group=19, strides=[2, 2]
    )
    assert "depthwise" in (engine.check(net) / "program.cl").read_text()


@settings(max_examples=3)
@given(st.data())
def test_transposed_convolutions_of_any_geometry(engine: Engine, data: st.DataObject) -> None:
    net = Net()
    for _ in range(3):
        groups, batch = data.draw(pairs(1, 2))
        inputs, outputs, strides = data.draw(CHANNELS), data.draw(CHANNELS), data.draw(pairs(1, 3))
        net.add(
            "ConvTranspose",
            net.input(batch, groups * inputs, *data.draw(pairs(5, 9))),
            net.weights(groups * inputs, outputs, *data.draw(pairs(1, 4))),
            net.weights(groups * outputs),
            group=groups,
            strides=strides,
            dilations=data.draw(pairs(1, 2)),
            pads=data.draw(pairs(0, 2)) + data.draw(pairs(0, 2)),
            output_padding=[data.draw(st.integers(0, stride - 1)) for stride in strides],
        )
    engine.check(net)


def test_transposed_convolutions_that_work_out_their_own_padding(engine: Engine) -> None:
    net = Net()
    x, weights = net.input(1, 9, 4, 5), net.weights(9, 5, 3, 3)
    for mode in ("SAME_UPPER", "SAME_LOWER"):
        y = net.add("ConvTranspose", x, weights, strides=[2, 1], auto_pad=mode)
        net.add("Add", net.batch_norm(y, 5), net.input(1, 5, 8, 5))
    net.add("ConvTranspose", x, weights, strides=[1, 2], output_shape=[5, 12])
    net.add("ConvTranspose", net.input(2, 3, 7), net.weights(3, 4, 2), strides=[3])
    engine.check(net)


def test_branches_write_straight_into_nested_concats(engine: Engine) -> None:
    net = Net()
    x, channels = net.add("Conv", net.input(2, 9, 12, 12), net.weights(17, 9, 1, 1)), 17
    for side in (3, 1):
        grown = net.add("Conv", x, net.weights(19, channels, side, side), pads=[side // 2] * 4)
        pooled = net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        x, channels = net.add("Concat", grown, x, pooled, axis=1), 2 * channels + 19
    net.add("GlobalAveragePool", x)
    source = (engine.check(net) / "program.cl").read_text()
    assert source.count("// Copies x to y") == 1  # the input, to channels-last


def test_winograd_at_ragged_edges(engine: Engine) -> None:
    net = Net()
    for shape, pads in (((1, 17, 13, 18), [0, 1, 2, 0]), ((1, 32, 9, 5), [1] * 4)):
        net.add("Conv", net.input(*shape), net.weights(35, shape[1], 3, 3), pads=pads)
    net.add("Conv", net.input(2, 24, 9, 7), net.weights(17, 24, 5, 5), pads=[2, 2, 2, 1])
    assert (engine.check(net) / "program.cl").read_text().count("Winograd's input") == 3


def test_gemm_in_every_arrangement(engine: Engine) -> None:
    net = Net()
    net.add("Gemm", net.input(1, 33), net.weights(33, 130), net.weights(130))
    net.add("Gemm", net.input(17, 9), net.weights(3, 17), net.input(9, 1), transA=1, transB=1)
    net.add(
        "Gemm", net.input(20, 5), net.input(19, 5), net.weights(1), transB=1, alpha=0.5, beta=3.0
    )
    engine.check(net)


def test_matmul_broadcasts_like_numpy(engine: Engine) -> None:
    net = Net()
    net.add("MatMul", net.input(2, 1, 9, 5), net.input(3, 5, 17))
    net.add("MatMul", net.input(3, 9, 5), net.weights(3, 5, 70))
    net.add("MatMul", net.input(2, 3, 9, 5), net.weights(3, 5, 4))
    net.add("Add", net.add("MatMul", net.input(7), net.input(2, 7, 3)), net.input(2, 3))
    net.add("Add", net.add("MatMul", net.input(4, 7), net.weights(7)), net.input(4))
    engine.check(net)


def test_epilogues_keep_the_order_of_their_operands(engine: Engine) -> None:
    net = Net()
    y = net.add("MatMul", net.input(2, 9, 5), net.weights(5, 19))
    y = net.add("Sub", net.input(2, 9, 19), net.add("Tanh", y))
    net.add("Div", net.constant(np.float32(2)), net.add("Exp", net.add("Mul", y, net.weights(19))))
    engine.check(net)


def test_nan_and_infinity_reach_only_the_outputs_that_depend_on_them(engine: Engine) -> None:
    net = Net()
    image = np.ones((1, 17, 9, 9), np.float32)
    image[0, 0, 0, 3], image[0, 16, 7, 7] = np.nan, np.inf
    net.add("Conv", net.feed(image), net.weights(3, 17, 2, 2), pads=[1] * 4)
    engine.check(net)
