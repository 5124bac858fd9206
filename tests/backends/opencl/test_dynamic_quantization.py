"""Models that find their activations' scales at run time, and the check that their plans pass."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.graph.passes import optimize
from duolane.backends.inspection import built_model
from duolane.backends.inspection.layer_check import check_layers
from duolane.backends.inspection.reference import has_low_precision, reference_for, run_as_written
from duolane.backends.inspection.verification import verify
from duolane.backends.opencl.compiler.families import obstacles, partition
from duolane.models.errors import UnsupportedModel
from duolane.models.processing.compare import difference
from duolane.models.spec import Tensors
from tests.backends.contrib import ContribNet
from tests.backends.engine import Engine, assert_agree
from tests.backends.hybrid_check import Hybrid


def quantized(net: ContribNet, x: str) -> list[str]:
    return net.add_several("DynamicQuantizeLinear", x, outputs=3)


def dense(net: ContribNet, x: str, weights: str, scales: str, zeros: str = "") -> str:
    """A layer as ONNX Runtime's quantizer writes it."""
    y, scale, zero = quantized(net, x)
    sums = net.add("Cast", net.add("MatMulInteger", y, weights, zero, zeros), to=TensorProto.FLOAT)
    return net.add("Mul", sums, net.add("Mul", scale, scales))


def fused_dense(net: ContribNet, x: str, weights: str, scales: str) -> str:
    return net.fused("DynamicQuantizeMatMul", x, weights, scales)


def check(engine: Engine, net: ContribNet) -> None:
    with closing(load_now(engine.backend, engine.build(net))) as runner:
        assert_agree(runner.run(net.feeds), run_as_written(net.model(), net.feeds, 1))


def test_the_range_always_includes_zero(engine: Engine) -> None:
    net = ContribNet(opset=11)
    for values in ([0, 0, 0], [[1, 2.5], [7, 3]], [-1, -2.5, -7], 3):
        quantized(net, net.feed(np.array(values, np.float32)))
    quantized(net, net.input(2, 3, 19))
    check(engine, net)


def test_products_take_either_sign_of_weights_and_any_zero_point(engine: Engine) -> None:
    net = ContribNet(opset=11)
    x, signed = net.input(2, 3, 20), net.levels(20, 9)
    unsigned, zeros = net.levels(20, 9, dtype=np.uint8), net.levels(9, dtype=np.uint8)
    dense(net, x, signed, net.scales())
    dense(net, x, unsigned, net.scales(9), zeros)
    dense(net, net.input(20), signed, net.scales(9), net.levels())
    y, scale, zero = quantized(net, x)
    net.add("MatMulInteger", y, signed)
    net.add("MatMulInteger", y, unsigned, net.levels(dtype=np.uint8))
    bytes_ = net.feed(np.arange(-120, 120, 6, np.int8).reshape(2, 20))
    net.add("MatMulInteger", bytes_, signed, net.feed(np.array(-7, np.int8)))
    net.fused("MatMulIntegerToFloat", y, signed, scale, net.scales(9), zero, "", net.weights(9))
    net.fused("MatMulIntegerToFloat", y, signed, net.scales(), scale, zero)
    net.fused("DynamicQuantizeMatMul", x, unsigned, net.scales(9), zeros, net.weights(9))
    fused_dense(net, x, signed, net.scales(9))
    inputs = y, net.levels(20, 24), net.weights(24), scale, net.scales(24), net.integers([3, 2])
    net.fused("QAttention", *inputs, zero, num_heads=2)
    check(engine, net)


def test_quantized_embeddings(engine: Engine) -> None:
    net = ContribNet(opset=11)
    ids, segments = net.integers([[3, 8, 0], [4, 4, 7]]), net.integers([[0, 0, 1], [0, 1, 1]])
    tables = [net.levels(*shape, dtype=np.uint8) for shape in ((9, 8), (5, 8), (2, 8), (8,), (8,))]
    scales, zeros = [net.scales() for _ in tables], [net.levels(dtype=np.uint8) for _ in tables]
    net.add("DequantizeLinear", net.add("Gather", tables[0], ids), scales[0], zeros[0])
    inputs = ids, segments, *tables, segments, *scales, *zeros
    net.add_several("QEmbedLayerNormalization", *inputs, outputs=2, domain="com.microsoft")
    check(engine, net)


def test_a_layer_is_one_integer_product_with_the_rest_as_its_epilogue() -> None:
    net = ContribNet()
    y = dense(net, net.input(2, 3, 20), net.levels(20, 9), net.scales())
    net.add("Relu", net.add("Add", y, net.weights(9)), output="y")
    assert optimize(net.graph()).producers()["y"].op == "QGemm"


