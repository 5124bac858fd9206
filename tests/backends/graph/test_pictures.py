"""A plan for one size of picture serves larger ones, but only where that is exact."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from duolane.backends.base import BuildRequest, Runner, load_now
from duolane.backends.graph.tiling.pictures import picture_sizes
from duolane.backends.graph.tiling.sizes import PictureSizes, trial_shapes
from duolane.backends.graph.tiling.stitching import AnySizeRunner
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.errors import BadInput
from duolane.models.spec import Shapes, Tensors
from tests.backends.engine import assert_agree
from tests.backends.graph.test_halos import add_layer
from tests.backends.graphs import Net
from tests.backends.hybrid_check import Hybrid


class Tile:
    """ONNX Runtime, held to one size as a plan is."""

    def __init__(self, model: onnx.ModelProto, shapes: Shapes) -> None:
        self.runner, self.shapes = on_host(model), shapes
        self.calls: list[Tensors] = []

    def run(self, inputs: Tensors) -> Tensors:
        assert {name: array.shape for name, array in inputs.items()} == self.shapes
        assert all(array.flags.c_contiguous for array in inputs.values())
        self.calls.append(inputs)
        return self.runner.run(inputs)

    def close(self) -> None:
        self.runner.close()


def on_host(model: onnx.ModelProto) -> Runner:
    return SessionRunner(open_session(model.SerializeToString(), 1))


def variable(net: Net, *axes: int) -> onnx.ModelProto:
    model = net.model()
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if axis in (axes or (2, 3)):
                dim.dim_param = f"{value.name}_{axis}"
    return model


def noise(shapes: Shapes) -> Tensors:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def check(model: onnx.ModelProto, sizes: PictureSizes | None, *more: Shapes) -> None:
    assert sizes
    tile, whole = Tile(model, sizes.inputs), on_host(model)
    for shapes in (*trial_shapes(sizes), *more):
        tile.calls.clear()
        assert sizes.accepts(shapes)
        assert_agree(AnySizeRunner(tile, sizes).run(noise(shapes)), whole.run(noise(shapes)))
        assert len(tile.calls) == sizes.cost(shapes)


def conv(net: Net, x: str, side: int = 3, **attributes: object) -> str:
    return net.add("Conv", x, net.weights(2, 2, side, side), pads=[side // 2] * 4, **attributes)


def side_of(net: Net, x: str, axis: int) -> str:
    return net.add("Gather", net.add("Shape", x), net.constant(axis))


def real(net: Net, x: str) -> str:
    return net.add("Cast", x, to=onnx.TensorProto.FLOAT)


def u_net() -> Net:
    """As exporters write it, with the sizes of its Resize read from the skip connection."""
    net = Net()
    skip = net.add("Relu", conv(net, net.input(1, 2, 48, 64)))
    x = conv(net, conv(net, skip, strides=[2, 2]))
    x = net.add("Resize", x, "", "", net.add("Shape", skip), mode="linear")
    conv(net, net.add("Add", x, skip, output="joined"))
    return net


@settings(max_examples=60)
@given(st.data())
def test_tiles_add_up_to_a_picture_of_any_accepted_size(data: st.DataObject) -> None:
    net = Net()
    x = net.input(1, 2, data.draw(st.integers(64, 100)), data.draw(st.integers(64, 100)))
    for _ in range(3):
        x = add_layer(net, x, data)
    model = variable(net)
    sizes = picture_sizes(model, net.shapes)
    assume(sizes)
    growth = [data.draw(st.integers(0, 2 * side.step_units + 1)) for side in sizes.sides]
    check(model, sizes, sizes.grown(sizes.inputs, growth))


@pytest.mark.parametrize("host_nodes", [(), ("joined",)])
def test_an_opencl_plan_is_the_tile(
    hybrid: Hybrid, tmp_path: Path, host_nodes: tuple[str, ...]
) -> None:
    net = u_net()
    model = variable(net)
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path := tmp_path / "model.onnx")
    (folder := tmp_path / "plan").mkdir()
    report = hybrid.backend.build(BuildRequest(path, net.shapes, host_nodes), folder)
    assert bool(report.nodes_on_host) == bool(host_nodes)
    sizes = picture_sizes(model, net.shapes)
    with closing(AnySizeRunner(load_now(hybrid.backend, folder), sizes)) as runner:
        for shapes in (net.shapes, *trial_shapes(sizes)):
            assert_agree(runner.run(noise(shapes)), on_host(model).run(noise(shapes)))


def test_the_tiles_own_size_passes_straight_through() -> None:
    net = u_net()
    tile, sizes = Tile(variable(net), net.shapes), picture_sizes(variable(net), net.shapes)
    AnySizeRunner(tile, sizes).run(net.feeds)
    assert tile.calls[0] is net.feeds and sizes.cost(net.shapes) == 1


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 46, 64), (1, 2, 48, 65), (2, 2, 48, 64), (1, 3, 48, 64), (2, 48), (1, 2, 48, 1 << 16)],
)
def test_other_shapes_are_bad_input(shape: tuple[int, ...]) -> None:
    net = u_net()
    sizes = picture_sizes(variable(net), net.shapes)
    assert not sizes.accepts({"input0": shape}) and not sizes.accepts({})
    with pytest.raises(BadInput, match=r"from .*48, 64.* steps of \(2, 2\)"):
        AnySizeRunner(Tile(variable(net), net.shapes), sizes).run(noise({"input0": shape}))


def test_only_the_sides_that_are_declared_variable_may_grow() -> None:
    net = u_net()
    assert picture_sizes(net.model(), net.shapes) is None
    assert picture_sizes(variable(net, 0), net.shapes) is None
    assert picture_sizes(variable(net, 0, 2, 3), {"input0": (2, 2, 48, 64)}) is None
    sizes = picture_sizes(variable(net, 3), net.shapes)
    assert not sizes.accepts({"input0": (1, 2, 50, 64)})
    check(variable(net, 3), sizes)


def test_channels_last_with_same_padding_and_every_axis_variable() -> None:
    net = Net()
    x = net.add("Transpose", net.input(1, 41, 50, 2), perm=[0, 3, 1, 2])
    x = net.add("Conv", x, net.weights(2, 2, 4, 4), strides=[2, 3], auto_pad="SAME_UPPER")
    net.add("ArgMax", x, axis=1, keepdims=0)
    sizes = picture_sizes(model := variable(net, 0, 1, 2, 3), net.shapes)
    check(model, sizes, {"input0": (1, 101, 53, 2)})
    assert not sizes.accepts({"input0": (1, 42, 50, 2)})  # it would be padded differently


def test_a_second_picture_grows_with_the_first_and_a_scalar_does_not() -> None:
    net = Net()
    x = net.add("Mul", conv(net, net.input(1, 2, 40, 40), strides=[2, 2]), net.input(1, 1, 20, 20))
    net.add("Mul", x, net.feed(np.array(2, np.float32)))
    sizes = picture_sizes(model := variable(net), net.shapes)
    check(model, sizes)
    assert not sizes.accepts({**net.shapes, "input0": (1, 2, 42, 40)})


def coordinates(net: Net, x: str) -> str:
    columns = net.add("Range", net.constant(0), side_of(net, x, 3), net.constant(1))
    grid = net.add("Add", columns, net.add("Unsqueeze", columns, net.constant([1])))
    return net.add("Add", x, real(net, grid))


def aspect_ratio(net: Net, x: str) -> str:
    return net.add("Mul", x, net.add("Div", *(real(net, side_of(net, x, a)) for a in (2, 3))))


def halved_if_large(net: Net, x: str) -> str:
    is_large = net.add("Greater", side_of(net, x, 2), net.constant(4000))
    return net.add("Mul", x, net.add("Where", is_large, net.scalar(0.5), net.scalar(1)))


def by_sevenths(net: Net, x: str) -> str:
    sizes = net.add("Div", net.add("Shape", x), net.constant([1, 1, 7, 7]))
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return net.add("Resize", x, "", "", sizes, **placing)


def aligned_corners(net: Net, x: str) -> str:
    scales = net.constant(np.float32([1, 1, 2, 2]))
    return net.add("Resize", x, "", scales, coordinate_transformation_mode="align_corners")


REFUSED: dict[str, Callable[[Net, str], object]] = {
    "global pooling": lambda net, x: net.add("Mul", x, net.add("GlobalAveragePool", x)),
    "instance norm": lambda net, x: net.add(
        "InstanceNormalization", x, net.weights(2), net.weights(2)
    ),
    "batch statistics": lambda net, x: net.add_several(
        "BatchNormalization", x, *(net.weights(2) for _ in range(4)), outputs=3, training_mode=1
    ),
    "pool indices": lambda net, x: net.add_several("MaxPool", x, outputs=2, kernel_shape=[2, 2]),
    "fixed Resize": lambda net, x: net.add("Resize", x, "", "", net.constant([1, 2, 168, 168])),
    "fixed Reshape": lambda net, x: net.add("Reshape", x, net.constant([2, 84, 84])),
    "fixed ConvTranspose": lambda net, x: net.add(
        "ConvTranspose", x, net.weights(2, 2, 2, 2), strides=[2, 2], output_shape=[168, 168]
    ),
    "crop of large pictures": lambda net, x: net.add(
        "Slice", x, *map(net.constant, ([0, 0], [2000, 2000], [2, 3]))
    ),
    "size as a factor": lambda net, x: net.add("Div", x, real(net, net.add("Size", x))),
    "size as an output": lambda net, x: (net.add("Relu", x), net.add("Shape", x)),
    "shape from the data": lambda net, x: net.add("Relu", real(net, net.add("NonZero", x))),
    "mostly halo": lambda net, x: conv(net, x, 25),
    "all halo": lambda net, x: conv(net, x, 201),
    "coordinates": coordinates,
    "aspect ratio": aspect_ratio,
    "threshold on the size": halved_if_large,
    "inexact scale": by_sevenths,
    "align_corners": aligned_corners,
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_that_tiles_do_not_suit_is_refused(case: str) -> None:
    net = Net()
    x = conv(net, net.input(1, 2, 84, 84))
    assert picture_sizes(variable(net), net.shapes)
    REFUSED[case](net, x)
    assert picture_sizes(variable(net), net.shapes) is None


def test_sizes_survive_json() -> None:
    net = u_net()
    sizes = picture_sizes(variable(net), net.shapes)
    assert msgspec.json.decode(msgspec.json.encode(sizes), type=PictureSizes) == sizes


def test_a_worker_imports_neither_onnx_nor_a_driver() -> None:
    code = (
        "import sys, duolane.backends.graph.tiling.stitching\n"
        "assert not {'onnx', 'onnxruntime', 'pyopencl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
