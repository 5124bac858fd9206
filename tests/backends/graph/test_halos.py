"""The geometry of tiling, over random networks. ONNX Runtime runs the tiles, which is quick."""

from dataclasses import dataclass

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from duolane.backends.graph.exporter import export_part
from duolane.backends.graph.ir import Graph
from duolane.backends.graph.passes import optimize
from duolane.backends.opencl.compiler.pipeline import CompiledPlan, compile_graph, compile_within
from duolane.backends.opencl.plan import Plan, Target
from duolane.backends.opencl.runtime.tiles import TiledRunner
from duolane.backends.ort.cpu import SessionRunner
from duolane.backends.ort.session import open_session
from duolane.models.errors import UnsupportedModel
from duolane.models.spec import Tensors
from tests.backends.engine import assert_agree, reference
from tests.backends.graphs import Net

KINDS = ("Conv", "Residual", "ConvTranspose", "Pool", "Pad", "Slice", "Resize", "Shuffle")


@dataclass(frozen=True)
class TileOnHost:
    plan: Plan
    runner: SessionRunner

    def run(self, inputs: Tensors) -> Tensors:
        return self.runner.run({name: np.ascontiguousarray(x) for name, x in inputs.items()})


def compile_(graph: Graph) -> CompiledPlan:
    return compile_graph(optimize(graph), Target("cpu", 8, 16, 2, 1 << 40))


def add_layer(net: Net, x: str, data: st.DataObject) -> str:
    def ints(low: int, high: int, count: int = 2) -> list[int]:
        return [data.draw(st.integers(low, high)) for _ in range(count)]

    def one_of(*options: object) -> object:
        return data.draw(st.sampled_from(options))

    match kind := one_of(*KINDS):
        case "Conv" | "ConvTranspose":
            window = {"strides": ints(1, 3), "dilations": ints(1, 2), "pads": ints(0, 3, 4)}
            return net.add(kind, x, net.weights(2, 2, *ints(1, 4)), **window)
        case "Residual":
            weights = net.weights(2, 2, *ints(1, 5))
            return net.add("Add", x, net.add("Conv", x, weights, auto_pad="SAME_LOWER"))
        case "Pool":
            window = {"kernel_shape": ints(2, 4), "strides": ints(1, 2), "pads": ints(0, 1, 4)}
            return net.add(one_of("MaxPool", "AveragePool"), x, **window, ceil_mode=one_of(0, 1))
        case "Pad":
            pads = net.constant([0, 0, *ints(0, 4), 0, 0, *ints(0, 4)])
            return net.add("Pad", x, pads, mode=one_of("constant", "reflect", "edge"))
        case "Slice":
            return net.add(
                "Slice", x, *map(net.constant, (ints(0, 3), ints(-3, -1), [2, 3], ints(1, 2)))
            )
        case "Resize":
            scales = net.constant(np.float32([1, 1, *ints(1, 3)]))
            placing = one_of("asymmetric", "half_pixel")
            mode = one_of("nearest", "linear", "cubic")
            return net.add(
                "Resize", x, "", scales, mode=mode, coordinate_transformation_mode=placing
            )
    return net.add("DepthToSpace", net.add("Conv", x, net.weights(8, 2, 1, 1)), blocksize=2)


@settings(max_examples=40)
@given(st.data())
def test_tiles_add_up_to_the_whole(data: st.DataObject) -> None:
    net = Net()
    x = net.input(1, 2, data.draw(st.integers(120, 150)), data.draw(st.integers(120, 150)))
    x = net.add("Conv", x, net.weights(2, 2, 1, 1))
    for _ in range(3):
        x = add_layer(net, x, data)
    try:
        budget_bytes = compile_(net.graph()).plan.arena_bytes // data.draw(st.integers(2, 5))
        fitted = compile_within(net.graph(), budget_bytes, compile_)
    except UnsupportedModel:
        reject()
    assert fitted.main.plan.activation_bytes <= budget_bytes and not fitted.rest
    tile = export_part(fitted.graphs[0], net.model()).SerializeToString()
    runner = TiledRunner(TileOnHost(fitted.main.plan, SessionRunner(open_session(tile, 1))), None)
    assert_agree(runner.run_with(TileOnHost.run, net.feeds), reference(net))
