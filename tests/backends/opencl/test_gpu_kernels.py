"""The GPU family against ONNX Runtime: on the CPU's driver, and under Oclgrind."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duolane.backends.graph.passes import optimize
from duolane.backends.opencl.compiler.gpu.blocks import best_blocks
from duolane.backends.opencl.compiler.pipeline import compile_graph
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Target
from tests.backends.engine import Engine, assert_agree, reference
from tests.backends.graphs import Net
from tests.backends.opencl.oclgrind import Trial
from tests.backends.opencl.odd_shapes import FAMILIES, Draw, odd_net

DESKTOP = Target("gpu", 1, 64, 40, 1 << 30, group_items=1024, local_bytes=48 << 10)
TINY = replace(DESKTOP, threads=1, group_items=24, local_bytes=1 << 10)

needs_oclgrind = pytest.mark.skipif(
    not shutil.which("oclgrind"), reason="Oclgrind is not installed: apt-get install oclgrind"
)


def convolutions() -> Net:
    net = Net()
    x = net.add(
        "Conv",
        net.input(2, 3, 13, 11),
        net.weights(17, 3, 3, 2),
        net.weights(17),
        pads=[2, 0, 1, 1],
        strides=[2, 1],
        dilations=[1, 2],
    )
    x = net.add("Relu", net.add("Add", net.add("Conv", x, net.weights(17, 17, 1, 1)), x))
    depthwise = net.add("Conv", x, net.weights(17, 1, 3, 3), group=17, pads=[1] * 4)
    x = net.add("Concat", x, depthwise, axis=1)
    net.add("Conv", x, net.weights(18, 17, 2, 2), net.weights(18), group=2, strides=[3, 3])
    net.add("Conv", net.input(1, 6, 23), net.weights(9, 2, 4), group=3, strides=[2], pads=[3, 0])
    for outputs in (9, 1):
        weights, bias = net.weights(4, outputs, 3, 1), net.weights(2 * outputs)
        net.add("ConvTranspose", net.input(2, 4, 3, 5), weights, bias, group=2, strides=[2, 1])
    return net


def products() -> Net:
    net = Net()
    net.add("Tanh", net.add("Gemm", net.input(1, 33), net.weights(33, 70), net.weights(70)))
    net.add("Gemm", net.input(17, 9), net.input(3, 17), net.input(9, 1), transA=1, transB=1)
    net.add(
        "Add", net.add("MatMul", net.input(2, 1, 9, 5), net.input(3, 5, 17)), net.input(2, 3, 9, 17)
    )
    net.add(
        "Mul", net.add("MatMul", net.input(2, 3, 40), net.weights(2, 40, 1)), net.input(2, 3, 1)
    )
    net.add("MatMul", net.input(70, 19), net.weights(19, 67))
    net.add("MatMul", net.input(9, 136), net.weights(136, 12))
    return net


def light_operators() -> Net:
    net = Net()
    x = net.input(2, 17, 7, 5)
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 0]}
    net.add("MaxPool", x, **window, ceil_mode=1)
    net.add("AveragePool", x, **window)
    net.add("GlobalAveragePool", x)
    net.add("LRN", x, size=5, alpha=0.5)
    net.add("Resize", x, "", net.constant(np.float32([1, 1, 1, 1.5])), mode="linear")
    net.add("ArgMax", x, axis=1)
    net.add("Softmax", x, axis=1)
    net.add("ReduceLogSumExp", net.input(70, 3), axes=[0])
    net.add("LayerNormalization", net.input(3, 300), net.weights(300), net.weights(300))
    scores = net.add("MatMul", net.input(2, 3, 5), net.input(2, 5, 37))
    scores = net.add("Add", net.add("Mul", scores, net.constant(np.float32(0.5))), net.input(37))
    net.add("MatMul", net.add("Softmax", scores), net.input(2, 37, 4))
    net.add("Sub", net.add("Transpose", net.input(19, 7)), net.input(3, 1, 19))
    return net


def every_option(net: Net, target: Target) -> list[dict[str, str]]:
    """Sets of choices that between them take each layer through all that the tuner may try."""
    decisions = compile_graph(optimize(net.graph()), target).decisions
    turns = range(max((len(decision.options) for decision in decisions), default=1))
    return [{d.signature: d.options[turn % len(d.options)] for d in decisions} for turn in turns]


NETS = pytest.mark.parametrize(
    "net", [convolutions(), products(), light_operators()], ids=["conv", "matmul", "light"]
)


@NETS
def test_a_built_plan_agrees_with_onnx_runtime(engine: Engine, net: Net) -> None:
    engine.posing_as("gpu").check(net)


@needs_oclgrind
@NETS
def test_no_option_strays_or_races(net: Net, tmp_path: Path) -> None:
    runs = [(TINY, None), *((DESKTOP, choices) for choices in every_option(net, DESKTOP))]
    for target, choices in runs:
        outputs, complaints = Trial.of(net, target, choices).grind(tmp_path)
        assert not complaints
        assert_agree(outputs, reference(net))


@needs_oclgrind
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_no_light_kernel_strays_or_races_on_odd_shapes(
    family: Callable[[Net, Draw], None], exhaustive: bool, tmp_path: Path
) -> None:
    if not exhaustive:
        pytest.skip("Slow: `make test-kernels` runs it.")
    net = odd_net(family, cases=6)
    # Optimised, some of these loops use llvm.assume, which Oclgrind 21.10 cannot interpret.
    outputs, complaints = Trial.of(net, DESKTOP).grind(tmp_path, "-cl-opt-disable")
    assert not complaints
    assert_agree(outputs, reference(net))


@needs_oclgrind
@pytest.mark.parametrize(
    ("sound", "broken", "complaint"),
    [
        ("barrier(CLK_LOCAL_MEM_FENCE);  // nobody", "//", "data race"),
        # This leaves the result as it was, since the extra rows are never stored.
        ("k < DEPTH && m < ROWS", "k < DEPTH && m <= ROWS", "Invalid read"),
    ],
    ids=["barrier", "bound"],
)
def test_oclgrind_catches_a_broken_kernel(
    sound: str, broken: str, complaint: str, tmp_path: Path
) -> None:
    net = Net()
    net.add("MatMul", net.input(9, 19), net.weights(19, 5))
    trial = Trial.of(net, DESKTOP)
    _, complaints = replace(trial, source=trial.source.replace(sound, broken)).grind(tmp_path)
    assert complaint in complaints


@given(
    st.builds(Product, *[st.integers(1, 5000)] * 4), st.integers(1, 1024), st.integers(1024, 65536)
)
def test_blocks_stay_within_the_devices_limits(
    product: Product, items: int, local_bytes: int
) -> None:
    blocks = best_blocks(product, replace(DESKTOP, group_items=items, local_bytes=local_bytes))
    assert blocks
    assert all(block.items <= items and 4 * block.local_words <= local_bytes for block in blocks)
