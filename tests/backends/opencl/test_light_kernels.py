"""Element-wise operators, pooling and data movement against ONNX Runtime."""

import numpy as np

from tests.backends.engine import Engine
from tests.backends.graphs import Net


def test_activations_over_their_whole_range(engine: Engine) -> None:
    net = Net()
    extremes = [-np.inf, -200, 0, 200, np.inf]
    wide = net.feed(np.array([*np.linspace(-9, 9, 1001), *extremes], np.float32))
    small = net.feed(np.linspace(-1e-3, 1e-3, 1006, dtype=np.float32))
    for op in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Exp"):
        net.add(op, wide)
        net.add(op, small)
    engine.check(net)


def test_arithmetic_broadcasts_across_layouts(engine: Engine) -> None:
    net = Net()
    net.add("Sub", net.input(3, 1, 17), net.input(5, 1))
    net.add("Mul", net.add("Transpose", net.input(19, 7)), net.input(7, 19))
    engine.check(net)


def test_pooling_ignores_its_padding_unless_told_to_count_it(engine: Engine) -> None:
    net = Net()
    x = net.input(2, 17, 10, 9)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 0]}
    net.add("MaxPool", x, **window, ceil_mode=1)
    net.add("AveragePool", x, **window)
    net.add("AveragePool", x, **window, count_include_pad=1)
    engine.check(net)


def test_concat_of_different_layouts(engine: Engine) -> None:
    net = Net()
    pooled = net.add("MaxPool", net.input(2, 3, 6, 6), kernel_shape=[2, 2])
    net.add("Flatten", net.add("Concat", pooled, net.input(2, 4, 5, 5), axis=1))
    engine.check(net)
