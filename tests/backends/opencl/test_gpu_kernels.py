"""The GPU family against ONNX Runtime: on the CPU's driver, and under Oclgrind."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duolane.backends.graph.importer import import_model
from duolane.backends.graph.packing.rules import pack
from duolane.backends.graph.passes import COMMON_PASSES, FUSIONS, optimize
from duolane.backends.inspection.reference import run_as_written
from duolane.backends.opencl.compiler.gpu.blocks import best_blocks
from duolane.backends.opencl.compiler.pipeline import compile_graph
from duolane.backends.opencl.compiler.products import Product
from duolane.backends.opencl.plan import Target
from duolane.backends.opencl.runtime.packed import bookkeeping
from tests import onnx_models
from tests.backends.engine import Engine, assert_agree, reference
from tests.backends.graphs import Net
from tests.backends.opencl.oclgrind import Trial
from tests.backends.opencl.odd_shapes import FAMILIES, Draw, odd_net
from tests.backends.opencl.test_halves import classifier as half_classifier
from tests.encoders import LIMIT, by_distance, encoder, tokens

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


def attention() -> Net:
    """More keys than one chunk, a head that is wider than one slab, and masked keys."""
    net = Net()
    mask = np.where(np.arange(70) <= 3 * np.arange(19)[:, None], 0, -np.inf).astype(np.float32)
    keys = net.add("Transpose", net.input(1, 70, 67), perm=[0, 2, 1])
    scores = net.add("Mul", net.add("MatMul", net.input(1, 19, 67), keys), net.scalar(0.1))
    shares = net.add("Softmax", net.add("Add", scores, net.feed(mask)))
    net.add("MatMul", shares, net.input(1, 70, 69))
    return net


def packed_graph(onnx_model, token_shapes, capacity):
    graphs = [
        import_model(onnx_model, {name: (1, n, *shape) for name, shape in token_shapes.items()})
        for n in (LIMIT, 3)
    ]
    graph, _ = pack(*(optimize(each, COMMON_PASSES) for each in graphs), (LIMIT, 3), capacity)
    return replace(optimize(graph, FUSIONS), usual_rows=capacity)


def every_option(net: Net, target: Target) -> list[dict[str, str]]:
    """Sets of choices that between them take each layer through all that the tuner may try."""
    decisions = compile_graph(optimize(net.graph()), target).decisions
    turns = range(max((len(decision.options) for decision in decisions), default=1))
    return [{d.signature: d.options[turn % len(d.options)] for d in decisions} for turn in turns]


QUICK = pytest.param(products(), id="matmul"), pytest.param(light_operators(), id="light")
CONV = pytest.param(convolutions(), id="conv")
SLOW_CONV = pytest.param(convolutions(), id="conv", marks=pytest.mark.slow)  # for PoCL to compile
WIDE = pytest.param(attention(), id="attention", marks=pytest.mark.slow)


@pytest.mark.parametrize("net", [SLOW_CONV, *QUICK, WIDE])
def test_a_built_plan_agrees_with_onnx_runtime(engine: Engine, net: Net) -> None:
    engine.posing_as("gpu").check(net)


@needs_oclgrind
@pytest.mark.parametrize("net", [CONV, *QUICK, WIDE])
def test_no_option_strays_or_races(net: Net, exhaustive: bool, tmp_path: Path) -> None:
    options = every_option(net, DESKTOP) if exhaustive else [None]
    for target, choices in [(TINY, None), *((DESKTOP, choices) for choices in options)]:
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


@needs_oclgrind
@pytest.mark.slow
def test_no_packed_kernel_strays_or_races(tmp_path: Path) -> None:
    onnx_model = encoder(mask="biased", biases=by_distance())
    members = [tokens(length, seed=length) for length in (1, 35, 2)]
    lengths = [member["input_ids"].size for member in members]
    graph = packed_graph(onnx_model, dict.fromkeys(members[0], ()), (sum(lengths), len(lengths)))
    feeds = {name: np.concatenate([m[name] for m in members], axis=1) for name in members[0]}
    feeds |= bookkeeping(lengths)
    outputs, complaints = Trial.of_graph(graph, feeds, DESKTOP).grind(tmp_path)
    assert not complaints
    expected = np.stack([onnx_models.reference(onnx_model, member)["pooled"] for member in members])
    assert_agree({"pooled": outputs["pooled"]}, {"pooled": expected})


@needs_oclgrind
@pytest.mark.slow
def test_no_kernel_for_halves_strays_or_races(tmp_path: Path) -> None:
    net = half_classifier()
    outputs, complaints = Trial.of(net, DESKTOP).grind(tmp_path)
    assert not complaints
    for name, expected in run_as_written(net.model(), net.feeds, 1).items():
        np.testing.assert_allclose(outputs[name], expected, atol=4e-3 * np.abs(expected).max())


def test_a_networks_branches_share_launches() -> None:
    net = Net()
    x = net.input(1, 16, 14, 14)
    branches = [net.add("Conv", x, net.weights(8, 16, 1, 1))]
    for side in (3, 5):
        reduced = net.add("Relu", net.add("Conv", x, net.weights(8, 16, 1, 1)))
        branches.append(
            net.add("Conv", reduced, net.weights(8, 8, side, side), pads=[side // 2] * 4)
        )
    net.add("GlobalAveragePool", net.add("Concat", *branches, axis=1))
    launches = compile_graph(optimize(net.graph()), DESKTOP).plan.launches
    assert [len(launch.layers) for launch in launches] == [3, 2, 1]


def test_a_merged_launch_has_every_group_of_its_layers_at_any_count() -> None:
    onnx_model = onnx_models.model(
        """(float[N, L, 8] x) => (float[N, 1, 8] y, float[N, L, 8] a, float[N, L, 8] b) {
            a = MatMul(x, w)
            b = MatMul(x, w)
            low = ReduceMin<axes = [1]>(x)
            high = ReduceMax<axes = [1]>(x)
            y = Sub(high, low)
        }""",
        w=onnx_models.normal(8, 8),
    )
    graph = packed_graph(onnx_model, {"x": (8,)}, (512, 128))
    merged, apart = (compile_graph(graph, DESKTOP, merges=m).plan.launches for m in (True, False))
    assert len(merged) < len(apart)
    for count in range(1, 129):
        ours, wanted = (
            sum(-(-each.extent.items(count) // each.group[0]) for each in launches)
            for launches in (merged, apart)
        )
        assert ours == wanted


def test_a_small_layer_is_spread_over_a_large_gpu_and_a_large_one_gets_large_blocks() -> None:
    large_gpu = replace(DESKTOP, threads=132)
    one, batch = (Product(1, 14 * 14 * rows, 9 * 256, 256) for rows in (1, 128))
    assert best_blocks(one, large_gpu)[0].count(one) > large_gpu.threads / 2
    assert best_blocks(batch, large_gpu)[0].rows_each == 8


@given(
    st.builds(Product, *[st.integers(1, 5000)] * 4), st.integers(1, 1024), st.integers(1024, 65536)
)
def test_blocks_stay_within_the_devices_limits(
    product: Product, items: int, local_bytes: int
) -> None:
    blocks = best_blocks(product, replace(DESKTOP, group_items=items, local_bytes=local_bytes))
    assert blocks
    assert all(block.items <= items and 4 * block.local_words <= local_bytes for block in blocks)
