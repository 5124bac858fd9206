"""QDQ models on the engine's integer kernels. Answers must be exact, not merely close."""

import json
import shutil
from copy import copy
from dataclasses import replace

import numpy as np
import pytest

from duolane.backends.graph.passes import optimize
from duolane.backends.inspection.reference import run_as_written
from duolane.backends.opencl import probe
from duolane.backends.opencl.compiler.pipeline import lower_graph
from duolane.backends.opencl.compiler.quantized.chains import arrange
from duolane.backends.opencl.compiler.quantized.words import Words
from duolane.backends.opencl.dots import DOTS, PORTABLE
from duolane.backends.opencl.plan import Target
from tests.backends.opencl.oclgrind import Trial
from tests.backends.quantized import QuantizedNet, check_exactly

AVX2 = Target("cpu", 8, 16, 2, 1 << 30, dot="avx2")
SAME = {"pads": [1] * 4}


def with_target(engine, **changes):
    backend = copy(engine.backend)
    backend.target = replace(backend.target, **changes)
    return replace(engine, backend=backend)


def kernels(net, target=AVX2):
    calls = lower_graph(optimize(net.graph()), target)[0].calls
    return [call.kernel.name.rpartition("_")[0] for call in calls]


def layers():
    net = QuantizedNet()
    net.pair(
        net.conv(net.bytes(1, 3, 13, 11, zero=113), 3, 10, (7, 7), strides=[2, 2], pads=[3] * 4)
    )
    net.conv(net.bytes(2, 17, 10, 13, zero=7), 17, 21, (3, 3), **SAME)
    net.conv(net.bytes(1, 10, 7, 6), 5, 6, (2, 3), group=2, dilations=[2, 1], pads=[0, 1, 2, 0])
    net.pair(net.conv(net.bytes(1, 19, 9, 9, zero=0), 1, 19, (3, 3), group=19, **SAME), zero=3)
    unsigned = net.random_levels(9, 7, low=-40, high=215, axis=1, zero=40, dtype=np.uint8)
    net.add("MatMul", net.bytes(2, 5, 9, dtype=np.int8), unsigned)
    return net


def block(net):
    """A residual block, an inception block and a classifier's head."""
    x = net.bytes(1, 8, 8, 8, zero=99)
    branch = net.pair(net.conv(x, 8, 8, (1, 1)), zero=131)
    x = net.pair(net.add("Relu", net.add("Add", branch, x)), 2.0**-6, 0)
    pooled = net.pair(net.add("MaxPool", x, kernel_shape=[3, 3], **SAME), 2.0**-6, 0)
    parts = [net.pair(net.conv(each, 8, 12, (1, 1)), 2.0**-6, 77) for each in (x, pooled)]
    x = net.pair(net.add("Concat", *parts, axis=1), 2.0**-5, 41)
    x = net.pair(net.add("GlobalAveragePool", x), 2.0**-7)
    x = net.pair(net.add("Flatten", x), 2.0**-7)
    return net.add("Gemm", x, net.random_levels(5, 24), net.bias(5), transB=1)


def test_layers_and_blocks_are_exact(engine):
    net = layers()
    block(net)
    check_exactly(engine, net)


def test_a_block_stays_in_bytes_and_fuses():
    block(net := QuantizedNet())
    graph = optimize(net.graph())
    ops = ["Convert", "QConv", "MaxPool", "QConv", "QConv", "Concat", "GlobalAveragePool"]
    assert [node.op for node in graph.nodes] == [*ops, "Flatten", "QGemm"]
    assert all(graph.quantization(node.output) for node in graph.nodes[:-1])
    assert kernels(net).count("copy") == 1  # of the input to channels-last; the Concat needs none


def extremes(net):
    """Inputs of 255 against the largest weights, where a saturating sum would show."""
    random = np.random.default_rng(1)
    values = np.where(random.random((1, 16, 12, 12)) < 0.9, 255, 0).astype(np.float32)
    x = net.pair(net.feed(values), 1, 0)
    for kernel in (1, 3):
        weights = random.choice([-128, 127, 64, -64, 33], (16, 16, kernel, kernel))
        weights[:4] = np.reshape([127, -128, 64, 33], (4, 1, 1, 1))
        net.add("Conv", x, net.levels(weights))
    return net


