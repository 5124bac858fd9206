"""Images whose activations are over the budget run in tiles, and give the same result."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from duolane.backends.base import load_now
from duolane.backends.graph.passes import optimize
from duolane.backends.graph.tiling.tiler import Fitted
from duolane.backends.opencl.compiler.pipeline import compile_graph, compile_within
from duolane.backends.opencl.plan import Plan, Target
from duolane.models.errors import BadInput, UnsupportedModel
from tests.backends.engine import Engine
from tests.backends.graphs import Net

KIB = 1 << 10
TARGET = Target("cpu", 8, 16, 2, 1 << 40)


def plan_in(folder: Path) -> Plan:
    return msgspec.json.decode((folder / "plan.json").read_bytes(), type=Plan)


def fitted(net: Net, budget_bytes: int) -> Fitted:
    return compile_within(
        net.graph(), budget_bytes, lambda graph: compile_graph(optimize(graph), TARGET)
    )


def conv(net: Net, x: str, inputs: int, outputs: int, side: int = 3, **attributes: object) -> str:
    weights, bias = net.weights(outputs, inputs, side, side), net.weights(outputs)
    return net.add("Conv", x, weights, bias, **({"pads": [side // 2] * 4} | attributes))


def test_an_encoder_and_decoder_with_skips(engine: Engine) -> None:
    net = Net()
    skip = net.add("Relu", conv(net, net.input(1, 3, 150, 202), 3, 8))
    x = net.add("MaxPool", skip, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.add("Add", conv(net, x, 8, 8, dilations=[2, 3], pads=[2, 3, 2, 3]), x)
    x = net.add("ConvTranspose", x, net.weights(8, 4, 4, 2), strides=[2, 2], pads=[1, 0, 1, 0])
    conv(net, net.add("Concat", x, skip, axis=1), 12, 2)
    plan = plan_in(engine.check(net, memory_budget_bytes=600 * KIB))
    assert plan.tiling and min(plan.tiling.counts) > 1 and not plan.tiling.has_rest
    assert plan.activation_bytes <= 600 * KIB


def test_resizing_padding_and_cropping(engine: Engine) -> None:
    net = Net()
    x = net.add(
        "Pad", net.input(1, 4, 125, 132), net.constant([0, 0, 3, 0, 0, 0, 2, 4]), mode="reflect"
    )
    x = net.add("Slice", x, *map(net.constant, ([1, 4], [999, -2], [2, 3], [2, 1])))
    x = net.add("Resize", x, "", net.constant(np.float32([1, 1, 3, 0.5])), mode="linear")
    x = net.add("Resize", x, "", "", net.constant([1, 4, 195, 130]), mode="nearest")
    x = net.add("Softmax", net.add("DepthToSpace", conv(net, x, 4, 12), blocksize=2), axis=1)
    net.add("ReduceMax", x, axes=[1], keepdims=0)
    plan = plan_in(engine.check(net, memory_budget_bytes=600 * KIB))
    assert plan.tiling and min(plan.tiling.counts) > 1 and not plan.tiling.has_rest


def test_a_classifiers_head_runs_on_the_stitched_features(engine: Engine) -> None:
    net = Net()
    x = conv(net, net.input(2, 3, 131, 157), 3, 16, 5, strides=[2, 2])
    x = net.add("AveragePool", x, kernel_shape=[4, 4], strides=[4, 3], pads=[1] * 4, ceil_mode=1)
    x = net.add("Flatten", net.add("GlobalMaxPool", net.add("Tanh", x, output="features")))
    net.add("Gemm", x, net.weights(16, 5), net.input(2, 5), output="logits")
    folder = engine.check(net, "logits", "features", memory_budget_bytes=400 * KIB)
    assert plan_in(folder).tiling.has_rest
    with closing(load_now(engine.backend, folder)) as runner, pytest.raises(BadInput, match="131"):
        runner.run(net.feeds | {"input0": np.zeros((2, 3, 132, 157), np.float32)})
    (folder / "rest" / "weights.bin").unlink()
    with pytest.raises(UnsupportedModel, match="damaged"):
        load_now(engine.backend, folder)


def test_the_devices_own_limit_tiles_a_long_signal(
    engine: Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    net = Net()
    x = net.add("Transpose", net.input(1, 4001, 3), perm=[0, 2, 1])
    x = net.add("Conv", x, net.weights(16, 3, 9), strides=[3], auto_pad="SAME_LOWER")
    net.add("Mul", x, net.input(1, 16, 1))
    target = replace(engine.backend.target, max_buffer_bytes=32 * KIB)
    monkeypatch.setattr(engine.backend, "target", target)
    plan = plan_in(engine.check(net))
    assert plan.tiling and plan.arena_bytes <= 32 * KIB


def test_a_model_within_the_budget_is_not_tiled() -> None:
    net = Net()
    conv(net, net.input(1, 3, 64, 64), 3, 8)
    arena_bytes = fitted(net, 1 << 30).main.plan.arena_bytes
    assert fitted(net, arena_bytes).main.plan.tiling is None
    assert fitted(net, arena_bytes - 1).main.plan.tiling


def test_tensors_too_large_to_index_are_tiled_too() -> None:
    net = Net()
    image = net.feed(np.broadcast_to(np.float32(0), (1, 3, 4096, 4096)))
    conv(net, conv(net, image, 3, 128), 128, 1)
    plan = fitted(net, 1 << 40).main.plan
    assert plan.tiling and 128 * np.prod(plan.inputs[0].shape[2:]) < 2**31


def test_a_node_that_needs_the_whole_image_is_named() -> None:
    net = Net()
    x = conv(net, net.input(1, 3, 200, 200), 3, 16)
    net.add("Mul", x, net.add("GlobalAveragePool", x, output="squeeze"))
    with pytest.raises(UnsupportedModel, match=r"cannot run in tiles.*GlobalAveragePool.*squeeze"):
        fitted(net, 1000 * KIB)


def test_a_constant_that_varies_over_the_image_stops_the_tiling() -> None:
    net = Net()
    net.add("Add", conv(net, net.input(1, 3, 200, 200), 3, 16), net.weights(200, 1))
    with pytest.raises(UnsupportedModel, match=r"cannot run in tiles.*Add"):
        fitted(net, 1000 * KIB)


def test_a_resize_that_depends_on_the_images_size_stops_the_tiling() -> None:
    net = Net()
    x, scales = conv(net, net.input(1, 3, 100, 100), 3, 16), net.constant(np.float32([1, 1, 2, 2]))
    net.add("Resize", x, "", scales, coordinate_transformation_mode="align_corners")
    with pytest.raises(UnsupportedModel, match=r"cannot run in tiles.*Resize"):
        fitted(net, 1000 * KIB)


def test_a_budget_below_the_smallest_tile_says_what_would_do() -> None:
    net = Net()
    conv(net, net.input(1, 3, 200, 200), 3, 16, 31)
    with pytest.raises(UnsupportedModel, match=r"smallest that its halos allow, need 0\.\d+ MiB"):
        fitted(net, 4 * KIB)
