"""Plans for several shapes of one model, with one file of weights."""

import shutil

from tests.backends.graphs import Net
from tests.onnx_models import normal


def network(side):
    net = Net()
    x = net.add("Conv", net.feed(normal(1, 3, side, side)), net.constant(normal(32, 3, 3, 3)))
    pooled = net.add(
        "Flatten",
        net.add("GlobalAveragePool", net.add("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4])),
    )
    net.add("Gemm", pooled, net.constant(normal(32, 2048)))
    return net


def test_later_plans_share_the_first_ones_file_even_once_that_plan_is_gone(engine):
    first = engine.check(network(16))
    shared = (first / "weights.bin").stat()
    second = engine.check(network(24), earlier=first)
    shutil.rmtree(first)
    tiled = engine.check(network(128), earlier=second, memory_budget_bytes=1 << 20)
    for folder in (second, tiled / "rest"):
        assert (folder / "shared.bin").stat().st_ino == shared.st_ino
        assert (folder / "weights.bin").stat().st_size < shared.st_size / 10