def test_no_sum_saturates(engine):
    net = extremes(QuantizedNet())
    assert "winograd" in kernels(net)
    check_exactly(engine, net)


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "dot"), [("native", PORTABLE), ("arm", None), ("gpu", None)])
def test_every_family_and_dot_product_is_exact(engine, kernels, dot):
    engine = with_target(engine.posing_as(kernels), dot=dot)
    check_exactly(engine, extremes(layers()))


@pytest.mark.slow
@pytest.mark.parametrize("dot", ["avx512-vnni", "avx-vnni", "avx512", "avx2"])
def test_each_x86_dot_product_is_exact(engine, dot):
    own, (lanes,) = engine.backend.target, DOTS[dot].lanes
    if not own.host_threads or lanes > own.lanes or set(own.abilities).isdisjoint(DOTS[dot].needs):
        pytest.skip(f"It takes PoCL, and a processor with {dot}.")
    engine = with_target(engine.posing_as("native" if lanes == 16 else "avx2"), dot=dot)
    check_exactly(engine, extremes(layers()))


@pytest.mark.slow
def test_rarer_shapes_and_operators_are_exact(engine):
    net = QuantizedNet()
    large = net.bytes(1, 16, 41, 43, zero=0)
    net.pair(net.add("Add", net.pair(net.conv(large, 16, 16, (3, 3), **SAME)), large))
    small = net.random_levels(16, 16, 5, 5, low=-40, high=40, per_channel=False)
    net.add("Conv", net.bytes(1, 16, 7, 9), small, pads=[2] * 4)
    net.conv(net.bytes(1, 32, 7, 8, zero=5), 32, 20, (3, 3), **SAME)  # its weights come late
    net.conv(net.bytes(2, 3, 21, 18, zero=113), 3, 20, (7, 7), strides=[2, 2], pads=[3] * 4)
    assert kernels(net).count("winograd") == 4
    net.conv(net.bytes(2, 6, 17), 6, 4, (3,), strides=[3], auto_pad="SAME_UPPER")
    net.conv(net.bytes(1, 4, 5, 5), 1, 8, (3, 3), group=4)
    net.add(
        "Gemm", net.bytes(3, 6), net.random_levels(6, 4, axis=1), net.bias(4), alpha=0.5, beta=2.0
    )
    net.add("MatMul", net.bytes(6), net.add("Transpose", net.random_levels(4, 6)))
    net.add("MatMul", net.bytes(2, 3, 4), net.bytes(2, 4, 5))
    x = net.bytes(1, 5, 6, 6, dtype=np.int8, zero=120)
    net.pair(net.add("AveragePool", x, kernel_shape=[2, 2], count_include_pad=1, **SAME), zero=9)
    net.pair(net.add("Clip", net.conv(x, 5, 5, (1, 1)), net.scalar(-1), net.scalar(0.5)), zero=33)
    net.pair(net.add("Mul", net.pair(net.add("Abs", x)), net.bytes(1, 5, 1, 1)))
    net.add("Concat", x, net.bytes(1, 2, 6, 6), net.input(1, 1, 6, 6), axis=1)
    net.pair(net.add("Transpose", x, perm=[0, 2, 3, 1]), 2.0**-4)
    # Integers as the model's own input and output, and a scale for each channel.
    raw = net.feed(np.arange(-128, 128, dtype=np.int8).reshape(1, 4, 8, 8))
    signed = net.scalar(2.0**-6), net.constant(np.int8(-3))
    net.add(
        "QuantizeLinear", net.conv(net.add("DequantizeLinear", raw, *signed), 4, 4, (1, 1)), *signed
    )
    each = net.constant(np.float32([0.5, 0.25, 1, 2])), net.constant(np.int8([1, -2, 0, 9]))
    net.add("QuantizeLinear", net.add("DequantizeLinear", raw, *signed), *each)
    check_exactly(engine, net)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "gpu"])