def test_sums_that_floats_would_round_are_declined_if_they_stay_integers(engine: Engine) -> None:
    net = ContribNet()
    x, weights = net.input(2, 600), net.constant(np.full((600, 2), 127, np.int8))
    dense(net, x, weights, net.scales())
    net.add("MatMulInteger", quantized(net, x)[0], weights)
    (reason,) = obstacles(net.graph(), engine.backend.target).values()
    assert "too large to be exact" in reason


def test_the_reference_never_saturates() -> None:
    net = ContribNet()
    x, weights = net.feed(np.ones((1, 64), "f")), net.constant(np.full((64, 1), 127, np.int8))
    dense(net, x, weights, net.scalar(1))
    fused_dense(net, x, weights, net.scalar(1))
    for result in run_as_written(net.model(), net.feeds, 1).values():
        assert result.item() == pytest.approx(64 * 127)


def two_layers(layer) -> tuple[ContribNet, str]:
    net = ContribNet(opset=11)
    x = net.add("Relu", layer(net, net.input(2, 8, 32), net.levels(32, 32), net.scales(32)))
    layer(net, x, last := net.levels(32, 16), net.scales(16))
    return net, last


def check_plan(hybrid: Hybrid, net: ContribNet, built_from: onnx.ModelProto, folder) -> None:
    folder.mkdir()
    onnx.save(built_from, path := folder.with_suffix(".onnx"))
    hybrid.backend.build(BuildRequest(path, net.shapes), folder)
    divided = partition(graph := net.graph(), hybrid.backend.engine.target)
    with closing(hybrid.backend.tracer(divided, folder)) as plan:
        check_layers(net.model(), graph, divided, plan, [net.feeds])


@pytest.mark.parametrize("layer", [dense, fused_dense])
def test_the_check_at_load_tells_a_wrong_weight(hybrid: Hybrid, tmp_path, layer) -> None:
    net, weights = two_layers(layer)
    check_plan(hybrid, net, net.model(), tmp_path / "right")
    flawed = net.model()
    (tensor,) = (each for each in flawed.graph.initializer if each.name == weights)
    values = numpy_helper.to_array(tensor).copy()
    values[3, 5] ^= 64
    tensor.CopyFrom(numpy_helper.from_array(values, weights))
    with pytest.raises(UnsupportedModel, match="disagrees"):
        check_plan(hybrid, net, flawed, tmp_path / "wrong")


@dataclass
class RoundingPlan:
    """A DynamicQuantizeLinear that moves each value by `offset` steps before it rounds."""

    layers: list[str]
    offset: float

    def trace(self, inputs: Tensors, names: Collection[str]) -> Tensors:
        (x,) = inputs.values()
        scale = np.ptp(x) / np.float32(255)
        zero = np.rint(-x.min() / scale + self.offset)
        y = np.clip(np.rint(x / scale + self.offset) + zero, 0, 255)
        return dict(zip(self.layers, map(np.asarray, (y, scale, zero)), strict=True))


def test_the_check_at_load_allows_ties_and_nothing_more(engine: Engine) -> None:
    net = ContribNet()
    # The zero point and every tenth value lie half way between two steps.
    layers = quantized(net, net.feed(np.linspace(-127.5, 127.5, 2551, dtype=np.float32)))
    model, graph = net.model(), net.graph()
    divided = partition(graph, engine.backend.target)
    for offset in (-0.01, 0.01):
        check_layers(model, graph, divided, RoundingPlan(layers, offset), [net.feeds])
    with pytest.raises(UnsupportedModel, match=r"\(DynamicQuantizeLinear\) is off"):
        check_layers(model, graph, divided, RoundingPlan(layers, 0.15), [net.feeds])


@pytest.mark.parametrize("layer", [dense, fused_dense])
def test_the_outputs_tolerance_is_measured(layer) -> None:
    net = ContribNet(opset=11)
    x = net.input(8, 64)
    for _ in range(6):
        x = net.add("Sin", layer(net, x, net.levels(64, 64), net.scales(64)))
    assert has_low_precision(net.model())
    reference = reference_for(net.model(), net.feeds, 1)
    assert 0.03 < np.max(reference.slack[x]) < 0.5
    assert difference(reference.outputs, {x: reference.outputs[x][::-1]}, reference.slack)


@pytest.mark.parametrize("layer", [dense, fused_dense])
def test_inspect_verifies_a_right_plan(hybrid: Hybrid, tmp_path, layer) -> None:
    net, _ = two_layers(layer)
    onnx.save(net.model(), path := tmp_path / "model.onnx")
    built = built_model.build(hybrid.backend, BuildRequest(path, net.shapes), net.model())
    with closing(built.runner):
        assert not any(check.difference for check in verify(built, net.feeds))