def test_functions_of_bytes_are_within_a_step(engine, kernels):
    net = QuantizedNet()
    x = net.bytes(1, 19, 4, 4)
    for beta in (0.75, 0.6):
        net.pair(net.add("LRN", x, size=5, alpha=0.5, beta=beta))
    net.pair(net.add("Sigmoid", net.pair(net.conv(x, 19, 9, (1, 1)))))
    net.pair(net.add("Softmax", x))
    check_exactly(engine.posing_as(kernels), net, atol=2.0**-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_the_gpu_kernels_stay_in_bounds_and_do_not_race(tmp_path):
    block(net := layers())
    target = Target("gpu", 1, 64, 4, 1 << 30, group_items=64, local_bytes=16 << 10)
    outputs, complaints = Trial.of(net, target).grind(tmp_path)
    assert not complaints
    for name, expected in run_as_written(net.model(), net.feeds, 1).items():
        np.testing.assert_array_equal(outputs[name], expected)


@pytest.mark.parametrize("limit", [20, 63, 127, 255])
def test_chains_keep_every_weight_and_cannot_overflow(limit):
    weights = np.random.default_rng(limit).integers(-limit, limit + 1, (30, 16, 4), np.int16)
    panels = arrange(Words(np.arange(30), weights), 1, 8, (2, 1), narrow=True)
    parts = panels.weights.view(np.int8).astype(int)
    rebuilt = np.zeros(weights.shape, int)
    for stretch, (start, end) in enumerate(zip(panels.bounds, panels.bounds[1:], strict=False)):
        panel, single = divmod(stretch, 2)
        np.add.at(
            rebuilt[:, 8 * panel : 8 * panel + 8], panels.offsets[start:end], parts[start:end]
        )
        sums = parts[start:end].reshape(-1, 1 if single else 2, 16, 2)
        for side in (sums, -sums):
            assert 255 * side.clip(0).sum((1, 3)).max(initial=0) < 2**15
    np.testing.assert_array_equal(rebuilt, weights)


def test_a_sum_that_could_pass_32_bits_is_left_to_floats():
    def ops(depth):
        net = QuantizedNet()
        net.add("MatMul", net.bytes(1, depth), net.levels(np.full((depth, 1), 127), axis=1))
        return {node.op for node in optimize(net.graph()).nodes}

    assert "QGemm" in ops(66_000)
    assert "MatMul" in ops(67_000)


def test_winograd_is_not_used_where_it_could_wrap():
    def used(channels, kernel):
        net = QuantizedNet()
        weights = net.levels(np.full((16, channels, kernel, kernel), 127))
        net.add("Conv", net.bytes(1, channels, 14, 14), weights)
        return "winograd" in kernels(net)

    assert used(115, 3)
    assert not used(116, 3)  # the sum could pass 26 bits
    assert not used(16, 5)  # a transformed weight would pass 16


def test_the_probe_refuses_wrong_answers_and_code_that_does_not_build(engine, monkeypatch):
    driver, target = engine.backend.driver, replace(engine.backend.target, dot=PORTABLE)
    assert probe.check_dot(driver, target) is None
    monkeypatch.setitem(DOTS, PORTABLE, replace(DOTS[PORTABLE], shift=128))
    assert probe.check_dot(driver, target) == "their answers are wrong"
    foreign = "avx_vnni" if "asimddp" in target.abilities else "asimddp"
    lanes = 8 if foreign == "avx_vnni" else 4
    assert probe.find_dot(driver, replace(target, lanes=lanes, abilities=(foreign,))) == PORTABLE


def test_the_probe_finds_what_the_driver_has(engine):
    driver, own = engine.backend.driver, engine.backend.target
    if "cl_khr_integer_dot_product" in own.abilities:
        assert probe.find_dot(driver, engine.posing_as("gpu").backend.target) == "khr"
    elif "avx2" in own.abilities and own.host_threads:
        assert probe.find_dot(driver, own).startswith("avx")
    else:
        pytest.skip("nothing is known of this driver's dot products")


def test_a_quantized_model_runs_in_tiles(engine):
    net = QuantizedNet()
    x = net.pair(net.conv(net.bytes(1, 4, 96, 96), 4, 8, (3, 3), **SAME))
    net.conv(x, 8, 2, (3, 3), **SAME)
    folder = check_exactly(engine, net, memory_budget_bytes=100_000)
    assert json.loads((folder / "plan.json").read_text())["tiling"]
